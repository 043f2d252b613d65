"""Doubtful rows get a status and doubtful tables a stop, while ordinary ones run without a word."""

import numpy as np
import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, choose, prime
from tests.support.helpers import assert_same_rows, fastcloze, research_data

STORY = ["we", "saw", "the", "dog", "open", "her", "door", "and", "a", "cat", "ran", "in"]


@pytest.fixture(scope="module")
def causal(checkpoint):
    return Engine(checkpoint("llama"), device="cpu", precision="fp32")


def table(words=STORY, item=1, **columns):
    return {"item": item, "text": words} | columns


@pytest.mark.parametrize(
    ("context", "target", "status"),
    [
        *((slip, "dog", "no_blank") for slip in ["she saw a __.", "a <MASK> ran", "a _ ran"]),
        ("A ... ran home.", "dog", "no_blank"),
        ("She saw a dog in the park.", "dog", "no_blank"),
        ("She waited ... and then she saw a", "dog", "ok"),
        ("She saw a dog in the park.", "She", "ok"),
        ("def __init__(self): call() or", "pass", "ok"),
        ("she had", "had", "ok"),
        ("NA", "dog", "missing_value"),
        *(("a ___", lost, "missing_value") for lost in ["NA", " #N/A", "#WERT!", "#DIV/0!"]),
        *(("a ___", word, "ok") for word in ["Na", "nan", "#1", "#MeToo", "TRUE", "Ġurnata", "*"]),
        *(("a ___", piece, "unknown_target") for piece in ["##s", "▁dog", "*dog*", "dog**"]),
        ("a dog [SEP] a", "cat", "unknown_marker"),
        ("we {BR} saw a", "cat", "unknown_marker"),
        ("we saw a", "cat.<EOS>", "unknown_marker"),
        ("we saw <b>{x}</b> [1] <|endoftext|> a", "A*", "ok"),
        ("Super Bowl XXX was won by", "Dallas", "ok"),
        *((f"We saw a{gap}", "dog", "no_blank") for gap in ["...", " …", " [ ]", " XXX."]),
    ],
)
def test_a_doubtful_row_gets_a_status(causal, context, target, status):
    assert causal.score({"context": context, "target": target})["status"].item() == status


def test_a_missing_value_is_one_in_a_template_a_prime_and_a_text(causal):
    rows = {"first": ["NA", "we"], "target": "dog"}
    assert causal.score(rows, context_template="{first} saw a ___")["status"][0] == "missing_value"
    assert causal.words(["NA", "a dog"], per_text=True)["status"][0] == "missing_value"
    triple = {"context": "a ___", "target": "dog", "related": "NA", "unrelated": "door"}
    assert set(prime([triple], models=causal).statuses) == {"missing_value"}


def test_only_a_masked_models_last_word_needs_its_punctuation(tiny, causal):
    texts = ["the dog ran", "the dog ran."]
    assert tiny.words(texts, word_pattern=r"\S+")["status"][2::3].to_list() == [
        "blank_at_end",
        "ok",
    ]
    assert tiny.predict(["the dog ___"], top_k=1)["status"].item() == "blank_at_end"
    for found in tiny.words(texts, per_text=True), causal.words(texts):
        assert set(found["status"]) == {"ok"}


@pytest.mark.parametrize(
    ("text", "has_words"),
    [("我们 明天 去 图书馆", True), ("The word 明天 means tomorrow", True),
     ("他喝茶。 她看书。", False),
     ("ฉันดื่มน้ำทุกวัน แต่เขาดื่มกาแฟ", False), ("iPhoneを買った", False)],
)  # fmt: skip
def test_words_need_boundaries(causal, text, has_words):
    assert ("no_word_boundaries" not in causal.words([text])["status"]) == has_words


def test_words_cannot_be_counted_without_spaces(causal):
    rows = {"context": ["我们明天去___", "we will go ___"], "target": "home"}
    assert causal.score(rows, context_words=1)["status"].to_list() == ["no_word_boundaries", "ok"]


@pytest.mark.parametrize(
    ("text", "columns", "status"),
    [
        ("a dog saw <strong>a</strong> cat", {"start": 0, "end": 1}, "ambiguous_span"),
        ("a dog saw <strong>a</strong> cat", {"start": 10, "end": 11}, "ok"),
        ("the <strong>dog</strong> saw a cat", {"word": "cat"}, "ambiguous_span"),
        ("a dog saw a cat", {"start": 10, "end": 11, "word": "a"}, "ok"),
        ("a dog saw a cat", {"start": 6, "end": 9, "word": "see"}, "ok"),  # A lemma points nowhere.
    ],
)
def test_two_ways_to_a_span_must_agree(tiny, text, columns, status):
    assert tiny.embed([{"text": text} | columns])["status"].item() == status


