"""Causal models that go through optimum, and those whose weights only PyTorch can read."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastcloze import Engine, FastclozeError
from fastcloze.models.architectures.traced import Traced
from tests.support.checkpoints import CAUSAL_VOCABULARY, write_causal_tokenizer, write_checkpoint
from tests.support.dry_run import dry_run
from tests.support.helpers import (
    EXAMPLES,
    assert_same_rows,
    cloze_rows,
    fastcloze,
    largest_difference,
)
from tests.support.internals import bundle_of

CONTEXT = "she opened the door with her"
TARGETS = ["key", "keys and the dog", "keys and a cat", "hummingbird", "keys"]  # They would branch.
SIZES = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "initializer_range": 0.3,
}
KINDS = {
    "bloom": {},
    "xglm": {"ffn_dim": 48, "init_std": 0.3, "max_position_embeddings": 200},
    "gptj": {"rotary_dim": 8, "n_positions": 200},
    "phi": {"intermediate_size": 48, "max_position_embeddings": 200},
    "falcon": {"max_position_embeddings": 200},
}


def tiny(folder, kind):
    torch.manual_seed(0)
    tokens = {"vocab_size": len(CAUSAL_VOCABULARY), "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **tokens, **SIZES, **KINDS[kind])
    (model := transformers.AutoModelForCausalLM.from_config(config).eval()).save_pretrained(folder)
    write_causal_tokenizer(folder)
    return model


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_scores_and_vectors_match_pytorch(tmp_path, kind):
    model, engine = tiny(tmp_path, kind), Engine(tmp_path, device="cpu", precision="fp32")
    assert isinstance(bundle_of(engine).architecture, Traced)
    found = engine.score({"context": CONTEXT, "target": TARGETS}, layers="last")
    encode = transformers.AutoTokenizer.from_pretrained(tmp_path).encode
    for row in found.rows(named=True):
        ids, first = torch.tensor([0, *encode(f"{CONTEXT} {row['target']}")]), len(encode(CONTEXT))
        output = model(ids[None], output_hidden_states=True)
        nats = output.logits[0, first:-1].log_softmax(-1).gather(1, ids[first + 1 :, None]).sum()
        assert row["surprisal_bits"] == pytest.approx(-nats.item() / math.log(2), abs=0.001)
        assert row["layer_2"] == pytest.approx(
            output.hidden_states[-1][0, first].tolist(), abs=0.001
        )


def test_a_head_without_a_bias_runs_in_fp16_and_on_the_gpu(tmp_path):
    tiny(tmp_path, "bloom")
    exact, half = (
        Engine(tmp_path, device="cpu", precision=p).score(cloze_rows(5)) for p in ("fp32", "fp16")
    )
    assert largest_difference(half["surprisal_bits"], exact["surprisal_bits"]) < 0.1
    options = ["-m", tmp_path, "--device", "cuda", "--no-self-check"]
    assert (
        "cuda:0 (fp16)"
        in fastcloze("score", EXAMPLES / "cloze.csv", *options, before=dry_run()).stderr
    )


def test_rotary_settings_of_transformers_5_are_followed_or_refused(tmp_path):
    older, rotary = tmp_path / "older", {"rope_theta": 7.0, "partial_rotary_factor": 0.25}
    tiny(older, "phi")
    config = json.loads((older / "config.json").read_text())
    plain = {key: value for key, value in config.items() if key not in rotary}
    forms = {
        "older": config | rotary,
        "newer": plain | {"rope_parameters": rotary | {"rope_type": "default"}},
    }
    forms["stretched"] = plain | {
        "rope_parameters": rotary | {"rope_type": "linear", "factor": 2.0}
    }
    for name, form in forms.items():
        folder = older if name == "older" else shutil.copytree(older, tmp_path / name)
        (folder / "config.json").write_text(json.dumps(form))
    assert_same_rows(*(Engine(tmp_path / name).score(cloze_rows(5)) for name in ("older", "newer")))
    with pytest.raises(FastclozeError, match="rope_parameters"):
        Engine(tmp_path / "stretched")


def test_a_model_too_large_to_trace_is_refused_from_its_config(tmp_path):
    transformers.MptConfig(d_model=16_384, n_layers=200, n_heads=64).save_pretrained(tmp_path)
    write_causal_tokenizer(tmp_path)
    with pytest.raises(FastclozeError, match=r"about 64\d\.\d billion weights.*Tracing needs"):
        Engine(tmp_path)


LOOKING_AHEAD = """
import transformers

class Model(transformers.GPT2LMHeadModel):
    def forward(self, input_ids=None, attention_mask=None):
        output = super().forward(input_ids, attention_mask=attention_mask)
        output.logits = output.logits + output.logits.roll(-1, 1)
        return output
"""


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    folder = write_checkpoint(
        tmp_path / "m", "gpt2", auto_map={"AutoModelForCausalLM": "own.Model"}
    )
    (folder / "own.py").write_text(LOOKING_AHEAD)
    with pytest.raises(FastclozeError, match="is not causal"):
        Engine(folder, trust_remote_code=True)


@pytest.mark.parametrize("form", ["one file", "shards", "the oldest form"])
def test_bin_weights_take_the_direct_route(tmp_path, form):
    saved, pickled = (write_checkpoint(tmp_path / name, "opt") for name in "ab")
    tensors = {n: t.bfloat16() for n, t in load_file(saved / "model.safetensors").items()}
    save_file(tensors, saved / "model.safetensors")
    (pickled / "model.safetensors").unlink()
    tensors["lm_head.weight"] = tensors["model.decoder.embed_tokens.weight"]
    files = dict.fromkeys(tensors, "pytorch_model.bin")
    if form == "shards":
        files = {name: f"pytorch_model-{n // 20}.bin" for n, name in enumerate(tensors)}
        (pickled / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(part, pickled / file, _use_new_zipfile_serialization=form != "the oldest form")
    engines = [Engine(folder, device="cpu", precision="fp32") for folder in (saved, pickled)]
    assert bundle_of(engines[1]).model_type == "opt"
    assert_same_rows(*(engine.score(cloze_rows(5)) for engine in engines), 0)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Touching:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    folder = write_checkpoint(tmp_path / "m", "opt")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touching()}, folder / "pytorch_model.bin")
    with pytest.raises(FastclozeError, match=r"Cannot read pytorch_model\.bin"):
        Engine(folder)
    assert not (tmp_path / "ran").exists()
