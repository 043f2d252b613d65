"""ModernBERT's local and tiled attention, on each side of every length where the graph branches."""

import numpy as np
import pytest

from fastcloze import Engine
from fastcloze.models.architectures.modernbert import _blocks_feed
from tests.support.checkpoints import long_context, write_checkpoint
from tests.support.helpers import largest_difference, reference

STORED = reference("lengths")


@pytest.mark.parametrize(
    "model", [m if m == "modernbert" else pytest.param(m, marks=pytest.mark.full) for m in STORED]
)
def test_every_length_matches_transformers(model, tmp_path):
    rows = STORED[model]
    if model == "modernbert":
        model = write_checkpoint(tmp_path / "model", model, max_position_embeddings=1300)
    cloze = [{"context": long_context(row["length"], row["at"]), "target": "dog"} for row in rows]
    found = Engine(model, device="cpu", precision="fp32", max_batch_tokens=4096).score(
        cloze, as_written=True
    )
    assert largest_difference(found["surprisal_bits"], [row["bits"] for row in rows]) < 1e-3


def test_local_attention_takes_memory_in_proportion_to_length():
    short, long = (sum(a.nbytes for a in _blocks_feed(1, n, 64).values()) for n in (1024, 8192))
    assert np.isclose(long / short, 8, rtol=0.01)
