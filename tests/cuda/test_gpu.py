"""CUDA against the CPU, wherever there is a real GPU.

These tests use the command line and Arrow, because an offline GPU machine may lack polars.
"""

import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastcloze import provenance
from fastcloze.runtime.device import Gpu
from tests.support.causal_variants import largest_errors, open_network
from tests.support.checkpoints import CAUSAL_KINDS, KINDS, write_checkpoint
from tests.support.helpers import cloze_columns, fastcloze, largest_difference

EXACT = "--device", "cpu", "--precision", "fp32"
WORDS = ["the", "dog", "cat", "saw", "her", "door", "with", "opened", "ran", "a", "and", "key"]


def has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout


pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no NVIDIA GPU")]


def run(command, columns, folder, *options):
    """The command's output for these input columns, as an Arrow table."""
    folder.mkdir()
    pq.write_table(pa.table(columns), folder / "rows.parquet")
    done = fastcloze(command, folder / "rows.parquet", "--out", folder / "out", *options)
    assert "plain head" not in done.stderr  # It would hide a faulty kernel from these tests.
    return pa.concat_tables(map(pq.read_table, sorted(folder.glob("out/part-*.parquet"))))


@pytest.mark.parametrize(
    ("precision", "tolerance_bits"), [("fp32", 0.01), ("tf32", 0.25), ("fp16", 0.25)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_scores_match_the_cpu(checkpoint, kind, precision, tolerance_bits, tmp_path):
    rows, options = cloze_columns(5000, longest=90), ["--model", checkpoint(kind), "--top-k", 3]
    expected = run("score", rows, tmp_path / "cpu", *options, *EXACT)
    options += ["--device", "cuda", "--precision", precision, "--max-batch-tokens", 1024]
    found = run("score", rows, tmp_path / "cuda", *options)
    for column in "surprisal_bits", "entropy_bits":
        assert largest_difference(found[column], expected[column]) < tolerance_bits
    assert np.mean(found["top_token"].to_numpy() == expected["top_token"].to_numpy()) > 0.95
    # A target of several pieces has no rank.
    ranks = [table["rank"].drop_null().to_numpy().astype(int) for table in (found, expected)]
    assert np.abs(ranks[0] - ranks[1]).mean() < 0.5


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "gemma2"])
def test_the_fused_head_matches_the_plain_one(checkpoint, kind, precision, tmp_path):
    """Both start from the same logits. Each context has several targets."""
    contexts = cloze_columns(300)["context"]
    rows = {"context": contexts * 12, "target": np.repeat(WORDS, len(contexts))}
    options = ["--model", checkpoint(kind), "--device", "cuda", "--precision", precision]
    options += ["--top-k", 3, *([] if kind == "bert" else ["--correct-boundaries"])]
    fused = run("score", rows, tmp_path / "fused", *options)
    plain = run("score", rows, tmp_path / "plain", *options, "--gpu-tuning", "summed-entropy")
    for column in [name for name in fused.column_names if name.endswith(("_bits", "_prob"))]:
        assert largest_difference(*(t[column].fill_null(-1) for t in (fused, plain))) < 0.001
    for column in "rank", "top_token":
        a, b = (table[column].to_pylist() for table in (fused, plain))
        assert np.mean([x == y for x, y in zip(a, b, strict=True)]) > 0.99


@pytest.mark.parametrize("kind", KINDS)
def test_vectors_match_the_cpu(checkpoint, kind, tmp_path):
    rows = zip(*cloze_columns(2000, longest=90).values(), strict=True)
    texts = {"text": [c.replace("[MASK]", f"<strong>{t}</strong>") for c, t in rows]}
    options = ["--model", checkpoint(kind), "--layers", "all", "--combine", "concat"]
    tables = (run("embed", texts, tmp_path / d, *options, "--device", d) for d in ("cpu", "cuda"))
    a, b = (np.stack(table["vector"].to_numpy()) for table in tables)
    cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert cosines.min() > 0.999


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("tf32", 0.1), ("fp16", 0.1)])
@pytest.mark.parametrize("kind", CAUSAL_KINDS)
def test_causal_sequences_and_trees_match_transformers(checkpoint, kind, precision, tolerance):
    assert max(largest_errors(open_network(checkpoint(kind), precision, Gpu(0)), kind)) < tolerance


@pytest.mark.parametrize(("gain", "precision"), [(1e5, "fp16"), (3e5, "tf32")])
def test_a_model_with_huge_values_stays_right_and_on_tensor_cores(gain, precision, tmp_path):
    """A down projection has room beyond fp16's range. A gate that overflows it falls to tf32."""

    def huge(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 100 if precision == "fp16" else gain / 3
        tensors["model.layers.1.mlp.down_proj.weight"] *= gain / 100

    model = write_checkpoint(tmp_path / "model", "llama", edit=huge)
    rows = cloze_columns(200)
    expected = run("score", rows, tmp_path / "cpu", "--model", model, *EXACT)
    found = run("score", rows, tmp_path / "cuda", "--model", model, "--device", "cuda")
    assert largest_difference(found["surprisal_bits"], expected["surprisal_bits"]) < 0.1
    assert provenance(tmp_path / "cuda" / "out")[0]["precision"] == precision


def test_gemma_stays_in_fp16_though_its_feed_forward_block_overflows_it(tmp_path):
    def huge(tensors):
        for name in "gate", "up":
            tensors[f"model.layers.1.mlp.{name}_proj.weight"] *= 100

    model, rows = write_checkpoint(tmp_path / "model", "gemma3_text", edit=huge), cloze_columns(200)
    expected = run("score", rows, tmp_path / "cpu", "--model", model, *EXACT)
    found = run("score", rows, tmp_path / "cuda", "--model", model, "--device", "cuda")
    assert largest_difference(found["surprisal_bits"], expected["surprisal_bits"]) < 0.25
    assert provenance(tmp_path / "cuda" / "out")[0]["precision"] == "fp16"
