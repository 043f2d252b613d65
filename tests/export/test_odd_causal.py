"""Causal checkpoints that are not what they seem, against plain transformers (tests/reference)."""

import json
import logging
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fastcloze import Engine, FastclozeError, provenance
from fastcloze.export.cache import ModelSource
from tests.support import odd_causal as odd
from tests.support.checkpoints import CAUSAL_VOCABULARY, write_checkpoint
from tests.support.helpers import largest_difference, reference
from tests.support.internals import bundle_of, encoder_of
from tests.support.stored_runs import rewrite_as_version_2

RIGHT = reference("odd_causal")
ROW = {"context": odd.CONTEXT, "target": odd.TARGET}


def bits(folder, **options):
    return (
        Engine(folder, device="cpu", precision="fp32")
        .score(ROW, **options)["surprisal_bits"]
        .item()
    )


@pytest.mark.parametrize("case", odd.STARTS)
def test_the_start_token_is_a_special_one_and_is_named_and_recorded(case, tmp_path, caplog):
    *layout, start = odd.STARTS[case]
    engine = Engine(odd.write_odd(tmp_path / "m", *layout), device="cpu", precision="fp32")
    caplog.set_level(logging.INFO, "fastcloze")
    found = engine.score(ROW, bos=bool(start), out=tmp_path / "out").collect()
    assert found["surprisal_bits"].item() == pytest.approx(RIGHT["starts"][case], abs=1e-3)
    (footer,) = provenance(tmp_path / "out")
    assert (footer["model_kind"], footer["start_token"]) == ("causal", start)
    named = f"the start token {start}" if start else "no start token"
    assert f"is a causal model, and runs with {named}." in caplog.text
    assert all(end < len(layout[0]) for end in encoder_of(engine).special.ends)


def test_a_start_that_is_guessed_draws_a_warning_and_none_at_all_a_cure(tmp_path, caplog):
    bits(odd.write_odd(tmp_path / "guessed", *odd.STARTS["a word in the config"][:4]))
    assert "so <s> is taken" in caplog.text
    with pytest.raises(FastclozeError, match="Add bos=False"):
        bits(odd.write_odd(tmp_path / "none", *odd.STARTS["none"][:4]))


def test_qwens_start_draws_no_warning(tmp_path):
    folder = odd.write_odd(tmp_path / "m", *odd.STARTS["qwen with a piece"][:4])
    assert bundle_of(Engine(folder, device="cpu")).warnings == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [("weight", ml_dtypes.float8_e4m3fn), ("weight", np.int8), ("qweight", np.int32)],
)
def test_quantized_weights_are_named_though_the_config_declares_none(name, kind, tmp_path):
    def quantize(tensors):
        matrix = "model.layers.0.mlp.up_proj"
        tensors[f"{matrix}.{name}"] = tensors.pop(f"{matrix}.weight").astype(kind)

    with pytest.raises(FastclozeError, match=f"are quantized: .*up_proj.{name} is stored as"):
        bits(write_checkpoint(tmp_path / "m", "llama", edit=quantize))


def test_a_tied_model_without_a_head_draws_a_warning_and_a_sentence_encoder_a_refusal(tmp_path):
    folder = write_checkpoint(tmp_path / "m", "gpt2", architectures=["GPT2Model"])
    (warning,) = bundle_of(Engine(folder, device="cpu")).warnings
    assert "without a language-model head" in warning.text
    steps = [{"type": f"sentence_transformers.models.{s}"} for s in ("Transformer", "Pooling")]
    (folder / "modules.json").write_text(json.dumps(steps))
    with pytest.raises(FastclozeError, match=r"is a sentence encoder.* no trained"):
        bits(folder)


def test_a_special_token_past_the_models_vocabulary_is_dropped(tmp_path):
    folder = write_checkpoint(tmp_path / "m", "llama", eos_token_id=len(CAUSAL_VOCABULARY))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|past|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert bits(folder) == pytest.approx(RIGHT["plain"], abs=1e-3)


def test_tokens_of_real_spaces_end_a_word_and_belong_to_the_next(tmp_path):
    engine = Engine(odd.write_with_runs_of_spaces(tmp_path / "m"), device="cpu", precision="fp32")
    found = engine.words([odd.SPACED_TEXT], correct_boundaries=True, as_written=True)
    assert largest_difference(found["corrected_surprisal_bits"], RIGHT["spaces"]) < 1e-3


