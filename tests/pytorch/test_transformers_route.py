"""Models that run in PyTorch, against plain transformers."""

import functools
import logging
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from fastcloze import Engine, FastclozeError, choose, provenance
from fastcloze.engine.cluster.worker import Shipment
from fastcloze.models.architectures.in_pytorch import InPytorch, token_limit
from fastcloze.runtime.backends import pytorch_model
from tests.support.checkpoints import VOCABULARY, write_checkpoint, write_tokenizer
from tests.support.helpers import EXAMPLES, ROOT, assert_same_rows, cloze_rows, fastcloze
from tests.support.internals import bundle_of, executor_of
from tests.support.plain import SLOW_KINDS, Plain, write_slow_model

CONTEXT = "she opened the door with her"
TARGETS = ["key", "keys and the dog", "keys and a cat", "hummingbird"]
LONG = " ".join(np.random.default_rng(0).choice(["the", "dog", "saw", "her", "cat", "with"], 150))
CLOSE = {"abs": 0.001}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def opened(kind):
        folder = write_slow_model(tmp_path_factory.mktemp(kind), kind)
        return Engine(folder, device="cpu"), Plain(folder)

    return opened


@pytest.mark.parametrize("kind", SLOW_KINDS)
def test_every_command_matches_transformers(models, kind):
    engine, plain = models(kind)
    assert bundle_of(engine).config["is_lean"]
    before, rows = [0, *plain.ids(CONTEXT)], {"context": CONTEXT, "target": TARGETS}
    found = engine.score(rows, top_k=3, layers="all", temperature=2.5, renyi=2)
    expected = [plain.bits(before, plain.ids(f" {target}")).sum() for target in TARGETS]
    assert found["surprisal_bits"].to_list() == pytest.approx(expected, **CLOSE)
    first, probs = found.row(0, named=True), plain.next_probs(before)
    tempered = plain.bits(before, key := plain.ids(" key"), 2.5)
    assert first["surprisal_bits_temperature_2.5"] == pytest.approx(tempered[0], **CLOSE)
    assert first["entropy_bits"] == pytest.approx(-(probs * np.log2(probs)).sum(), **CLOSE)
    assert first["renyi_bits_2"] == pytest.approx(-np.log2((probs**2).sum()), **CLOSE)
    assert first["rank"] == 1 + (probs > probs[key[0]]).sum()
    assert first["top_token_ids"] == np.argsort(-probs)[:3].tolist()
    for layer, state in enumerate(plain.output(before).hidden_states):
        assert first[f"layer_{layer}"] == pytest.approx(state[0, -1].tolist(), **CLOSE)

    options = {"context": [f"{CONTEXT} ___"], "options": [TARGETS]}
    choices = choose(options, options_column="options", models=engine).choices.collect()
    assert choices["surprisal_bits"].to_list() == pytest.approx(expected, **CLOSE)

    word = plain.ids(" hummingbird")
    vector = engine.embed([f"{CONTEXT} <strong>hummingbird</strong>"], layers=[0, 2], combine="sum")
    states = plain.output(before + word).hidden_states
    mean = (states[0] + states[2])[0, -len(word) :].mean(0)
    assert vector["vector"][0].to_list() == pytest.approx(mean.tolist(), **CLOSE)


@pytest.mark.parametrize("kind", SLOW_KINDS)
def test_texts_longer_than_the_window_match_transformers(models, kind):
    """Only Mamba has no window of its own. Phi-3's is where its positions would change."""
    (engine, plain), options = models(kind), {"window": 64} if kind == "mamba" else {}
    ids, text = plain.ids(f" {LONG}"), f"a {LONG}"
    found = engine.words([text], **options)["surprisal_bits"].to_list()
    assert found == pytest.approx(plain.windowed_bits([0], plain.ids(text), 64, 32), **CLOSE)
    last = engine.score({"context": text, "target": "key"}, **options).row(0, named=True)
    expected = plain.bits([0, *ids[-62:]], key := plain.ids(" key"))[0]
    assert (last["surprisal_bits"], last["note"]) == (pytest.approx(expected, **CLOSE), "windowed")
    vector = engine.embed([f"{text} <strong>key</strong>"], layers=2, **options)["layer_2"][0]
    state = plain.output([0, *ids[-62:], *key]).hidden_states[2][0, -1]
    assert vector.to_list() == pytest.approx(state.tolist(), **CLOSE)


def test_it_gives_what_the_direct_route_does(checkpoint, tmp_path, monkeypatch):
    """For a model that both can run, with and without the split at its output layer."""

    def results(engine, kind):
        texts, rows = ["the dog saw a hummingbird ."], cloze_rows(20)
        words = engine.words(
            texts, correct_boundaries=kind == "gpt2", layers="all", combine="concat"
        )
        return (
            engine.score(rows, top_k=2),
            words.explode("vector"),
            engine.predict(["a dog saw ___ ."]),
        )

    def failing(self, features):
        return features[:0] if self._is_lean else features

    kinds = "gpt2", "bert"
    expected = {k: results(Engine(checkpoint(k), precision="fp32"), k) for k in kinds}
    monkeypatch.setattr("fastcloze.export.routes._obstacle", lambda _: "is being tested")
    for is_lean in True, False:
        if not is_lean:
            monkeypatch.setattr(pytorch_model.Split, "head", failing)
        for kind in kinds:
            engine = Engine(write_checkpoint(tmp_path / f"{kind}{is_lean}", kind), device="cpu")
            assert bundle_of(engine).config["is_lean"] == is_lean
            for found, direct in zip(results(engine, kind), expected[kind], strict=True):
                assert_same_rows(found, direct)


