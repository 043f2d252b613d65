"""Spaces and word ends in other scripts. The texts are model-written, and the values come from
transformers and PyTorch, one pass at a time."""

import polars as pl
import pytest

from fastcloze import Engine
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


def test_predict_puts_no_space_after_an_elision(pythia):
    found = pythia.predict(["Il s'", "Il s'___", "Good ol'", "他说：“", "我有3"], top_k=1)
    assert found["status"].to_list() == ["ok"] * 3 + ["no_word_boundaries"] * 2
    assert found[0, "word"] == found[1, "word"]


def test_chinese_gets_no_space_unless_it_is_asked_for(pythia):
    rows = {"context": "我每天早上都喝一杯", "target": "咖啡"}
    found = [pythia.score(rows, as_written=on)[0, "surprisal_bits"] for on in (True, False)]
    found += [
        pythia.words(cells("我 每天 早上"), join=j, **BY)[1, "surprisal_bits"] for j in (" ", None)
    ]
    assert largest_difference(found, [20.66, 16.10, 23.79, 14.09]) < 0.02


def test_opening_marks_are_attached(gpt2):
    rows = cells("Er rief : »Komm her ! «", "She said , “ Go home ”")
    found = gpt2.words(rows, **BY)
    assert largest_difference(found[[3, 11], "surprisal_bits"], [33.66, 14.66]) < 0.01
    assert found["note"].null_count() == len(rows)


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
    assert found["status"].to_list() == [
        "unspaced_blank",
        "ok",
        "unspaced_blank",
        "no_word_boundaries",
    ]


def test_a_stand_in_leaves_the_tokens_beside_a_blank_as_a_written_mask_does(small, sequences_run):
    small.score({"context": ["two un___s ran ."]}, target=False)
    written = bundle_of(small).load_tokenizer().encode("two un[MASK]s ran .").ids
    assert [ids.tolist() for ids in sequences_run] == [[written]]
    rows = {"context": ["two ___s ran .", "two ___ ran ."], "target": "ferret"}
    assert small.score(rows)["note"].to_list() == ["context_retokenized", None]


@pytest.mark.full
def test_multilingual_masked_models():
    xlm = Engine("FacebookAI/xlm-roberta-base", device="cpu", precision="fp32")
    found = xlm.predict(UNSPACED_BLANKS, top_k=1)
    assert found["word"].to_list() == ["東京", "水"]
    assert largest_difference(found["probability"], [0.383, 0.440]) < 0.001
    text = ["我每天早上都喝一杯咖啡。"]
    l2r, alone = (xlm.words(text, per_text=True, as_written=on) for on in (True, False))
    assert (
        largest_difference([l2r[0, "surprisal_bits"], alone[0, "surprisal_bits"]], [59.45, 17.32])
        < 0.01
    )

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
