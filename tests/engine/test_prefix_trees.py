"""Packing is only a change of layout: every readout still sees exactly its own prefix."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcloze.engine.objectives.prefix_trees import pack_trees

SEQUENCES = st.lists(
    st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=14), min_size=1, max_size=30
)


def pack(sequences, hidden, room):
    readouts = [(n, at, at % 3) for n, own in enumerate(sequences) for at in range(len(own))]
    ids, lengths = np.concatenate(sequences).astype(np.int32), np.array(list(map(len, sequences)))
    sizes = SimpleNamespace(
        takes_trees=True, hidden=hidden, vocabulary=300, max_tokens=max(lengths) + room
    )
    return readouts, pack_trees(ids, lengths, tuple(np.array(readouts).T), sizes)


@settings(max_examples=150)
@given(sequences=SEQUENCES, hidden=st.sampled_from([1, 16, 768]), room=st.integers(0, 60))
def test_a_readout_sees_its_own_prefix_at_its_own_positions(sequences, hidden, room):
    readouts, plan = pack(sequences, hidden, room)
    seen = []
    for batch in plan.buckets:
        length = batch.ids.shape[1]
        assert length <= max(map(len, sequences)) + room
        assert (np.diff(batch.token_index) >= 0).all()
        for (row, at), target in zip(
            (divmod(c, length) for c in batch.token_index), batch.target, strict=True
        ):
            visible = np.arange(length) <= at
            if batch.per_token:
                visible &= at < batch.per_token["ends"][row]
                assert batch.per_token["positions"][row, visible].tolist() == [
                    *range(visible.sum())
                ]
            seen.append((batch.ids[row, visible].tolist(), target))
    assert [seen[at] for at in plan.order] == [(sequences[n][: at + 1], t) for n, at, t in readouts]


def test_a_context_is_computed_once_for_all_of_its_targets():
    contexts = [[0, 10 + n, *range(30)] for n in range(5)]
    _, plan = pack([[*context, 100 + t, t] for context in contexts for t in range(100)], 768, 990)
    assert sum(batch.ids.size for batch in plan.buckets) == 5 * (32 + 2 * 100)