def test_a_run_says_once_that_it_is_slow_and_resumes(models, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fastcloze")
    engine, rows = Engine(models("olmoe")[0].model, device="cpu"), cloze_rows(30)
    expected = engine.score(rows, out=tmp_path, shard_rows=10).collect()
    (tmp_path / "part-000001.parquet").unlink()
    assert_same_rows(engine.score(rows, out=tmp_path), expected)
    assert (caplog.text.count("slow route"), "20 of 30 rows are already" in caplog.text) == (
        1,
        True,
    )
    assert provenance(tmp_path)[0]["precision"] == "fp32"


def test_fp16_is_checked_against_the_stored_results(models, tmp_path):
    engine, rows = models("olmoe")[0], cloze_rows(10)
    found = Engine(engine.model, device="cpu", precision="fp16").score(rows, out=tmp_path).collect()
    assert 0 < (found["surprisal_bits"] - engine.score(rows)["surprisal_bits"]).abs().max() < 0.25
    assert 0 < provenance(tmp_path)[0]["precision_error"]["mean_bits"] < 0.05


def test_workers_are_sent_its_checkpoint(models, tmp_path, monkeypatch):
    engine, rows = models("mamba")[0], cloze_rows(40)
    found = Engine(engine.model, device="cpu", workers=1).score(rows, out=tmp_path, shard_rows=20)
    assert_same_rows(found, engine.score(rows))
    executor = executor_of(engine)
    weights = executor.weights(executor.setup)
    folder, _ = Shipment.pack(bundle_of(engine), weights, {}, is_local=False).unpack()
    assert bundle_of(engine).open_weights(folder, "fp32").path == folder / "config.json"
    sys.modules["ray"].shutdown()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["score", EXAMPLES / "cloze.csv", "--lens", "all"], "--lens needs the direct route"),
        (["score", EXAMPLES / "cloze.csv", "--precision", "int16"], "which int16 needs"),
        (["score", EXAMPLES / "cloze.csv", "--device", "cuda"], "PyTorch .* has no cuda:0"),
        (["export", "--out", "bundle"], "cannot be exported. It runs in PyTorch"),
    ],
)
def test_what_it_cannot_do_is_refused(models, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    message = fastcloze(*arguments, "-m", models("mamba")[0].model, ok=False).stderr
    assert re.search(cause, message)


def test_a_cached_model_asks_for_pytorch_where_that_lacks(models):
    (engine := models("mamba")[0]).words(["a dog"])
    env = os.environ | {"PYTHONPATH": ""}
    done = fastcloze("words", "--text", "a dog", "-m", engine.model, ok=False, env=env)
    assert 'pip install ".[torch]"' in done.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"keep_window_size": 32},
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "longrope", "original_max_position_embeddings": 32}
            }
        },
    ],
)
def test_a_window_ends_where_later_tokens_would_begin_to_matter(settings):
    assert token_limit({"max_position_embeddings": 256} | settings, is_causal=True) == 32


def test_weights_that_change_under_an_engine_are_refused(models, tmp_path):
    engine = Engine(shutil.copytree(models("mamba")[0].model, tmp_path / "m"), device="cpu")
    shutil.copy(f"{models('rwkv')[0].model}/model.safetensors", tmp_path / "m")
    with pytest.raises(FastclozeError, match="have changed"):
        engine.score(cloze_rows(2))


def test_a_masked_model_of_another_type_runs_without_optimum(tmp_path):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "embedding_size": 16,
        "num_attention_heads": 2,
        "intermediate_size": 48,
    }
    config = transformers.AlbertConfig(vocab_size=len(VOCABULARY), initializer_range=0.3, **sizes)
    transformers.AlbertForMaskedLM(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    engine, plain = Engine(tmp_path, device="cpu"), Plain(tmp_path, is_masked=True)
    assert isinstance(bundle_of(engine).architecture, InPytorch)
    logits = plain.output(plain.tokenizer.encode("the [MASK] ran .")).logits[0, 2]
    expected = -logits.log_softmax(-1)[plain.ids("dog")[0]].item() / np.log(2)
    found = engine.score({"context": "the ___ ran .", "target": "dog"})["surprisal_bits"][0]
    assert found == pytest.approx(expected, **CLOSE)


def test_a_run_on_another_route_does_not_import_pytorch(checkpoint):
    """The model is in the cache by then. An export imports transformers, and that PyTorch."""
    script = "import sys, fastcloze\n"
    script += "fastcloze.Engine(sys.argv[1]).words(['a dog'])\nassert 'torch' not in sys.modules"
    Engine(model := checkpoint("llama")).words(["a dog"])
    subprocess.check_call([sys.executable, "-c", script, model], cwd=ROOT)
