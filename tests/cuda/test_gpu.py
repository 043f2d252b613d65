"""CUDA against the CPU, wherever there is a real GPU."""

import shutil
import subprocess

import numpy as np
import pytest

from fastcloze import Engine
from tests.support.checkpoints import KINDS
from tests.support.helpers import cloze_rows, largest_difference


def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout


pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no NVIDIA GPU")]


@pytest.mark.parametrize(("precision", "tolerance_bits"), [("fp32", 0.01), ("fp16", 0.25)])
@pytest.mark.parametrize("kind", KINDS)
def test_scores_match_the_cpu(checkpoint, kind, precision, tolerance_bits):
    rows = cloze_rows(5000, longest=90)
    expected = Engine(checkpoint(kind), device="cpu").score(rows, top_k=3)
    engine = Engine(checkpoint(kind), device="cuda", precision=precision, max_batch_tokens=1024)
    found = engine.score(rows, top_k=3)
    for column in "surprisal_bits", "entropy_bits":
        assert largest_difference(found[column], expected[column]) < tolerance_bits
    assert (found["top_token"] == expected["top_token"]).mean() > 0.95
    assert (found["rank"] - expected["rank"]).abs().mean() < 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_vectors_match_the_cpu(checkpoint, kind):
    rows = cloze_rows(2000, longest=90)
    texts = {"text": [c.replace("[MASK]", f"<strong>{t}</strong>") for c, t in rows.rows()]}
    engines = (Engine(checkpoint(kind), device=device) for device in ("cpu", "cuda"))
    a, b = (e.embed(texts, layers="all", combine="concat")["vector"].to_numpy() for e in engines)
    assert (
        (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    ).min() > 0.999
