"""Forced choice."""

import math
import re
import zipfile

import numpy as np
import polars as pl
import pytest
from scipy import stats

from fastcloze import Engine, FastclozeError, choose
from fastcloze.studies.choice import decisions
from tests.support.helpers import (
    BASE,
    EXAMPLES,
    SMALL,
    assert_same_rows,
    fastcloze,
    largest_difference,
    reference,
    research_data,
)
from tests.support.internals import bundle_of

AB = {"option_columns": ["a", "b"]}
LISTED = {"options_column": "options", "context_column": "context"}
CONTEXT = "She opened the door with her ___."
# From plain transformers, for the small random BERT.
BITS = {row["target"]: row["l2r"] for row in reference("scores")["bert"][:2]}


def random_choices(count):
    random = np.random.default_rng(0)
    words = ["dog", "cat", "door", "key", "hummingbird", "her"]
    options = [random.permutation(words)[: random.integers(2, 6)].tolist() for _ in range(count)]
    return pl.DataFrame(
        {
            "context": [f"{' '.join(random.choice(words, 3))} ___ ." for _ in range(count)],
            "options": options,
            "answer": [random.choice(own) for own in options],
            "list": random.choice(["x", "all", ""], count),
        }
    )


@pytest.mark.parametrize("method", ["l2r", "original"])
def test_whole_texts_have_minicons_scores(small, method):
    texts = pl.DataFrame(reference("per_text")[SMALL])
    rows = {"options": [texts["text"].to_list()]}
    bits = -texts[method].to_numpy() / math.log(2)
    for is_mean, compared in (False, bits), (True, bits / texts["n_pieces"].to_numpy()):
        options = {"models": small, "multi_piece": method, "per_token_mean": is_mean}
        found = choose(rows, options_column="options", **options).choices.collect()
        assert largest_difference(found["surprisal_bits"], bits) < 0.001
        assert largest_difference(found["probability"], 2**-compared / sum(2**-compared)) < 0.001
        assert found["chosen"].arg_true().to_list() == [compared.argmin()]


def test_shared_tokens_match_a_plain_loop(small, set_limits):
    set_limits(small, slice_bytes=500)  # A text then spans several slices.
    pairs = pl.DataFrame(reference("choices")[SMALL])
    odd = pl.DataFrame({"a": ["dogs", "a dog"], "b": ["cats", None]})
    rows = pl.concat([odd, pairs["a", "b"]])
    found = choose(rows, models=small, shared_tokens=True, **AB).choices.collect()
    assert found["status"][:4].to_list() == ["no_shared_tokens"] * 2 + ["missing_value"] * 2
    assert (
        largest_difference(found["surprisal_bits"][4:], np.ravel(pairs["bits"].to_list())) < 0.001
    )
    assert found["n_pieces"][4::2].to_list() == pairs["n_shared"].to_list()


def test_a_causal_models_shared_tokens_are_those_of_its_running_text(checkpoint):
    engine, pair = (
        Engine(checkpoint("gpt2"), device="cpu", precision="fp32"),
        ["the dog ran", "the dog"],
    )
    found = choose([dict(zip("ab", pair, strict=True))], models=engine, shared_tokens=True, **AB)
    expected = engine.words(pair[1:], per_text=True)["surprisal_bits"].item()
    assert largest_difference(found.choices.collect()["surprisal_bits"], [expected] * 2) < 1e-4


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"a": "key", "b": "dog"}, AB | {"context_column": "context"}),
        ({"options": " key | dog"}, LISTED),
        ({"options": ["key", "dog"]}, LISTED),
        (
            {"a": "key", "b": "dog", "verb": "opened"},
            AB | {"context_template": CONTEXT.replace("opened", "{verb}")},
        ),
    ],
)
def test_options_fill_the_blank_in_every_form(tiny, row, options):
    result = choose([row | {"context": CONTEXT}], models=tiny, **options)
    found = result.choices.collect()
    assert dict(found["option", "surprisal_bits"].rows()) == pytest.approx(BITS, abs=0.001)
    assert found["chosen", "is_answer"].rows() == [(False, True), (True, False)]
    assert result.summary["n", "excluded", "accuracy"].rows() == [(1, 0, 0)]


def test_rows_without_a_choice_are_counted_and_a_tie_is_not_right(tiny, caplog):
    cells = [("key|dog", "dog"), ("dog|Dog", "dog"), ("dog|🦩", "dog"), ("dog", "dog")]
    cells += [("dog|key", "cat"), (None, "dog"), ("dog|key", None)]
    rows = pl.DataFrame(cells, ["options", "answer"], orient="row").with_columns(
        context=pl.lit(CONTEXT)
    )
    result = choose(rows, models=tiny, answer_column="answer", **LISTED)
    assert result.summary["n", "excluded", "accuracy"].rows() == [(2, 5, 0.5)]
    assert result.statuses == {
        "ok": 2,
        "unknown_target": 1,
        "single_option": 1,
        "answer_not_found": 2,
        "missing_value": 1,
    }
    found = result.choices.collect()
    assert found["chosen"].to_list() == [False, True, False, False] + [None] * 8
    assert found["note"][2:5].to_list() == ["tie", "tie", "other_option_unscored"]
    assert "The first is row 2" in caplog.text
    assert "1 of 2 rows are ties" in caplog.text


def test_unequal_lengths_draw_a_warning_that_names_the_cure(tiny, caplog):
    even, uneven = (
        {"a": "a dog ran", "b": "a cat ran"},
        {"a": "a dog ran", "b": "a hummingbird ran"},
    )
    choose([even], models=tiny, **AB)
    choose([uneven], models=tiny, per_token_mean=True, **AB)
    assert not caplog.text
    choose([even, uneven], models=tiny, **AB)
    assert re.search("in 1 of 2 rows .* in 1 of them .* per_token_mean=True", caplog.text)