def test_offsets_may_have_other_names(tiny):
    found = tiny.embed(
        {"text": "a dog ran", "from": 2, "to": 5}, start_column="from", end_column="to"
    )
    assert found["word"].item() == "dog"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (table(STORY * 3, reader=np.repeat(["a", "b", "c"], 12)), "Row 0 .* 'reader' tells"),
        (table(np.repeat(STORY, 2), reader=[7, 8] * 12), "Row 0 .* 'reader' tells"),
        (table(STORY + STORY[:4] + STORY[5:]), "Row 0 .* repeats itself"),
        (table(n=[1, 2, 3, 4, 5, 6, 8, 9, 10, 11, 12, 13]), "Row 6 .* n 8 after 6"),
        (table(n=[1, 2, 3, 4, 4, 5, 6, 7, 8, 9, 10, 11]), "Row 4 .* n 4 after 4"),
        (table(n=[1, 2, 3, 4, 5, 6, 2, 3, 4, 5, 6, 7]), "Row 6 .* n 2 after 6"),
        (table(n=[f"{n:02}" for n in (1, 2, 3, *range(5, 14))]), "Row 3 .* n 5 after 3"),
        (
            table(item=[1] * 4 + [2] * 4 + [3] * 4, n=[1, 2, 3, 4] * 2 + [2, 3, 4, 5]),
            "Row 8 .* n 2 at",
        ),
        (
            table(word_id=[1, 2, 4, 7, 8, 11, 13, 14, 17, 20, 21, 24], n=range(12)),
            "Row 2 .* word_id",
        ),
        (table(n=[4, 9, 1, 7, 2, 12, 6, 3, 11, 5, 10, 8]), "Row 1 .* n 9 after 4"),
        (table(item=[1] * 6 + [2] * 6, word_number=[*range(2, 8)] * 2), "Row 0 .* 2 at the start"),
        (table(ID=["1", "2-3", *map(str, range(2, 12))]), "Row 2 .* ID 2 after 2"),
        (
            table([*STORY[:6], "we", "saw", "the", "old", "dog"], cond=[*"aaaaaabbbbb"]),
            "'cond' tells",
        ),
        (table(["we", "saw"] * 2), "Row 0 .* repeats itself"),
        (table([*STORY, "\xa0", "x"]), "Row 12 .* has no word"),
        (table([*STORY, "hum", "##ming"]), "Row 13 .* a vocabulary's token"),
        (table([*STORY, "&-um"]), "Row 12 .* holds &-um"),
        (table([*STORY, None, "x"]), "Row 12 .* has no word"),
        (table([*STORY, "FALSE"]), "Row 12 .* has FALSE"),
        (table(["we", "[laughter]", "saw"]), r"Row 1 .* holds \[laughter]"),
        (table(["we", "<s>", "saw"]), "Row 1 .* holds <s>"),
        (table(["▁we", "▁saw", "n"]), "Row 0 .* a vocabulary's token"),
    ],
)
def test_a_doubtful_table_stops_the_run_unless_it_is_to_be_taken_as_written(causal, rows, message):
    with pytest.raises(FastclozeError, match=message):
        causal.words(rows, by="item")
    assert len(causal.words(rows, by="item", as_written=True)) == len(rows["text"])


@pytest.mark.parametrize(
    "rows",
    [
        table(
            [
                "the",
                "dog",
                "saw",
                "the",
                "cat",
                "and",
                "the",
                "dog",
                "saw",
                "a",
                "bird",
                "in",
                "the",
                "door",
            ]
        ),
        table(["he", "had", "had", "it"]),
        table(n=[1, 2, 3, 4, 5, 1, 2, 3, 1, 2, 3, 4], length=list(map(len, STORY))),
        table(item=[1] * 6 + [2] * 6, n=[*range(70, 76), *range(20, 26)]),
        table(n=range(12), region=[1, 2, 3, 3, 4, 5, 6, 7, 7, 8, 9, 10]),
        table(["we", "saw", ",", "a", "dog", "run"], n=[1, 2, 2, 3, 4, 5]),
        table(["a", "to", "the", "door", "we"], length=[1, 2, 3, 4, 2]),
        table(["the dog", "", "saw", "a cat", "run"]),
        table(IA_ID=range(1, 13), fixation=[1, 2, 3, 5, 6, 7, 8, 10, 11, 12, 14, 15]),
        table(region=[1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10, 11]),
        table([*"我爱你", "中国", *"的山和水"], start=[0, 1, 2, 3, 5, 6, 7, 8]),
        table(["we", "saw", "it"] * 2, word_id=range(6)),
        table(["we", "saw"] * 2 + STORY * 3, item=[0] * 4 + [*range(1, 37)]),
        table(
            ["we", "saw", "the", "dog", ".", "he", "saw", "the", "dog", "."],
            sentence=[1] * 5 + [2] * 5,
        ),
        table(["IT", "IS", "TRUE", "NOW"]),
        table(["he", "[sic]", "a<b", "null", "None", "<|endoftext|>", "we"]),
    ],
)
def test_an_ordinary_table_runs_without_a_word(causal, rows):
    assert "ok" in causal.words(rows, by="item")["status"]


def test_a_fault_is_found_across_files(causal, tmp_path):
    for name, numbers in {"a": range(6), "b": range(7, 13)}.items():
        rows = {"text": STORY[:6] if name == "a" else STORY[6:], "n": numbers}
        pl.DataFrame(rows).write_csv(tmp_path / f"{name}.csv")
    with pytest.raises(FastclozeError, match=r"Row 6 .* n 7 after 5"):
        causal.words(tmp_path, one_text=True)


