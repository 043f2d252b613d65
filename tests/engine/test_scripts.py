"""Spaces and word ends in other scripts. The texts are model-written, and the values come from
transformers and PyTorch, one pass at a time."""

import unicodedata

import polars as pl
import pytest
import regex

from fastcloze import Engine
from fastcloze.text import spacing
from tests.support.helpers import fastcloze, largest_difference
from tests.support.internals import bundle_of

BY = {"text_column": "word", "by": "item"}
UNSPACED_BLANKS = ["日本の首都は___です。", "我每天早上都喝一杯___。"]


@pytest.fixture(scope="module")
def pythia():
    return Engine("EleutherAI/pythia-70m", device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def gpt2():
    return Engine("openai-community/gpt2", device="cpu", precision="fp32")


def cells(*texts):
    return pl.DataFrame(
        [(item, word) for item, text in enumerate(texts) for word in text.split()],
        ["item", "word"],
        orient="row",
    )


@pytest.mark.parametrize(
    "before",
    ["一杯", "食べる", "コーヒー", "ฉันดื่ม", "ខ្ញុំ", "好。", "well-", "and/", "de l’", "dell'",
     'said "', "sagte „", "rief: »", "dijo ¿", "a (", "他说：「", "Il s'", "de lʼ", "de l´",
     "他说：“", "他说：“你好。”", "我有3"],
)  # fmt: skip
def test_a_word_runs_on(before):
    assert spacing.runs_on(before, "a")


@pytest.mark.parametrize(
    "before",
    ["the", "나는 커피를", "the cats'", "was goin'", 'said "no"', "said 'no'", "sagte „nein“",
     "rief: »nein«", "so -", "the end.", "it (yes)", "«oui»", "Good ol'", "He was 6'", "I have 3"],
)  # fmt: skip
def test_a_word_follows_after_a_space(before):
    assert not spacing.runs_on(before, "a")


def test_korean_has_spaces_around_its_hanja():
    assert not spacing.runs_on("大韓民國", "국") and not spacing.runs_on("우리", "國")


@pytest.mark.parametrize(
    "written",
    ["Er rief: »Komm her!«", "She said, “Go home” twice.", "Er sagte „nein“ dazu.", "वह आया। फिर",
     "¿Qué tal? Bien.", 'He said "no" and "yes".', "It (really) isn't", "Il dit «oui» ici"],
)  # fmt: skip
def test_punctuation_in_cells_of_its_own_is_attached_as_it_was_written(written):
    text, *rest = regex.findall(r"[\w\p{M}']+|\S", written)
    for cell in rest:
        text += cell if spacing.attaches(text, cell) else f" {cell}"
    assert text == written


@pytest.mark.parametrize("written", ["James' book", "the dogs' bowl", "He says 'no' twice"])
def test_a_possessive_is_told_from_an_opening_quote_mark(written):
    text, *rest = regex.findall(r"\w+|\S", written)
    for at, cell in enumerate(rest):
        text += cell if spacing.attaches(text, cell, rest[at + 1 :]) else f" {cell}"
    assert text == written


def test_a_number_follows_its_currency_sign():
    assert spacing.runs_on("It costs $", "5") and not spacing.runs_on("It costs 5$", "5")


def test_predict_says_where_it_guessed_that_no_space_follows(pythia):
    found = pythia.predict(["Il s'", "Il s'___", "Good ol'", "他说：“", "我有3"], top_k=1)
    assert found["note"].to_list() == ["no_space_added", None, None, None, None]
    assert found["status"].to_list() == ["ok"] * 3 + ["no_word_boundaries"] * 2
    assert found[0, "word"] == found[1, "word"]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({"item": 1, "word": ["the", " NA"]}, BY),
        ({"text": ["the NA"], "words": [["the", "NA"]]}, {"words_column": "words"}),
    ],
)
def test_a_missing_value_is_seen_with_padding_or_in_a_list(tiny, data, options, caplog):
    tiny.words(data, **options)
    assert "hold NA" in caplog.text


