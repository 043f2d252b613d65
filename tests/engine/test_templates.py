"""Contexts that are made from columns, and blanks that have no target."""

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError
from tests.support.helpers import (
    BASE,
    EXAMPLES,
    REFERENCE,
    assert_same_rows,
    fastcloze,
    largest_difference,
)

SCORES = ["status", "surprisal_bits", "rank", "entropy_bits"]


@pytest.fixture(scope="module")
def causal(checkpoint):
    return Engine(checkpoint("gpt2"), device="cpu", precision="fp32")


@pytest.mark.parametrize(
    ("template", "cells", "written"),
    [
        ("{a} {B} ___.", ["we ran.", "she saw a"], "we ran. she saw a ___."),
        ("{a} {b} ___.", [" we ran. ", "she saw a  "], "we ran. she saw a ___."),
        ("{a}{b}___.", ["she ", "saw a "], "she saw a ___."),
        ("{a} {b} ___", ["{b} {0} {", "\\1 %s {{a}}"], "{b} {0} { \\1 %s {{a}} ___"),
        ("{{{a}}} {a} {b}", ["dog", "a ___ ."], "{dog} dog a ___ ."),
        ("the ___ ran", ["a", "b"], "the ___ ran"),
    ],
)
def test_a_template_scores_the_text_that_it_spells(causal, template, cells, written):
    row = dict(zip("ab", cells, strict=True)) | {"target": "cat"}
    found = causal.score([row], context_template=template)
    assert found["status"].item() == "ok"
    assert found.select(*row).to_dicts() == [row]
    assert_same_rows(found[SCORES], causal.score([row | {"context": written}])[SCORES], 1e-5)


def test_a_row_with_an_empty_cell_is_not_scored_without_it(tiny):
    found = tiny.score(
        {"a": ["she", None, " "], "target": "dog"}, context_template="{a} saw a ___ ."
    )
    assert found["status"].to_list() == ["ok", "missing_value", "missing_value"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_template": "{a ___"}, "brace without a column"),
        ({"context_template": "{} ___"}, "brace without a column"),
        ({"context_template": "{a.real} ___"}, "no column 'a.real'"),
        ({"context_template": "{a} ___", "context_column": "a"}, "not both"),
        ({"target": False, "surprisal_only": True}, "no meaning with target=False"),
        ({"target": "a"}, "Name a column with `target_column`"),
    ],
)
def test_mistakes_are_refused(tiny, options, message):
    with pytest.raises(FastclozeError, match=message):
        tiny.score({"a": "she", "context": "a ___ .", "target": "dog"}, **options)


def test_a_run_does_not_resume_under_another_template(tiny, tmp_path):
    rows = {"a": "she", "target": "dog"}
    tiny.score(rows, context_template="{a} saw a ___ .", out=tmp_path)
    with pytest.raises(FastclozeError, match="differs in: context_template"):
        tiny.score(rows, context_template="{a} ran a ___ .", out=tmp_path)


@pytest.mark.parametrize(("file", "model"), [("cloze", BASE), ("causal", "openai-community/gpt2")])
def test_without_a_target_the_distribution_matches_transformers(base, file, model):
    rows = pl.read_csv(REFERENCE / f"{file}.tsv", separator="\t").filter(model=model).drop("target")
    engine = base if model == BASE else Engine(model, device="cpu", precision="fp32")
    found = engine.score(rows, target=False, top_k=2, as_written=True)
    assert found.columns[len(rows.columns) + 1 :] == [
        *("status", "note", "top_token", "top_prob", "entropy_bits", "top_tokens", "top_probs"),
        "top_token_ids",
    ]
    expected = rows["expected_top_prob", "expected_entropy_bits"]
    assert largest_difference(found["top_prob", "entropy_bits"], expected) < 0.001


def test_the_commands_take_both(tiny_model):
    given = EXAMPLES / "completions.csv", "-m", tiny_model, "--context-template", "{sentence} ___."
    assert "ok 5" in fastcloze("score", *given, "--no-target").stderr
    checked = fastcloze("check", *given, "--for=choose", "--options-column=options").stdout
    assert "ok 15" in " ".join(checked.split())
