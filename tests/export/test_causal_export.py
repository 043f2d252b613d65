"""Causal models' graphs, against plain transformers (tests/reference/make_causal.py)."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fastcloze.runtime.backends.openvino_cpu as openvino_cpu
from fastcloze import FastclozeError
from fastcloze.export.cache import ModelSource
from fastcloze.models.batch import Outputs
from fastcloze.models.bundles.bundle import PROBES
from fastcloze.runtime.self_check.probes import read_probes
from tests.support.causal_variants import (
    VARIANTS,
    largest_errors,
    open_network,
    plain_batch,
    write_variant,
)
from tests.support.checkpoints import CAUSAL_KINDS, write_checkpoint

CLOSE = 1e-3


def bundle_of(folder):
    return ModelSource(str(folder)).bundle()


def edit_json(path, *, drop=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


@pytest.mark.parametrize("name", VARIANTS)
def test_plain_and_tree_batches_match_transformers(checkpoint, tmp_path, name):
    folder = checkpoint(name) if name in CAUSAL_KINDS else write_variant(tmp_path / "m", name)
    assert max(largest_errors(open_network(folder), name)) < CLOSE


@pytest.mark.parametrize(
    ("name", "rotary"),
    [
        ("partial linear", {"rope_type": "linear", "factor": 3.0, "partial_rotary_factor": 0.5}),
        ("llama3", VARIANTS["llama3"][1]["rope_scaling"]),
    ],
)
def test_rotary_settings_are_read_as_transformers_5_saves_them(tmp_path, name, rotary):
    folder = write_variant(tmp_path / "m", name, rope_parameters=rotary | {"rope_theta": 900.0})
    older = "rope_scaling", "rope_theta", "rotary_pct", "rotary_emb_base"
    edit_json(folder / "config.json", drop=older)
    assert max(largest_errors(open_network(folder), name)) < CLOSE


@pytest.mark.parametrize("kind", CAUSAL_KINDS)
def test_fp16_is_near_transformers(checkpoint, kind):
    assert 1e-4 < largest_errors(open_network(checkpoint(kind), "fp16"), kind)[0] < 0.05


@pytest.fixture
def openvino_in_f32(monkeypatch):
    try:
        openvino_cpu.import_openvino()
    except FastclozeError:
        pytest.skip("needs the openvino extra")
    monkeypatch.setattr(openvino_cpu, "_TYPE", "f32")
    monkeypatch.setattr(openvino_cpu, "has_bf16", lambda: True)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.full)])
def test_long_and_short_rows_of_a_long_model_match_transformers(tmp_path, precision, request):
    if precision == "bf16":
        request.getfixturevalue("openvino_in_f32")
    folder = write_checkpoint(tmp_path / "m", "gemma2", max_position_embeddings=4096)
    network = open_network(folder, precision)
    for long in False, True:
        assert max(largest_errors(network, "gemma2", long=long)) < CLOSE


@pytest.mark.parametrize(
    "kind", [k for k in CAUSAL_KINDS if not re.search("neo|olmo", k)] + ["opt 350m"]
)
def test_openvino_reads_the_graphs_correctly(openvino_in_f32, tmp_path, kind):
    assert (
        max(largest_errors(open_network(write_variant(tmp_path / "m", kind), "bf16"), kind)) < CLOSE
    )


def test_a_lower_layer_can_be_the_last_that_runs(checkpoint):
    network = open_network(checkpoint("llama"))
    whole = network.run(plain_batch(), Outputs(layers=(0, 1, 2, 3)))
    for layer in 0, 2:
        found = network.run(plain_batch(), Outputs(layers=(layer,)))
        assert np.abs(found[f"layer_{layer}"] - whole[f"layer_{layer}"]).max() < 1e-4


def test_names_without_a_prefix_and_a_saved_tied_head_are_the_same_model(checkpoint, tmp_path):
    def rename(tensors):
        tensors.update({n.removeprefix("transformer."): tensors.pop(n) for n in list(tensors)})
        tensors["lm_head.weight"] = tensors["wte.weight"]

    renamed = bundle_of(write_checkpoint(tmp_path / "m", "gpt2", edit=rename))
    assert renamed.fingerprint == bundle_of(checkpoint("gpt2")).fingerprint


def test_sharded_bf16_weights_are_the_same_model_as_their_values_in_fp32(tmp_path):
    def rounded(tensors):
        tensors.update({n: t.astype(ml_dtypes.bfloat16).astype("f4") for n, t in tensors.items()})

    whole, sharded = (write_checkpoint(tmp_path / n, "qwen2", edit=rounded) for n in "ab")
    tensors = load_file(whole / "model.safetensors")
    files = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {n: t.astype(ml_dtypes.bfloat16) for n, t in tensors.items() if files[n] == file}
        save_file(part, sharded / file)
    (sharded / "model.safetensors").unlink()
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert bundle_of(sharded).fingerprint == bundle_of(whole).fingerprint


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_tied_table_is_stored_once(checkpoint, kind):
    slots = open_network(checkpoint(kind)).weights.slots
    assert slots["tokens"] == slots["decoder.weight"]


def test_the_probes_begin_with_the_start_token_and_one_is_a_tree(checkpoint):
    batches = [batch for batch, _ in read_probes(bundle_of(checkpoint("gpt2")).folder / PROBES)]
    assert all((batch.ids[:, 0] == 0).all() for batch in batches)
    assert [sorted(batch.per_token) for batch in batches] == [[], [], [], ["ends", "positions"]]


def test_no_model_takes_more_than_32768_tokens(tmp_path):
    folder = write_checkpoint(tmp_path / "m", "llama", max_position_embeddings=131_072)
    assert ModelSource(str(folder)).vocabulary()[2].max_tokens == 32_768


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", {"activation_function": "gelu_10"}, "activation_function='gelu_10'"),
        ("llama", {"rope_scaling": {"rope_type": "other"}}, "rope_type='other'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 9.0}, "attn_logit_softcapping=9.0"),
        ("qwen3", {"layer_types": ["chunked_attention"] * 3}, "'chunked_attention'"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("llama", {"tie_word_embeddings": False}, "no trained language-model head"),
        ("qwen2", {"tie_word_embeddings": True}, "but they differ"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, kind, settings, message):
    with pytest.raises(FastclozeError, match=message):
        ModelSource(
            str(write_checkpoint(tmp_path / "m", kind, **settings)), route="direct"
        ).bundle()


def test_settings_that_change_the_scores_change_the_fingerprint(tmp_path):
    names = "gpt2", "goldfish", "unscaled", "mistral", "no window", "gemma3_text", "capped gemma"
    assert len({bundle_of(write_variant(tmp_path / n, n)).fingerprint for n in names}) == len(names)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_half_of_gemma_3_runs_without_a_warning(tmp_path, prefix):
    def with_vision(tensors):
        tensors.update({n.replace("model.", prefix, 1): tensors.pop(n) for n in list(tensors)})
        tensors["vision_tower.vision_model.post_layernorm.weight"] = np.ones(4, np.float32)

    folder = write_variant(tmp_path / "m", "stretched gemma", edit=with_vision)
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text}))
    assert max(largest_errors(open_network(folder), "stretched gemma")) < CLOSE
    assert not bundle_of(folder).warnings