def test_a_space_that_is_added_keeps_its_number_and_gets_a_note(pythia, caplog):
    contexts = [
        "我每天早上都喝一杯",
        "我每天早上都喝一杯___",
        "He is a well-",
        "He is well",
        "나는",
    ]
    found = pythia.score({"context": contexts, "target": ["咖啡"] * 2 + ["known"] * 2 + ["커피를"]})
    assert largest_difference(found["surprisal_bits"][:2], [20.66, 16.10]) < 0.02
    assert found["note"].to_list() == ["added_space", None, "added_space", None, None]
    assert "write a blank (___)" in caplog.text


def test_chinese_cells_name_the_way_to_join_them(pythia, caplog):
    spaced, joined = (pythia.words(cells("我 每天 早上"), join=join, **BY) for join in (None, ""))
    assert (
        largest_difference([each[1, "surprisal_bits"] for each in (spaced, joined)], [23.79, 14.09])
        < 0.02
    )
    assert (spaced[1, "note"], joined[1, "note"]) == ("added_space", None)
    assert 'join=""' in caplog.text


def test_odd_spaces_before_a_target(pythia):
    contexts = [f"He stirred his tea with a{space}___." for space in (" ", "\xa0", "  ")]
    found = pythia.score({"context": contexts, "target": "spoon"})
    assert largest_difference(found["surprisal_bits"], [7.11, 14.10, 13.80]) < 0.02
    for rows in found, pythia.predict(contexts, top_k=1):
        assert rows["note"].to_list() == [None, "odd_space", "odd_space"]
    words = pythia.words(["paid 40\xa0dollars today"], correct_boundaries=True)
    assert words["note"].to_list() == [None, None, "odd_space", None]


def test_decomposed_accents_get_a_note_only_if_the_tokenizer_minds(gpt2, small):
    texts = [unicodedata.normalize(form, "Le café est fermé") for form in ("NFC", "NFD")]
    assert gpt2.words(texts, per_text=True)["note"].to_list() == [None, "decomposed_accents"]
    assert small.words(texts, per_text=True)["note"].to_list() == [None, None]


def test_opening_marks_are_attached(gpt2):
    rows = cells("Er rief : »Komm her ! «", "She said , “ Go home ”")
    found = gpt2.words(rows, attach_punctuation=True, **BY)
    assert largest_difference(found[[3, 11], "surprisal_bits"], [33.66, 14.66]) < 0.01
    assert found["note"].null_count() == len(rows)
    assert gpt2.words(rows, **BY)[11, "note"] == "added_space"


@pytest.mark.parametrize(
    "text", ["The dog ran. </s>", "<|endoftext|> The dog ran.", "<s> The dog ran. [SEP]"]
)
@pytest.mark.parametrize("per_token", [False, True])
def test_a_marker_in_a_cell_gets_a_status_and_changes_no_word(gpt2, text, per_token):
    found = gpt2.words(cells(text, text), per_token=per_token, **BY).filter(item=1)
    sums = (
        found.filter(status="ok").group_by("row", maintain_order=True).agg(pl.sum("surprisal_bits"))
    )
    assert largest_difference(sums["surprisal_bits"], [4.7293, 12.3542, 16.5555]) < 0.001
    assert len(found.filter(status="span_not_found")) == len(text.split()) - 3


def test_a_missing_value_from_r_is_not_scored_in_silence(tiny, caplog, tmp_path):
    (file := tmp_path / "r.csv").write_text('"item","word"\n1,"The"\n1,NA\n1,"ran"\n')
    tiny.words(file, **BY)
    assert "The column 'word' has cells that hold NA" in caplog.text


def test_a_doubled_mark_is_not_scored_in_silence(tiny, caplog):
    assert tiny.score(["a **dog** ran"], target_pattern=r"\*+(.+?)\*+")["target"].item() == "dog"
    assert not caplog.text
    tiny.score(["a **dog** ran"], target_pattern=r"\*(.+?)\*")
    assert "Some targets begin with '*'" in caplog.text


