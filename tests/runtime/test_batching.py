import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastcloze.models.batch import Batch
from fastcloze.runtime.batching import Limits, batches


def bucket_of(counts, length):
    sequence = np.repeat(np.arange(len(counts)), counts)
    ids = np.repeat(np.arange(len(counts))[:, None], length, axis=1)
    return Batch(ids, sequence * length + 1, np.ones_like(sequence), np.arange(len(sequence)))


@given(
    counts=st.lists(st.integers(1, 30), min_size=1, max_size=40),
    length=st.integers(3, 20),
    limits=st.builds(Limits, st.integers(1, 200), st.integers(1, 50)),
)
def test_batches_hold_every_readout_once_within_the_limits(counts, length, limits):
    bucket, seen = bucket_of(counts, length), []
    for start, batch in batches(bucket, limits):
        assert start == len(seen)
        assert batch.ids.size <= max(limits.tokens, length)
        assert len(batch) == sum(
            counts[sequence] for sequence in batch.ids[:, 0]
        )  # All of its own.
        seen += zip(batch.ids.ravel()[batch.token_index], batch.target, strict=True)
    assert seen == list(zip(bucket.ids.ravel()[bucket.token_index], bucket.target, strict=True))


def test_no_batch_has_more_sequences_than_cuda_can_launch():
    """The CUDA Programming Guide limits a grid's y and z dimensions to 65,535."""
    found = batches(bucket_of([1] * 150_000, 3), Limits(10**7, 10**7))
    assert max(len(batch.ids) for _, batch in found) <= 65_535