@pytest.mark.parametrize("options", [{}, {"per_token": True}])
def test_what_is_ignored_is_as_if_it_were_absent(causal, options):
    run = {"one_text": True, "ignore": "sp|<EOS>|^$"} | options
    found = causal.words(["a", "sp", "", "spoon", " sp ", "<EOS>fell<EOS>"], **run)
    expected = causal.words(["a", "spoon", "fell"], one_text=True, **options)
    assert_same_rows(found.filter(status="ok")[:, -1:], expected[:, -1:])
    assert found.filter(status="ignored")["row"].to_list() == [1, 4]


def test_a_marker_in_a_whole_text_is_ignored_on_request(causal):
    with pytest.raises(FastclozeError, match='ignore="<EOS>"'):
        causal.words(["a <EOS> dog ran.<EOS>"])
    found = causal.words(["a <EOS> dog ran.<EOS>"], ignore="<EOS>")
    assert found["start", "word"].rows() == [(0, "a"), (8, "dog"), (12, "ran")]
    assert_same_rows(found[:, -6:], causal.words(["a dog ran."])[:, -6:])


def test_options_that_become_equal_stop_choose(causal):
    rows = {"a": ["a dog ran", "a cat ran"], "b": ["a dog ran", "a\xa0cat ran"]}
    with pytest.raises(FastclozeError, match=r"Row 1 .* 'a\\xa0cat ran'"):
        choose(rows, option_columns=["a", "b"], models=causal)
    found = choose(
        rows, option_columns=["a", "b"], models=causal, as_written=True
    ).choices.collect()
    assert found["note"].to_list() == ["tie", "tie", None, None]


def test_choose_tells_contexts_and_answers_from_labels(causal):
    def accuracy(**columns):
        rows = {"a": ["a dog ran", "we saw"], "b": ["ran ran ran a a", "saw saw we we we"]}
        return choose(rows | columns, option_columns=["a", "b"], models=causal).summary["accuracy"][
            0
        ]

    assert accuracy(context=["high", "low"], label=["agreement", "order"]) == accuracy() == 1
    assert accuracy(correct=["a dog ran", "saw saw we we we"]) == 0.5
    with pytest.raises(FastclozeError, match="'label' seems to say which option is right"):
        accuracy(label=[0, 1])


@pytest.mark.parametrize(
    ("context", "options", "is_used"),
    [("high constraint", "We ran.|We runs.", False), ("dogs", "ran|runs", True),
     ("Who ran?", "We ran.|We runs.", True)],
)  # fmt: skip
def test_a_column_named_context_is_used_unless_it_labels(causal, context, options, is_used):
    rows = [{"context": context, "o": options}]
    found, expected = (
        choose(rows, options_column="o", context_column=name, models=causal).choices
        for name in (None, "context" if is_used else "")
    )
    assert_same_rows(found, expected)


def test_a_treebanks_brackets_are_brackets_and_a_filler_is_a_whole_word(causal):
    spelled = causal.words(["we", "-LRB-", "uh", "uh-huh", "-RRB-"], one_text=True, ignore="uh")
    plain = causal.words(["we", "(", "uh-huh", ")"], one_text=True)
    assert_same_rows(spelled[[0, 1, 3, 4], -6:], plain[:, -6:])


def test_words_after_the_blank_count_in_the_rows_that_have_them(causal, set_limits):
    set_limits(causal, slice_bytes=200)
    rows = {"context": ["a ___ ran", "we saw a ___.", "the ___ saw a cat"] * 3, "o": "dog|door"}
    auto, whole, blank = (
        choose(rows, options_column="o", whole_text=how, models=causal).choices.collect()
        for how in (None, True, False)
    )
    has_words = pl.col("row") % 3 != 1
    assert_same_rows(auto.filter(has_words), whole.filter(has_words))
    assert_same_rows(auto.filter(~has_words), blank.filter(~has_words))


def test_a_file_of_options_has_no_right_one(causal, tmp_path):
    (tmp_path / "list.txt").write_text("dog\ncat")
    found = choose(
        {"context": ["a ___"]}, tmp_path / "out", options_file=tmp_path / "list.txt", models=causal
    )
    assert found.summary["n", "accuracy"].rows() == [(1, None)]
    assert found.choices.collect()["is_answer"].null_count() == 2
    assert not list(tmp_path.glob("out/accuracy.*"))


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("provo/published_gpt2.tsv", "--for words --text-column word --by text_id"),
        ("provo/reading_times.tsv", "--for words --text-column word --by text_id"),
        ("sap/items_ClassicGP.gpt2.csv", "--for words --text-column word --by item --by condition"),
        (
            "crows/crows_pairs_anonymized.csv",
            "--for choose --option-column sent_more --option-column sent_less",
        ),
        ("priming/stimuli.csv", ""),
    ],
)
def test_the_published_tables_draw_no_warning(file, flags):
    done = fastcloze("check", research_data(file), *flags.split(), "-m", "openai-community/gpt2")
    assert "Warning" not in done.stderr