@pytest.mark.parametrize(
    ("sentence", "start", "word", "low", "high"),
    [
        ("Je bois de l’eau.", "Je bois de l’", "eau", 0.70, 0.995),
        ("Er rief: »Hilfe!«", "Er rief: »", "Hilfe", 0.75, 0.85),
        ("من کتاب می‌خوانم.", "من کتاب ", "می‌خوانم", 0.06, 0.16),
        ("वह घर जाता है।", "वह घर जाता ", "है", 0.48, 0.73),
        ("هل أنت بخير؟", "هل أنت ", "بخير", 0.20, 0.26),
    ],
)
def test_whole_words_in_other_languages(pythia, sentence, start, word, low, high):
    found = pythia.predict([f"{sentence} " * 3 + f"{start}___"], top_k=3).filter(word=word)
    assert low <= found["probability"].item() <= high
    assert found["note"].item() is None


def test_blanks_where_no_word_can_be_found(pythia):
    contexts = ['She said, "hello"___', 'She said, "hello" ___', "The cats'___", UNSPACED_BLANKS[0]]
    found = pythia.predict(contexts, top_k=1)
    assert found["note"].to_list() == ["unspaced_blank", None, "unspaced_blank", None]
    assert found["status"].to_list() == ["ok"] * 3 + ["no_word_boundaries"]


def test_a_stand_in_leaves_the_tokens_beside_a_blank_as_a_written_mask_does(small, sequences_run):
    small.score({"context": ["two un___s ran ."]}, target=False)
    written = bundle_of(small).load_tokenizer().encode("two un[MASK]s ran .").ids
    assert [ids.tolist() for ids in sequences_run] == [[written]]
    rows = {"context": ["two ___s ran .", "two ___ ran ."], "target": "ferret"}
    assert small.score(rows)["note"].to_list() == ["context_retokenized", None]


@pytest.mark.full
def test_multilingual_masked_models(caplog):
    xlm = Engine("FacebookAI/xlm-roberta-base", device="cpu", precision="fp32")
    found = xlm.predict(UNSPACED_BLANKS, top_k=1)
    assert found["word"].to_list() == ["東京", "水"]
    assert largest_difference(found["probability"], [0.383, 0.440]) < 0.001
    text = ["我每天早上都喝一杯咖啡。"]
    l2r, alone = (xlm.words(text, per_text=True, multi_piece=way) for way in ("l2r", "original"))
    assert (
        largest_difference([l2r[0, "surprisal_bits"], alone[0, "surprisal_bits"]], [59.45, 17.32])
        < 0.01
    )
    assert (l2r[0, "note"], alone[0, "note"]) == ("unsegmented", None)
    assert 'multi_piece="original"' in caplog.text

    bert = Engine("google-bert/bert-base-multilingual-cased", device="cpu", precision="fp32")
    top = bert.score({"context": UNSPACED_BLANKS[:1]}, target=False).row(0, named=True)
    assert (top["top_token"], top["top_prob"]) == ("、", pytest.approx(0.278, abs=0.001))


def test_a_context_that_fills_the_window_runs_once_for_each_length_of_target(
    checkpoint, sequences_run
):
    engine, targets = (
        Engine(checkpoint("llama"), precision="fp32"),
        [f"{a}{b}" for a in "qz" for b in "qxz"],
    )
    context = "the dog saw a cat " * 40
    sequences_run.clear()
    together = engine.score({"context": context, "target": targets})
    assert sum(map(len, sequences_run)) == together["n_pieces"].n_unique()
    alone = [engine.score({"context": context, "target": t})[0, "surprisal_bits"] for t in targets]
    assert largest_difference(together["surprisal_bits"], alone) < 1e-4


def test_too_many_words_to_print_are_refused_at_once(tmp_path):
    pl.DataFrame({"context": ["a ___"] * 500}).write_csv(file := tmp_path / "rows.csv")
    done = fastcloze("predict", file, "--top-k", 100, "--model", "./absent", ok=False)
    assert "50,000 rows are too many to print" in done.stderr