def test_a_tokenizer_that_marks_the_ends_of_words_is_not_corrected(tmp_path):
    folder, letters = write_checkpoint(tmp_path / "m", "llama"), "abcĠ"
    tokens = ["<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], end_of_word_suffix="</w>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(FastclozeError, match="the plain figure is already right"):
        Engine(folder, device="cpu", precision="fp32").words(["a cab"], correct_boundaries=True)


def test_yarns_trained_length_may_stand_at_the_top_of_the_config(tmp_path):
    assert bits(odd.write_yarn(tmp_path / "m")) == pytest.approx(RIGHT["yarn"], abs=1e-3)


def renamed(prefix):
    return lambda tensors: tensors.update({prefix + n: tensors.pop(n) for n in list(tensors)})


def test_the_prefix_of_a_known_wrapper_is_removed_and_another_is_named(tmp_path):
    for prefix in "_orig_mod.", "module.":
        folder = write_checkpoint(tmp_path / prefix, "llama", edit=renamed(prefix))
        assert bits(folder) == pytest.approx(RIGHT["plain"], abs=1e-3)
    for kind in "llama", "qwen2", "bert":
        with pytest.raises(FastclozeError, match=r"the prefix 'learner\.'"):
            bits(write_checkpoint(tmp_path / kind, kind, edit=renamed("learner.")))


@pytest.mark.parametrize("place", ["beside", "alone", "inside"])
def test_an_adapter_is_refused(place, tmp_path):
    lora = {"model.layers.0.self_attn.v_proj.lora_A.weight": np.ones((4, 128), np.float32)}
    edit = (lambda tensors: tensors.update(lora)) if place == "inside" else None
    folder = write_checkpoint(tmp_path / "m", "llama", edit=edit)
    if place != "inside":
        save_file(lora, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text("{}")
    if place == "alone":
        (folder / "config.json").unlink()
    with pytest.raises(FastclozeError, match=r"holds an adapter.* Merge it"):
        bits(folder)


@pytest.mark.parametrize("other", ["model-00001-of-00001.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_second_set_of_weights_is_refused_unless_it_is_a_copy(other, seed, tmp_path):
    folder = write_checkpoint(tmp_path / "m", "llama")
    second = write_checkpoint(tmp_path / "second", "llama", seed=seed) / "model.safetensors"
    shutil.copy(second, folder / other)
    (folder / "optimizer.pt").write_bytes(b"not weights")
    (folder / "value_head.pt").write_bytes(b"too small for a model")
    halved = {name: t.astype("f2") for name, t in load_file(folder / "model.safetensors").items()}
    save_file(halved, folder / "half.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(second), other)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if seed:
        with pytest.raises(FastclozeError, match=f"differ: model.safetensors, and {other}. Move"):
            bits(folder)
        (folder / other).unlink()
    assert bits(folder) == pytest.approx(RIGHT["plain"], abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "name", "is_harmless"),
    [
        ("llama", "model.layers.3.mlp.up_proj.weight", False),
        ("llama", "model.layers.0.self_attn.q_proj.bias", False),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", True),
        ("gpt2", "transformer.h.0.attn.masked_bias", True),
        ("bert", "bert.pooler.dense.weight", True),
        ("bert", "cls.other_head.weight", True),
        ("llama", "v_head.summary.0.weight", True),
        ("bert", "bert.encoder.layer.0.output.adapters.down.weight", False),
    ],
)
def test_a_trained_tensor_that_is_not_used_is_refused(kind, name, is_harmless, tmp_path):
    extra = {name: np.ones(4, np.float32)}
    folder = write_checkpoint(tmp_path / "m", kind, edit=lambda tensors: tensors.update(extra))
    if is_harmless:
        assert bundle_of(Engine(folder, device="cpu")).warnings == []
    else:
        with pytest.raises(FastclozeError, match=f"gives no place, such as {name}"):
            Engine(folder, device="cpu")


def test_every_start_token_of_a_template_goes_first(tmp_path):
    engine = Engine(odd.write_with_two_starts(tmp_path / "m"), device="cpu", precision="fp32")
    contexts = [odd.CONTEXT, f"<go><s>{odd.CONTEXT}"]
    scores = engine.score(ROW | {"context": contexts})["surprisal_bits"]
    last = engine.words([f"{odd.CONTEXT} {odd.TARGET}"])["surprisal_bits"][-1]
    assert largest_difference([*scores, last], [RIGHT["two_starts"]] * 3) < 1e-3
    bundle = ModelSource(str(tmp_path / "m")).export(tmp_path / "old", ["fp32"]).folder
    warning = (
        "The tokenizer puts '<go><s>' before a text, and only the first of those tokens is used."
    )
    rewrite_as_version_2(bundle, {"checks": 3}, [warning], before=[0])
    assert bits(bundle) == pytest.approx(RIGHT["two_starts"], abs=1e-3)


def test_a_tokenizer_with_no_decoder_gives_tokens_as_text(tmp_path, caplog):
    folder = odd.write_odd(tmp_path / "m", *odd.STARTS["qwen saved again"][:4])
    saved = json.loads((folder / "tokenizer.json").read_text())
    as_if_lower_cased = {"type": "Replace", "pattern": {"String": "Ġ"}, "content": "ġ"}
    changes = {"decoder": None, "normalizer": as_if_lower_cased}
    (folder / "tokenizer.json").write_text(json.dumps(saved | changes))
    found = Engine(folder, device="cpu").words(["a b"], per_token=True)
    assert found["token"].to_list() == ["a", "b"]
    assert "rewrites" not in caplog.text


def test_tokens_that_end_in_their_space_need_no_correction(tmp_path):
    folder = odd.write_odd(tmp_path / "m", *odd.STARTS["the end in the config"][:4])
    tokens = ["<s>", "</s>", " ", "a", "b", "a ", "b "]
    tokenizer = Tokenizer(
        models.BPE(dict(zip(tokens, range(7), strict=True)), [("a", " "), ("b", " ")])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens(tokens[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    engine = Engine(folder, device="cpu")
    assert engine.words(["a b a"])["n_pieces"].to_list() == [1, 1, 1]
    with pytest.raises(FastclozeError, match="the plain figure is already right"):
        engine.words(["a b a"], correct_boundaries=True)
