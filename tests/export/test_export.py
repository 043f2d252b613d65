"""Checkpoints in their many shapes become bundles, or are refused by name."""

import json
import os
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fastcloze import Engine, FastclozeError
from fastcloze.export import routes
from fastcloze.export.cache import ModelSource
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import (
    EXAMPLES,
    FASTCLOZE,
    SMALL,
    assert_same_rows,
    cloze_rows,
    fastcloze,
    largest_difference,
)
from tests.support.internals import bundle_of

DECODER_BIAS = "cls.predictions.decoder.bias"
ROWS = cloze_rows(8)


def score(model, precision="fp32", **options):
    return Engine(model, device="cpu", precision=precision, **options).score(ROWS)


def drop_head(tensors):
    for name in [name for name in tensors if name.startswith("cls.")]:
        del tensors[name]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gptj"}, "causal.*'gptj'"),
        ({"is_decoder": True}, "causal"),
        ({"model_type": "olmo", "architectures": ["OlmoForCausalLM"]}, "causal.*'olmo'"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "'t5'"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "trust_remote_code=True"),
        ({"kind": "modernbert", "mlp_bias": True}, "mlp_bias=True"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
        ({"edit": drop_head}, "no trained masked-LM head"),
        ({"tie_word_embeddings": False}, "lacks the weight cls.predictions.decoder.weight"),
        ({"edit": lambda t: t.update({DECODER_BIAS: t["cls.predictions.bias"] + 1})}, "differ"),
        ({"intermediate_size": 64}, "config calls for"),
        ({"vocab_size": 20}, "tokenizer"),
        ({"edit": lambda t: t["cls.predictions.bias"].fill(np.nan)}, "NaN"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(FastclozeError, match=message):
        ModelSource(str(write_checkpoint(tmp_path / "model", **settings)), route="direct").export(
            tmp_path / "b", ["fp32"]
        )
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_without_optimum_the_message_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "find_spec", lambda name: None)
    (write_checkpoint(tmp_path / "old") / "model.safetensors").unlink()
    write_checkpoint(tmp_path / "other", model_type="albert")
    for name, cause in {"old": "no model.safetensors", "other": "'albert'"}.items():
        with pytest.raises(FastclozeError, match=rf'{cause}.*pip install "\.\[optimum\]"'):
            score(tmp_path / name)


def test_a_checkpoint_without_tokenizer_files_is_refused(tmp_path):
    for path in write_checkpoint(tmp_path / "model").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(FastclozeError, match="tokenizer"):
        score(tmp_path / "model")


def test_old_names_and_sharded_files_give_the_same_scores(tiny, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    index = {}
    for number, (name, tensor) in enumerate(load_file(folder / "model.safetensors").items()):
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        index[name] = f"model-{number}.safetensors"
        save_file({name: tensor}, folder / index[name])
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert_same_rows(score(folder), tiny.score(ROWS), 0)


def test_bfloat16_weights_are_upcast_exactly(tmp_path):
    def stored_as(dtype):
        def edit(tensors):
            tensors |= {n: t.astype(ml_dtypes.bfloat16).astype(dtype) for n, t in tensors.items()}

        return score(write_checkpoint(tmp_path / np.dtype(dtype).name, edit=edit))

    assert_same_rows(stored_as(ml_dtypes.bfloat16), stored_as(np.float32), 0)


def test_modernberts_local_layers_fall_back_on_the_global_theta(tmp_path):
    unstated, stated = (
        score(write_checkpoint(tmp_path / str(theta), "modernbert", local_rope_theta=theta))
        for theta in (None, 900.0)
    )
    assert_same_rows(unstated, stated, 0)


def test_an_untied_decoder_is_used(tmp_path):
    def flatten(tensors):
        table = tensors["bert.embeddings.word_embeddings.weight"]
        tensors["cls.predictions.decoder.weight"] = np.zeros_like(table)
        tensors["cls.predictions.bias"][:] = 0

    folder = write_checkpoint(tmp_path / "model", edit=flatten, tie_word_embeddings=False)
    uniform_bits = np.log2(json.loads((folder / "config.json").read_text())["vocab_size"])
    found = score(folder)
    assert largest_difference(found["surprisal_bits"], uniform_bits * found["n_pieces"]) < 1e-4


def test_a_bundle_stands_alone_in_either_precision(tiny, tmp_path):
    source = write_checkpoint(tmp_path / "model")
    for precision in "fp32", "fp16":
        fastcloze("export", source, "--out", tmp_path / precision, "--precision", precision)
    shutil.rmtree(source)
    moved = (tmp_path / "fp32").rename(tmp_path / "moved")
    assert_same_rows(score(moved), tiny.score(ROWS), 0)
    half = {"precision": "fp16", "self_check": False}  # It would leave the cores split otherwise.
    assert_same_rows(score(tmp_path / "fp16", None, self_check=False), score(moved, **half), 0)
    assert not list(moved.glob("*fp16*")) + list((tmp_path / "fp16").glob("*fp32*"))
    with pytest.raises(FastclozeError, match="holds only fp16"):
        score(tmp_path / "fp16", precision="fp32")


def test_export_replaces_only_a_bundle_and_only_when_told(tiny_model, tmp_path):
    model = ModelSource(str(tiny_model))
    model.export(tmp_path, ["fp32"])
    with pytest.raises(FastclozeError, match="overwrite=True"):
        model.export(tmp_path, ["fp16"])
    assert model.export(tmp_path, ["fp16"], overwrite=True).precisions == ["fp16"]
    with pytest.raises(FastclozeError, match="not a bundle's"):
        model.export(tiny_model, ["fp32"], overwrite=True)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    # Just after a decimal point, since another last digit can spell the very same float.
    data[data.find(b".", len(data) // 2) + 1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "name",
    ["bundle.json", "tokenizer.json", "weights.fp32.bin", "weights.fp32.json", "self_check.npz"],
)
def test_damage_is_refused_in_a_bundle_and_mended_in_the_cache(tiny, tmp_path, name):
    model = ModelSource(str(write_checkpoint(tmp_path / "model")))
    flip_a_bit(model.export(tmp_path / "bundle", ["fp32"]).folder / name)
    with pytest.raises(FastclozeError, match="damaged"):
        score(tmp_path / "bundle")
    flip_a_bit(model.bundle().folder / name)
    assert_same_rows(score(model.name), tiny.score(ROWS), 0)


def test_a_checkpoint_retrained_in_place_is_exported_again(tmp_path):
    first = score(write_checkpoint(tmp_path / "model"))
    other = write_checkpoint(tmp_path / "other", seed=1)
    shutil.copyfile(other / "model.safetensors", tmp_path / "model" / "model.safetensors")
    assert_same_rows(score(tmp_path / "model"), score(other), 0)
    assert largest_difference(first["surprisal_bits"], score(other)["surprisal_bits"]) > 0.1


def test_the_cache_survives_a_kill_and_two_processes_at_once(tiny, tmp_path):
    source = write_checkpoint(tmp_path / "model")
    die_once_the_weights_are_written = (
        "import os, sys; from fastcloze.export import write;"
        "from fastcloze.export import cache;"
        "write.write_probes = lambda *_: os._exit(9); cache.ModelSource(sys.argv[1]).bundle()"
    )
    killed = subprocess.run([sys.executable, "-c", die_once_the_weights_are_written, source])
    assert killed.returncode == 9
    command = [*FASTCLOZE, "export", source]
    pair = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    messages = [process.communicate()[1] for process in pair]
    assert [process.returncode for process in pair] == [0, 0]
    assert sum("Exporting" in message for message in messages) == 1
    assert_same_rows(score(source), tiny.score(ROWS), 0)


def test_a_cached_hub_model_needs_no_hub(small, tmp_path):
    offline = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    assert "ok 9" in fastcloze("score", EXAMPLES / "cloze.csv", "-m", SMALL, env=offline).stderr
    refused = fastcloze("export", "google-bert/bert-base-german-cased", env=offline, ok=False)
    assert "offline machine" in refused.stderr
    assert len(bundle_of(small).revision) == 40


def test_a_warm_run_imports_no_onnx_library_and_a_damaged_graph_is_rebuilt(tiny, tmp_path):
    env = os.environ | {"FASTCLOZE_CACHE": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
    command = "score", EXAMPLES / "cloze.csv", "-m", bundle_of(tiny).folder
    cold, warm = fastcloze(*command, env=env), fastcloze(*command, env=env)
    assert ["onnx_ir" in done.stderr for done in (cold, warm)] == [True, False]
    for path in (tmp_path / "graphs").iterdir():
        path.write_bytes(path.read_bytes().replace(b"Neg", b"Abs"))
    assert fastcloze(*command, env=env).stdout == cold.stdout == warm.stdout
