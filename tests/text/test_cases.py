"""Tables as people really have them give the number of the text that was read, or none.

The files in tests/cases are model-written. The values are from transformers and PyTorch, one pass
at a time: `bits` for the text as it was read, and `literal` for its literal reading.
"""

import functools
import shlex

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, ReadOptions, choose
from tests.support.helpers import BASE, ROOT, fastcloze, largest_difference

CASES = ROOT / "tests/cases"
GPT2, PYTHIA, XLM = "openai-community/gpt2", "EleutherAI/pythia-70m", "FacebookAI/xlm-roberta-base"
STARRED = {"lines": True, "target_pattern": r"\*(.+?)\*"}
STORY = {"text_column": "word", "one_text": True}


def by(column, **more):
    return {"text_column": "word", "by": column} | more


@pytest.fixture(scope="module")
def engine():
    return functools.cache(lambda model: Engine(model, device="cpu", precision="fp32"))


@pytest.mark.parametrize(
    ("file", "model", "command", "options", "rows", "bits", "literal"),
    [
        ("punctuation_cells.csv", GPT2, "words", by("text_id"), [3], [4.26], [14.76]),
        ("added_space_cells.csv", PYTHIA, "words", by("text_id"), [1], [14.98], [17.59]),
        ("added_space_context.csv", PYTHIA, "score", {}, [0, 1, 2], [0.18, 8.96, 5.10],
         [12.94, 18.06, 15.68]),
        ("spaced_punctuation.csv", GPT2, "score", {}, [0, 1], [4.26, 0.55], [14.76, 0.55]),
        ("own_spaces.jsonl", GPT2, "words", by("clip"), [4], [1.21], [18.31]),
        ("double_apostrophe.csv", GPT2, "words", by("s", attach_punctuation=True), [5], [10.54],
         None),
        ("star_regions.csv", GPT2, "words", {"text_column": "sentence", "word_pattern": "[^*]+"},
         [1], [11.03], [21.48]),
        ("bar_regions.csv", GPT2, "words", {"words_column": "text"}, [1], [30.52], [38.67]),
        ("odd_space.csv", GPT2, "score", {}, [0, 1, 2, 3], [8.87] * 4, [10.63, 22.11, 8.05, 9.23]),
        ("decomposed_accents.csv", GPT2, "score", {}, [0], [3.75], [28.92]),
        ("target_line_break.csv", GPT2, "score", {}, [0], [8.87], [18.17]),
        ("blank_at_end.csv", BASE, "score", {"context_template": "{context}."}, [0], [2.96], None),
        ("glued_end.csv", GPT2, "words", by("sentence_id", ignore="<EOS>"), [4], [10.22], None),
        ("pause_marks.csv", GPT2, "words", by("story", ignore=r"sp|\{BR\}"), [3], [2.47], None),
        ("one_story.tsv", GPT2, "words", STORY, [3], [13.68], None),
        ("headerless.csv", GPT2, "words",
         STORY | {"text_column": "column_1", "read": ReadOptions(header=False)}, [3], [7.73], None),
        ("aligned.dat", GPT2, "words", by("TEXT"), [2], [10.36], None),
        ("encoding.csv", PYTHIA, "score", {}, [0, 1, 2], [19.61, 25.69, 22.68], None),
        ("participants.csv", GPT2, "words", by(["text_id", "participant"]), [11], [12.80], None),
        ("uncounted_words.csv", PYTHIA, "words", by("text_id", context_words=1), [4], [19.55],
         None),
        pytest.param("unsegmented.csv", XLM, "words", {"per_text": True}, [0], [19.49], [62.84],
                     marks=pytest.mark.full),
    ],
)  # fmt: skip
def test_the_text_that_was_read_is_scored(
    engine, file, model, command, options, rows, bits, literal, caplog
):
    run = functools.partial(getattr(engine(model), command), CASES / file, **options)
    found = run()[rows]
    assert largest_difference(found["surprisal_bits"], bits) < 0.015
    assert found["note"].null_count() == len(rows)
    assert all(message.startswith(("Rows with null", "Exporting")) for message in caplog.messages)
    if literal:
        assert largest_difference(run(as_written=True)[rows, "surprisal_bits"], literal) < 0.015


def test_cells_that_share_a_token_get_no_number(engine):
    found = engine(GPT2).words(CASES / "punctuation_cells.csv", **by("text_id"))
    assert found.filter(status="target_not_aligned")["word"].to_list() == ["did", "n't"]


def test_a_space_before_a_text_changes_only_its_offsets(engine):
    first, second = engine(GPT2).words(CASES / "leading_space.csv").partition_by("row")
    assert first["surprisal_bits"].to_list() == second["surprisal_bits"].to_list()
    assert (second["start"] - first["start"]).to_list() == [1] * 4


