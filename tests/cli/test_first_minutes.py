"""What a newcomer types first: --help, --text, and a small choice with no --out."""

import re

import pytest

from tests.support.helpers import EXAMPLES, fastcloze

TEXT = "the dog saw a hummingbird ."


@pytest.mark.parametrize("command", ["score", "words", "predict", "embed"])
def test_help_begins_with_an_example_and_a_few_options(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    first, _, rest = fastcloze(command, "--help").stdout.partition("More options")
    assert re.search(rf"^ +fastcloze {command} ", first, re.M)
    assert {"--model", "--out"} <= set(re.findall(r"--\w+", first))
    assert len(first.splitlines()) <= 28
    assert "--threads" in rest


def test_each_word_has_a_bar_as_long_as_its_surprisal(tiny, tiny_model):
    done = fastcloze("words", "--text", TEXT, "-m", tiny_model, "--precision=fp32")
    expected = tiny.words([TEXT])["word", "surprisal_bits"].rows()
    lines = [(line.split()[0], line.count("█")) for line in done.stdout.splitlines()]
    assert lines == [(word, round(bits)) for word, bits in expected]
    assert done.stderr.count("also sees the words after it") == 1


@pytest.mark.parametrize(
    ("options", "counted"),
    [([], "5 words in"), (["--per-token"], "tokens/s"), (["--per-text"], "1 text in")],
)
def test_the_last_line_counts_what_was_scored(checkpoint, options, counted):
    message = fastcloze("words", "--text", TEXT, "-m", checkpoint("gpt2"), *options).stderr
    assert counted in message
    assert "words after it" not in message


def test_a_corpus_of_reading_times_is_told_what_a_masked_model_sees(tiny_model, tmp_path):
    (tmp_path / "a.csv").write_text("text\nthe\ndog\nran.\n")
    done = fastcloze("words", tmp_path / "a.csv", "--one-text", "-m", tiny_model)
    assert done.stderr.count("also sees the words after it") == 1


@pytest.mark.parametrize(("text", "lacks_blank"), [("the dog ___", False), ("the dog.", True)])
def test_a_blank_is_asked_for_only_where_it_lacks(tiny_model, text, lacks_blank):
    message = fastcloze("predict", "--text", text, "-m", tiny_model, ok=False).stderr
    assert "No row could be scored" in message
    assert ("needs one blank" in message) == lacks_blank


@pytest.mark.parametrize(("prefix", "is_told"), [("a\\n ", True), ("a\n", False)])
def test_a_line_break_that_the_shell_left_as_letters_is_pointed_out(tiny_model, prefix, is_told):
    message = fastcloze("words", "--text", TEXT, "--prefix", prefix, "-m", tiny_model).stderr
    assert ("as a backslash" in message) == is_told


def test_more_columns_are_printed_as_a_table(tiny_model):
    printed = fastcloze("words", "--text", TEXT, "-m", tiny_model, "--renyi=2").stdout
    assert "renyi_bits_2" in printed


def test_predict_and_check_take_a_text(tiny, tiny_model):
    best = tiny.predict({"context": ["the ___ ran ."]}, top_k=1)["word"].item()
    options = "--text", "the ___ ran .", "--top-k=1", "-m", tiny_model
    assert best in fastcloze("predict", *options).stdout.splitlines()[-1].split()[5:]
    prompt = "--prefix", "we saw ", "--temperature=2"
    printed = fastcloze("check", "--for=words", "--text", TEXT, "-m", tiny_model, *prompt).stdout
    assert re.search(r"ok +5", printed)


def test_a_small_choice_needs_no_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = "--options-column=options", "--context-template={sentence} ___.", "-m", tiny_model
    printed = fastcloze("choose", EXAMPLES / "completions.csv", *options).stdout
    assert ("surprisal_bits" in printed, "accuracy" in printed) == (True, True)
    assert not list(tmp_path.iterdir())


CLOZE = EXAMPLES / "cloze.csv"
TWO_CONTEXTS = "choose", CLOZE, "--context-column=context", "--context-column=target"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["words"], "--text"),
        (["words", CLOZE, "--text=a"], "--text"),
        (["words", "--text=a", "--chat"], "--chat needs --prefix"),
        (["words", "--text=a", "--prefix=b", "--chat"], "for causal models"),
        (["words", "--text=a", "--prefix=b", "--chat", "--no-bos"], "no meaning with --chat"),
        (["words", "--text=a", "--prefix=b", "--leading-space"], "End the prefix with a space"),
        (["score", CLOZE, "--prefix={question}"], "question"),
        (["score", CLOZE, "--prefix=b", "--segments"], "--segments"),
        (["score", CLOZE, "--temperature=0"], "from 0.1 to 100"),
        (["score", CLOZE, "--temperature=2", "--no-target"], "--no-target"),
        (["score", CLOZE, "--renyi=nan"], "from 0.01 to 100"),
        (["score", CLOZE, "--renyi=1.001"], "Give 1"),
        (["score", CLOZE, "--renyi=2", "--surprisal-only"], "--surprisal-only"),
        (["words", "--text=a", "--renyi=2", "--per-text"], "--per-text"),
        (TWO_CONTEXTS, "needs --target-column"),
        ([*TWO_CONTEXTS, "--target-column=target", "--whole-text"], "--whole-text"),
        (["choose", CLOZE, "--target-column=target"], "twice or more"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(tiny_model, arguments, cause):
    assert cause in fastcloze(*arguments, "-m", tiny_model, ok=False).stderr.split("Error")[-1]