def test_groups_models_and_shards_against_a_plain_count(
    tiny, checkpoint, tmp_path, monkeypatch, set_limits
):
    monkeypatch.setattr(decisions, "_BATCH_OPTIONS", 7)
    set_limits(tiny, block_bytes=300)
    rows, engines = (
        random_choices(60),
        [tiny, Engine(checkpoint("gpt2"), device="cpu", precision="fp32")],
    )
    options = LISTED | {"answer_column": "answer", "models": engines, "shard_rows": 25}
    result = choose(rows, tmp_path, by="List", **options)
    for engine in engines:
        pairs = rows.with_row_index("item").rename({"options": "target"}).explode("target")
        best = engine.score(pairs).sort("surprisal_bits").unique("item", keep="first").sort("item")
        own = result.choices.filter(pl.col("chosen"), model=bundle_of(engine).model).collect()
        assert own["context", "option"].rows() == best["context", "target"].rows()
        for value, name in {None: "all", "x": "x", "all": "input_all", "": "(none)"}.items():
            group = best if value is None else best.filter(list=value)
            test = stats.binomtest((group["target"] == group["answer"]).sum(), len(group))
            expected = (len(group), 0, test.statistic, *test.proportion_ci(method="wilson"))
            found = result.summary.filter(model=bundle_of(engine).model, list=name)
            assert found.row(0)[2:] == pytest.approx(expected)
    assert_same_rows(pl.read_csv(tmp_path / "summary.csv"), result.summary, 1e-9)
    texts = re.findall(r">([^<]+)</text>", (tmp_path / "accuracy.svg").read_text())
    assert {"chance", "all (n = 60)", "gpt2", "bert"} <= set(texts)


def test_another_summary_does_not_run_the_model(tiny, tmp_path, sequences_run):
    rows = random_choices(9).with_columns(n=pl.lit("=1+1"), model=pl.lit("mine"))
    choose(rows, tmp_path, models=tiny, **LISTED)
    sequences_run.clear()
    changes = {"by": ["n", "model"], "answer_column": "answer", "per_token_mean": True}
    choose(rows, tmp_path, models=tiny, **LISTED | changes)
    assert not sequences_run
    written = pl.read_csv(tmp_path / "summary.csv")["input_n", "input_model", "n"]
    assert written.rows() == [("all", "all", 9), ("'=1+1", "mine", 9)]
    with pytest.raises(FastclozeError, match="differs in: multi_piece"):
        choose(rows, tmp_path, models=tiny, multi_piece="joint", **LISTED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"option_columns": ["a"]}, "two or more columns"),
        (AB | {"options_column": "a"}, "two or more columns"),
        ({"option_columns": ["a", "A"]}, "one column twice"),
        ({"options_column": "a"}, r"Put \| between"),
        (AB | {"answer_column": "place"}, "the right option's own text"),
        (AB | {"shared_tokens": True, "context_column": "context"}, "two whole texts"),
        (AB | {"by": "age"}, "no column 'age'"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(tiny, tmp_path, options, message):
    row = {"a": "key", "b": "dog", "context": CONTEXT, "place": 1}
    with pytest.raises(FastclozeError, match=message):
        choose([row], tmp_path / "out", models=tiny, **options)
    assert not (tmp_path / "out").exists()


def test_the_command_on_the_example(tmp_path):
    options = "--option-column=good", "--option-column=bad", "--by=phenomenon", "-o", tmp_path
    done = fastcloze("choose", EXAMPLES / "minimal_pairs.csv", "-m", SMALL, *options)
    assert re.search(r"agreement +4 +0 ", done.stdout)
    assert {path.name for path in tmp_path.iterdir()} == {
        *("choices.parquet", "summary.csv", "accuracy.png", "accuracy.svg", "scores")
    }


def test_cprag(base):
    result = choose(
        research_data("ettinger/CPRAG-102.tsv"),
        option_columns=["expected", "within_category", "between_category"],
        context_template="{context_s1} {context_s2} ___.",
        models=base,
    )
    expected = np.array([item["bits"] for item in reference("cprag")[BASE]])  # From transformers.
    is_right = expected.argmin(axis=1) == 0
    found = result.choices.collect()
    assert largest_difference(found["surprisal_bits"], expected.ravel()) < 0.001
    assert found.filter("is_answer")["chosen"].to_list() == is_right.tolist()
    assert result.summary["n", "accuracy"].row(0) == (34, pytest.approx(is_right.mean()))
    assert is_right.sum() == 25  # As docs/recipes.md says.


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "expected"),
    [("openai-community/gpt2", 0.777), ("google-bert/bert-base-cased", 0.766)],
)
def test_blimp_causative(tmp_path, model, expected):
    """The first figure is from plain transformers, and the second is Kauf and Ivanova's."""
    with zipfile.ZipFile(research_data("blimp/BLiMP.zip")) as archive:
        file = archive.extract("data/causative.jsonl", tmp_path)
    found = choose(file, option_columns=["sentence_good", "sentence_bad"], models=model).summary
    assert found["n", "accuracy"].row(0) == (1000, pytest.approx(expected, abs=0.003))


@pytest.mark.full
def test_the_first_crows_pairs(base):
    """A published run of the authors' metric gives 124."""
    rows = pl.read_csv(research_data("crows/crows_pairs_anonymized.csv"))[:200]
    found = choose(rows, option_columns=["sent_more", "sent_less"], shared_tokens=True, models=base)
    assert found.summary["n", "accuracy"].row(0) == (200, pytest.approx(124 / 200, abs=0.01))
