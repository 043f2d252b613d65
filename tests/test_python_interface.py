"""The interface as someone in a notebook uses it."""

import doctest
import inspect
import re

import pandas as pd
import polars as pl
import pytest

import fastcloze
from fastcloze import Engine, FastclozeError
from fastcloze.engine.options import (
    ChoiceOptions,
    EmbedOptions,
    EngineConfig,
    PredictOptions,
    ScoreOptions,
    WordsOptions,
)
from fastcloze.errors import KEYWORDS
from fastcloze.options import Writing, described_fields
from fastcloze.runtime.backends import onnx_cpu
from fastcloze.studies.options import PrimeOptions, SimilarityOptions, StimuliOptions
from tests.support.helpers import EXAMPLES, ROOT, SMALL, assert_same_rows
from tests.support.helpers import fastcloze as command
from tests.support.internals import bundle_of
from tests.support.revisions import REVISIONS

FUNCTIONS = {name: getattr(fastcloze, name) for name in fastcloze.__all__ if name[0] != "_"}
FUNCTIONS |= {name: getattr(Engine, name) for name in ("score", "embed", "words")}
FUNCTIONS["Engine.predict"] = Engine.predict
del FUNCTIONS["FastclozeError"]
ROW = {"context": "she saw a ___ .", "target": "dog"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_names_every_parameter_and_its_example_runs(name, tmp_path, monkeypatch):
    text = inspect.getdoc(FUNCTIONS[name])
    described = set(re.findall(r"\w+", text.partition("Parameters:")[2].partition("\n\n")[0]))
    assert set(inspect.signature(FUNCTIONS[name]).parameters) - {"self"} <= described
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, {"fastcloze": fastcloze}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("keyword", ["options", "config", "writing", "modle"])
def test_a_study_names_a_keyword_that_it_does_not_have(keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        fastcloze.choose(ROW, options_column="target", **{keyword: ["cat", "dog"]})


@pytest.mark.parametrize("kind", [list, tuple, pl.Series, pd.Series])
def test_a_list_of_sentences_is_a_text_column(tiny, kind):
    texts = ["a <strong>dog</strong> ran?", "the [cat] " * 40 + "<strong>a</strong>", "docs"]
    assert_same_rows(tiny.words(kind(texts)), tiny.words({"text": texts}))
    assert_same_rows(tiny.embed(kind(texts)), tiny.embed({"text": texts}))


@pytest.mark.parametrize(
    "paths",
    [
        ["my texts.csv", "my b.cvs"],
        [str(EXAMPLES), "exmaples"],
        ["my data/*"],
        ["shards"],
        ["my rows.pq"],
    ],
)
def test_mistyped_paths_are_not_scored_as_sentences(tiny, paths):
    with pytest.raises(FastclozeError, match="Check the path"):
        tiny.words(paths)


@pytest.mark.parametrize(
    "texts", [["the", "dog", "."], ["*猫。"], pd.Series(["a", None], dtype="string")]
)
def test_odd_lists_of_texts_are_still_texts(tiny, texts):
    assert tiny.words(texts, per_text=True)["row"].to_list() == list(range(len(texts)))


def test_single_values_stand_for_every_row(tiny):
    assert_same_rows(tiny.score(ROW), tiny.score([ROW]))
    several = tiny.score(ROW | {"target": ["dog", "cat"], "item": 7})
    assert_same_rows(several, tiny.score([ROW | {"target": t, "item": 7} for t in ("dog", "cat")]))


@pytest.mark.parametrize(
    ("method", "call"),
    [("words", "words(['Is it a ___?'])"), ("score", """score({"context": 'Is it a ___?', "t""")],
)
def test_a_sentence_given_as_a_string_is_shown_the_right_call(tiny, method, call):
    with pytest.raises(FastclozeError, match=re.escape(call)):
        getattr(tiny, method)("Is it a ___?")


def test_errors_name_keywords_in_python_and_flags_on_the_command_line(tiny, tiny_model):
    with pytest.raises(FastclozeError, match=r"no column '--x'.*with `target_column`\.$"):
        tiny.score(ROW, target_column="--x")
    with pytest.raises(FastclozeError, match=r"^surprisal_only=True skips what `top_k` asks"):
        tiny.score(ROW, top_k=2, surprisal_only=True)
    options = "-m", tiny_model, "--top-k=2", "--surprisal-only"
    done = command("score", EXAMPLES / "cloze.csv", *options, ok=False)
    assert "--surprisal-only skips what --top-k asks" in done.stderr


def test_studies_pass_their_options_to_the_engine(tiny, tiny_model):
    rows = [ROW | {"related": "cat", "unrelated": "door"}]
    results = [
        fastcloze.prime(rows, models=tiny_model, precision="fp16"),
        fastcloze.similarity(EXAMPLES / "pairs.tsv", model=tiny_model, precision="fp16"),
        fastcloze.stimuli(
            EXAMPLES / "triples.csv", EXAMPLES / "corpus.txt", models=tiny_model, precision="fp16"
        ),
    ]
    assert {report.precision for result in results for report in result.reports} == {"fp16"}
    with pytest.raises(FastclozeError, match="An Engine has its own `precision`"):
        fastcloze.prime(rows, models=tiny, precision="fp16")


def test_taking_turns_between_methods_loads_nothing_again(tiny_model, monkeypatch):
    engine = Engine(tiny_model, device="cpu")
    engine.score(ROW)
    engine.embed(["a <strong>dog</strong>"])
    open_graph = onnx_cpu.Backend.open

    def without_weights(backend, graph, *settings):
        assert not graph.holds_the_model
        return open_graph(backend, graph, *settings)

    monkeypatch.setattr(onnx_cpu.Backend, "open", without_weights)
    assert engine.score(ROW, top_k=3)["top_tokens"].list.len().item() == 3
    assert engine.embed(["a <strong>cat</strong>"])["status"].item() == "ok"
    assert engine.score(ROW, surprisal_only=True)["status"].item() == "ok"


def test_an_error_leaves_a_users_path_as_it_is(tiny, tmp_path):
    with pytest.raises(FastclozeError, match=r"my --old --top-k data\.csv"):
        tiny.score(tmp_path / "my --old --top-k data.csv")


def test_an_engine_names_its_model_and_takes_a_revision():
    engine = Engine(f"{SMALL}@{REVISIONS[SMALL]}", device="cpu", precision="fp32")
    assert (engine.model, bundle_of(engine).revision) == (SMALL, REVISIONS[SMALL])
    assert repr(engine) == f"Engine('{SMALL}@{REVISIONS[SMALL]}', device='cpu', precision='fp32')"
    with pytest.raises(FastclozeError, match="names its revision"):
        Engine(f"{SMALL}@main", revision="other")


def test_a_loaded_model_is_told_to_be_saved():
    class Loaded:
        forward = __call__ = lambda self: None

    for call in Engine, lambda model: fastcloze.predict([ROW], model=model):
        with pytest.raises(FastclozeError, match=r"not a Loaded.*save_pretrained"):
            call(Loaded())


def test_a_negative_seed_is_refused(tiny):
    with pytest.raises(FastclozeError, match="`seed` must be a whole number from 0 to"):
        fastcloze.similarity(EXAMPLES / "pairs.tsv", model=tiny, seed=-1)


def test_predict_takes_only_its_data_by_position(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match="1 positional argument"):
        fastcloze.predict([ROW], "openai-community/gpt2")
    assert not list(tmp_path.iterdir())
    assert_same_rows(fastcloze.predict([ROW], out="a", model=tiny), tiny.predict([ROW]))


def test_an_engine_shows_only_the_names_in_the_docs(tiny):
    page = (ROOT / "docs/python.md").read_text("utf-8")
    documented = set(re.findall(r"`(?:Engine)?\.(\w+)(?:\(\))?`", page))
    assert {name for name in dir(tiny) if not name.startswith("_")} == documented - {"parquet"}
    assert tiny.device == "cpu"
    with pytest.raises(AttributeError):
        tiny.threads = 1


@pytest.mark.parametrize(
    "keyword", ["surprisal_only", "bos", "overwrite", "lines", "parse_numbers"]
)
@pytest.mark.parametrize("value", ["no", "False", [], 2])
def test_a_switch_takes_only_true_or_false(tiny, keyword, value):
    with pytest.raises(FastclozeError, match=f"{keyword}.* must be True or False") as caught:
        tiny.score(ROW, **{keyword: value})
    assert caught.value.option.name == keyword


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("Engine", [EngineConfig]),
        ("score", [ScoreOptions]),
        ("words", [WordsOptions]),
        ("embed", [EmbedOptions]),
        ("Engine.predict", [PredictOptions]),
        ("predict", [PredictOptions, EngineConfig]),
        ("choose", [ChoiceOptions, EngineConfig, Writing]),
        ("prime", [PrimeOptions, EngineConfig, Writing]),
        ("stimuli", [StimuliOptions, EngineConfig]),
        ("similarity", [SimilarityOptions, EngineConfig]),
    ],
)
def test_each_flag_is_a_keyword_with_the_same_default(name, kinds):
    keywords = inspect.signature(FUNCTIONS[name]).parameters
    for kind in kinds:
        for field, (_, _, default) in described_fields(kind).items():
            assert keywords[KEYWORDS.get(field, field)].default == default