@pytest.mark.parametrize(
    ("file", "model", "command", "options", "status", "literal"),
    [
        ("mistyped_blank.csv", GPT2, "score", {}, "no_blank", [13.90, 25.03, 24.72]),
        ("vocabulary_piece.csv", BASE, "score", {}, "unknown_target", [34.98]),
        ("doubled_mark.txt", GPT2, "score", STARRED, "unknown_target", [27.33]),
        ("blank_at_end.csv", BASE, "score", {}, "blank_at_end", [32.29]),
        ("unspaced_words.csv", PYTHIA, "words", {}, "no_word_boundaries", []),
        ("embed_disagreement.csv", BASE, "embed", {}, "ambiguous_span", []),
    ],
)
def test_a_doubtful_row_gets_a_status(engine, file, model, command, options, status, literal):
    run = functools.partial(getattr(engine(model), command), CASES / file, **options)
    assert set(run()["status"]) == {status}
    written = run(as_written=True)
    assert set(written["status"]) == {"ok"}
    if literal:
        assert largest_difference(written["surprisal_bits"][: len(literal)], literal) < 0.015


def test_the_message_for_a_blank_at_the_end_shows_the_template():
    done = fastcloze("score", CASES / "blank_at_end.csv", "--device=cpu", ok=False)
    assert "--context-template '{context}.' adds a full stop" in done.stderr


@pytest.mark.parametrize(
    ("file", "flags", "named", "row", "literal"),
    [
        ("participants.csv", "--by text_id", "Row 0 .* 'participant'", 11, 0.06),
        ("filtered_rows.csv", "--by text_id", "Row 4 .* word_id 6 after 4", 4, 12.68),
        ("token_rows.tsv", "--by story", "Row 1 .* word_idx 0 after 0", None, None),
        ("missing_word.csv", "--by text_id", "Row 3 .* NA in 'word'", None, None),
        ("lost_word.csv", "--by story", r"Row 2 .* #NAME\? in 'word'", None, None),
        ("excel_words.csv", "--by story", "Row 6 .* TRUE in 'word'", None, None),
        ("glued_end.csv", "--by sentence_id", "Row 4 .* --ignore '<EOS>'", 4, 51.52),
        ("pause_marks.csv", "--by story", r"Row 2 .* --ignore 'sp\|\\\{BR\\\}'", 3, 13.74),
        ("one_story.tsv", "", "7 of the 7 texts .* --one-text", 3, 18.88),
    ],
)
def test_a_doubtful_table_stops_the_run_and_check(file, flags, named, row, literal, tmp_path):
    given = CASES / file, "--text-column", "word", *shlex.split(flags), "-m", GPT2, "--device=cpu"
    for command in ["words"], ["check", "--for", "words"]:
        stopped = fastcloze(*command, *given, "--out", tmp_path / "out", ok=False)
        assert pl.Series([stopped.stderr]).str.contains(named).item()
        assert not list(tmp_path.iterdir())
    if literal:
        out = tmp_path / "out.csv"
        fastcloze("words", *given, "--as-written", "--precision=fp32", "--out", out)
        assert pl.read_csv(out)[row, "surprisal_bits"] == pytest.approx(literal, abs=0.015)


def test_utf8_with_a_stray_byte_is_refused_by_its_line(tiny):
    with pytest.raises(FastclozeError, match=r"encoding.* line 3 is not utf-8 text: 'He didn"):
        tiny.score(CASES / "encoding_mixed.csv")


def test_plain_numbers_become_numbers_but_not_in_csv(checkpoint, tmp_path):
    command = "words", CASES / "numbers.csv", "--text-column=word", "--by=text_id"
    for name in "out.parquet", "out.csv":
        done = fastcloze(*command, "-m", checkpoint("gpt2"), "--out", tmp_path / name)
        assert "stays text" not in done.stderr
    assert pl.read_parquet(tmp_path / "out.parquet")["text_id", "rt", "subject"].rows() == [
        (1, 301.5, "007"),
        (1, 288.0, "007"),
        (1, None, "007"),
    ]
    written = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    assert written["rt"].to_list() == ["301.5", "288", "NA"]


@pytest.mark.parametrize(
    ("file", "columns", "switched_off", "literal"),
    [
        ("answer_column.csv", ["a", "b"], {"answer_column": ""}, 0),
        ("context_column.csv", ["good", "bad"], {"context_column": ""}, 0),
        ("right_context.csv", ["good", "bad"], {"whole_text": False}, 0.5),
    ],
)
def test_choose_uses_what_the_table_plainly_says(engine, file, columns, switched_off, literal):
    run = functools.partial(choose, CASES / file, option_columns=columns, models=engine(GPT2))
    assert run().summary["accuracy"].item() == 1
    assert run(**switched_off).summary["accuracy"].item() == literal
