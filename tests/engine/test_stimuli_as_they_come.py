"""Marked targets, a leading space, attached punctuation, tokens of cells, and numeric columns."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, ReadOptions, choose, provenance
from tests.support.helpers import EXAMPLES, assert_same_rows, largest_difference, research_data

GPT2 = "openai-community/gpt2"
RESULTS = ["status", "surprisal_bits", "n_pieces"]
CELLS = {
    "item": [1] * 6 + [2] * 2,
    "text": ["the dog", "ran", ",", "", "she saw", "'s key.", ")", "é cat."],
}


@pytest.fixture(scope="module")
def causal(checkpoint):
    return Engine(checkpoint("gpt2"), device="cpu", precision="fp32")


@pytest.fixture(params=["masked", "causal"])
def either(request, tiny, causal):
    return tiny if request.param == "masked" else causal


@pytest.mark.parametrize("n_rows", [60, pytest.param(None, marks=pytest.mark.full)])
def test_a_leading_space_gives_the_sap_benchmarks_values(n_rows):
    rows = pl.read_csv(research_data("sap/items_ClassicGP.gpt2.csv"))[:n_rows]
    options = {"text_column": "word", "by": ["item", "condition"], "leading_space": True}
    found = Engine(GPT2, device="cpu", precision="fp32").words(rows, **options)
    assert largest_difference(found["surprisal_bits"], rows["sum_surprisal_base2"]) < 0.001


def test_a_leading_space_is_as_if_it_were_written(causal, tiny):
    texts = ["the dog ran", " a cat", "<|endoftext|>she saw"]
    written = [" the dog ran", " a cat", "<|endoftext|> she saw"]
    for options in {}, {"per_text": True}, {"per_token": True}:
        found = causal.words(texts, leading_space=True, **options)
        assert_same_rows(
            found[RESULTS[:2]], causal.words(written, as_written=True, **options)[RESULTS[:2]], 1e-4
        )
    places = causal.words(texts, leading_space=True, per_token=True)["row", "start", "end"]
    assert [texts[row][start:end] for row, start, end in places.rows()] == re.findall(
        r"(?<![|\w])\w+", " ".join(texts)
    )
    found = causal.score({"context": [*texts, "___ ran"], "target": "key"}, leading_space=True)
    expected = causal.score({"context": [*written, " ___ ran"], "target": "key"}, as_written=True)
    assert_same_rows(found[RESULTS], expected[RESULTS], 1e-4)
    with pytest.raises(FastclozeError, match="is for causal models"):
        tiny.words(texts[:1], leading_space=True)


def test_a_marked_target_is_scored_as_in_a_blank(either, tmp_path):
    lines = ["she saw a * hummingbird *", "the *dog *ran", "a cat", "*a* *cat*", "___ a *cat*"]
    (tmp_path / "starred.txt").write_text("\n".join(lines))
    found = either.score(tmp_path / "starred.txt", lines=True, target_pattern=r"\*(.+?)\*")
    expected = either.score(
        {"context": ["she saw a ___", "the ___ ran"], "target": ["hummingbird", "dog"]}
    )
    assert_same_rows(found[:2].drop("context"), expected.drop("context"), 1e-4)
    assert found["status"][2:].to_list() == ["no_blank", "multiple_blanks", "multiple_blanks"]
    for pattern, message in {
        r"\*.+\*": "one group",
        "(a)(b)": "one group",
        "*(a)": "not a reg",
    }.items():
        with pytest.raises(FastclozeError, match=message):
            either.score(lines, target_pattern=pattern)


def test_attached_punctuation_has_no_space_before_it(causal, tmp_path):
    spaced = CELLS | {"text": ["the dog", " ran", ",", "", " she saw", "'s key.", ")", " é cat."]}
    expected = causal.words(spaced, by="item", join="")[RESULTS]
    for options in {}, {"attach_punctuation": True, "as_written": True}:
        assert_same_rows(causal.words(CELLS, by="item", **options)[RESULTS], expected, 1e-4)
    apart = causal.words(CELLS, by="item", attach_punctuation=False, out=tmp_path)
    assert_same_rows(apart, causal.words(CELLS, by="item", as_written=True), 1e-4)
    with pytest.raises(FastclozeError, match="differs in: no_attach_punctuation"):
        causal.words(CELLS, by="item", out=tmp_path)


def test_the_tokens_of_a_cell_add_up_to_it(either, tmp_path):
    tokens = either.words(CELLS, by="item", per_token=True, out=tmp_path, shard_rows=3).collect()
    cells, ok = either.words(CELLS, by="item"), pl.col("status") == "ok"
    sums = tokens.filter(ok).group_by("row", maintain_order=True).agg(pl.sum("surprisal_bits"))
    assert_same_rows(sums, cells.filter(ok)["row", "surprisal_bits"], 1e-4)
    assert tokens.filter(row=3)["status"].to_list() == ["missing_value"]
    first = tokens.filter(row=0)["token_index", "token", "start", "end"]
    assert first.rows() == [(0, "the", 0, 3), (1, "dog", 4, 7)]


def test_a_tokens_entropy_is_that_of_its_blank(either):
    tokens = either.words(["the dog saw a cat."], per_token=True)[:-1]
    words = either.words(["the dog saw a cat."])
    assert largest_difference(tokens["entropy_bits"], words["entropy_bits"]) < 1e-4


def test_whole_texts_from_a_file_of_candidates(either, tmp_path):
    candidates = [f"{a} {b}" for a in ["the", "a", "her", "she", "he", "we"] for b in "abcdefghij"]
    (tmp_path / "list.txt").write_text("\r\n".join([*candidates, ""]), "utf-8-sig")
    contexts = ["she saw ___ in the door.", "___ ran.", "no blank"]
    options = {"context_column": "context", "options_file": tmp_path / "list.txt", "models": either}
    found = choose(
        {"context": contexts}, tmp_path / "out", whole_text=True, **options
    ).choices.collect()
    texts = [context.replace("___", each) for context in contexts[:2] for each in candidates]
    assert_same_rows(found[:120][RESULTS], either.words(texts, per_text=True)[RESULTS], 1e-3)
    assert found[120:]["status"].unique().to_list() == ["no_blank"]
    (tmp_path / "list.txt").write_text("dog\ncat")
    with pytest.raises(FastclozeError, match="differs in: listed"):
        choose({"context": contexts}, tmp_path / "out", whole_text=True, **options)


@pytest.mark.parametrize("option", [{"bos": False}, {"leading_space": True}])
def test_choose_takes_the_causal_conventions(causal, option):
    pair = {"a": "the dog ran", "b": "dog the ran"}
    found = choose([pair], option_columns=["a", "b"], models=causal, **option).choices.collect()
    assert_same_rows(
        found[RESULTS], causal.words([*pair.values()], per_text=True, **option)[RESULTS], 1e-4
    )


def test_a_text_files_columns_of_numbers_become_numeric(tiny, tmp_path):
    columns = {
        "context": ["a ___ ."] * 3,
        "target": ["2.50", "3", "4"],
        "rt": ["1.5e2", "NA", " -3"],
    }
    columns |= {"n": ["0", "", "12"], "id": ["1", "007", "2"], "late": ["1", "2", "x"]}
    columns |= {"long": ["1", "2", "9" * 19], "empty": ["", "NA", ""]}
    pl.DataFrame(columns).write_csv(file := tmp_path / "rows.csv")
    plain = tiny.score(file, out=tmp_path / "plain.parquet", parse_numbers=False).collect()
    assert plain["rt"].to_list() == columns["rt"]
    parsed = tiny.score(file, out=tmp_path / "parsed").collect()
    assert parsed["rt", "n"].rows() == [(150.0, 0), (None, None), (-3.0, 12)]
    assert_same_rows(parsed.drop("rt", "n"), plain.drop("rt", "n"), 1e-4)
    with pytest.raises(FastclozeError, match="differs in: the columns that are read as numbers"):
        tiny.score(file, out=tmp_path / "parsed", parse_numbers=False)
    assert tiny.score(columns)["rt"].to_list() == columns["rt"]


def test_whole_floats_are_integers(tiny_model, tmp_path):
    engine = Engine(tiny_model, threads=1.0, max_batch_tokens=64.0)
    options = {"top_k": 3.0, "layers": [1.0, 2.0], "shard_rows": 2.0, "out": tmp_path}
    found = engine.score({"context": "a ___ .", "target": "dog"}, **options).collect()
    assert (len(found["top_tokens"][0]), found.columns[-2:]) == (3, ["layer_1", "layer_2"])
    assert repr(provenance(tmp_path)[0]["options"]["top_k"]) == "3"
    with pytest.raises(FastclozeError, match="whole number"):
        engine.score({"context": "a ___", "target": "dog"}, top_k=2.5)


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R with the arrow package")
def test_the_r_example_gives_pimentel_and_meisters_figure():
    table = research_data("provo/reading_times.tsv")
    Engine(GPT2, device="cpu")  # Puts the pinned commit in the cache.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["Rscript", EXAMPLES / "reading_times.R", table]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"PATH": path})
    gain, n_words = re.search(r"([\d.]+) nat .* (\d+) words", printed).groups()
    assert (float(gain), n_words) == (pytest.approx(0.0363, abs=0.002), "2444")


def test_parsing_numbers_never_joins_two_texts(causal):
    rows = {
        "id": ["1.1", "1.1", "1.10", "1.10"],
        "list": ["2"] * 4,
        "text": ["a", "dog", "the", "cat"],
    }
    plain, parsed = (
        causal.words(rows, by=["list", "id"], parse_numbers=on) for on in (False, True)
    )
    assert_same_rows(parsed, plain.with_columns(pl.col("list").cast(int)))


def test_an_options_file_is_read_in_the_stated_encoding(causal, tmp_path):
    (tmp_path / "list.txt").write_text("собака\nкошка", "cp1251")
    options = {"options_file": tmp_path / "list.txt", "read": ReadOptions(encoding="cp1251")}
    options |= {"context_column": "context", "models": causal, "whole_text": True, "bos": False}
    found = choose({"context": ["a ___", "___ ran"]}, **options).choices.collect()
    assert found["option"].to_list() == ["собака", "кошка"] * 2
    assert found["status"].to_list() == ["ok", "ok", "no_context", "no_context"]
