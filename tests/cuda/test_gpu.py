"""CUDA against the CPU, wherever there is a real GPU."""

import shutil
import subprocess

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
