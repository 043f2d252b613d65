"""Slips in stimuli draw a note or a warning, and text is scored as it is written."""

import multiprocessing
import pickle

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, choose, prime, provenance, scan, similarity
from tests.support.helpers import (
    ROOT,
    assert_same_rows,
    cloze_rows,
    fastcloze,
    largest_difference,
    reference,
    research_data,
)

START = "<|endoftext|>"


@pytest.fixture(scope="module")
def causal(checkpoint):
    return Engine(checkpoint("llama"), device="cpu")


def test_a_mistyped_blank_is_noted_and_check_counts_it(causal, checkpoint, tmp_path, caplog):
    slips = ["she saw a __.", "she saw a [mask].", "a <MASK> ran", "a ... ran", "she saw a dog."]
    rows = pl.DataFrame({"context": ["she saw a ___.", "she saw a", *slips], "target": "dog"})
    assert causal.score(rows)["note"].to_list() == [None] * 2 + ["mistyped_blank"] * 5
    assert caplog.text.count("Write a blank as ___") == 1
    rows.write_csv(tmp_path / "rows.csv")
    done = fastcloze("check", tmp_path / "rows.csv", "-m", checkpoint("llama"))
    assert ["ok,", "mistyped_blank", "5"] in map(str.split, done.stdout.splitlines())
    assert "Write a blank as ___" in done.stderr


@pytest.mark.parametrize(
    ("text", "repeats"),
    [
        ("a dog ran " * 2, True),
        ("we saw the dog with her keys the dog with her keys we saw the dog with her", True),
        ("the dog saw the cat and the dog saw a bird in the door", False),
    ],
)
def test_a_text_that_repeats_itself_draws_a_warning(causal, text, repeats, caplog):
    causal.words({"id": 1, "text": text.split()}, by="id")
    assert ("repeats itself" in caplog.text) == repeats


def test_punctuation_after_a_space_is_noted_where_the_model_sees_spaces(causal, tiny, caplog):
    cells = {"id": 1, "text": ["the dog", ",", "a cat", "'s key", ".5", "ran ,"]}
    assert tiny.words(cells, by="id")["note"].to_list()[:4] == [None] * 4
    assert not caplog.text
    noted = causal.words(cells, by="id")["note"] == "spaced_punctuation"
    assert noted.fill_null(False).to_list() == [False, True, False, True, False, True]
    assert "attach_punctuation=True" in caplog.text


def test_a_group_in_a_word_pattern_draws_a_warning(causal, caplog):
    causal.words(["a *dog* ran"], word_pattern=r"(?:\w)+")
    assert not caplog.text
    causal.words(["a *dog* ran"], word_pattern=r"\*(.+?)\*")
    assert "has a group, which is ignored" in caplog.text


def test_an_answer_column_that_is_not_used_draws_a_warning(tiny, caplog):
    rows = {"s": "a", "options": ["dog|cat"], "Answer": "cat"}
    options = {"options_column": "options", "context_template": "{s} ___ .", "models": tiny}
    choose(rows, answer_column="answer", **options)
    assert "is not used" not in caplog.text
    choose(rows, **options)
    assert "The column 'Answer' is not used" in caplog.text


def test_line_breaks_in_a_target_are_scored_as_written(causal):
    right = reference("odd_causal")["line_breaks"]
    found = causal.score({"context": "a dog.___", "target": list(right)})
    assert largest_difference(found["surprisal_bits"], list(right.values())) < 1e-3
    assert found["note"].to_list() == [None, "target_line_break", "target_line_break", None]
    unblanked = causal.score({"context": "a dog.", "target": "\nthe"})["surprisal_bits"]
    assert unblanked.item() == pytest.approx(right["\nthe"], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"per_text": True}, {"per_token": True}, {"by": "id"}])
def test_a_written_start_token_is_the_start_token_everywhere(causal, options):
    texts = ["the", "dog"] if "by" in options else ["the dog"]
    plain, written = (
        causal.words({"id": 1, "text": [start + texts[0], *texts[1:]]}, **options)
        for start in ("", START)
    )
    assert_same_rows(written["status", "surprisal_bits"], plain["status", "surprisal_bits"])


def test_a_prime_goes_after_a_written_start_token(causal):
    triple = {"target": "dog", "related": "cat", "unrelated": "door"}
    rows = triple | {"context": ["she saw a ___", START + "she saw a ___"]}
    found = prime(rows, models=causal, scenarios="word", add_neutral=False).trials.collect()
    assert found["related_surprisal_bits"].n_unique() == 1


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["31", "12", "1,040"], "has '1,040', whose comma"),
        (["1.040", "1,040"], "has '1,040', whose comma"),
        (["3.5", "2,5", "1"], "in two ways, as in '2,5' and '3.5'"),
        (["31.5", "12", "1,040"], [31.5, 12, 1040]),
        (["31,5", "12", "1,040"], [31.5, 12, 1.04]),
        (["0,500", "2,000,0", "1"], "is '2,000,0'"),
        (["2,000,000", "NA", "1,040"], [2e6, None, 1040]),
    ],
)
def test_a_gold_column_is_read_by_one_rule(cells, expected):
    from fastcloze.studies.common import human_ratings

    def read():
        tables = [pl.DataFrame({"x": [cell]}).to_arrow() for cell in cells]
        return [values[0] for _, values in human_ratings(lambda: tables, "x", "row")]

    if isinstance(expected, str):
        with pytest.raises(FastclozeError, match=expected):
            read()
    else:
        assert pl.Series(read()).fill_nan(None).to_list() == expected


def test_the_published_corpora_draw_no_warning(checkpoint):
    model = ["-m", "openai-community/gpt2"]
    provo = research_data("provo/published_gpt2.tsv"), "--text-column", "word", "--by", "text_id"
    assert "Warning" not in fastcloze("check", *provo, "--for", "words", *model).stderr
    stimuli = research_data("priming/stimuli.csv")
    assert "Warning" not in fastcloze("check", stimuli, *model).stderr


def test_a_long_list_of_options_is_not_repeated_for_each_of_them(tiny):
    lists = ["dog|cat", "|".join(f"a{n}" for n in range(300))]
    options = {"options_column": "options", "context_column": "context", "models": tiny}
    found = choose({"context": "a ___ .", "options": lists}, **options).choices.collect()
    assert found["options"].to_list() == [lists[0], *lists] + [None] * 299


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_of_spawn_and_an_engine_can_be_pickled(tiny):
    rows = cloze_rows(3).to_dict(as_series=False)
    assert_same_rows(pickle.loads(pickle.dumps(tiny)).score(rows), tiny.score(rows))
    fork = multiprocessing.get_context("fork")
    results = fork.Queue()

    def child():
        with pytest.raises(FastclozeError) as raised:
            tiny.score(rows)
        results.put(str(raised.value))

    fork.Process(target=child, daemon=True).start()
    assert '"spawn"' in results.get(timeout=60)


def test_every_function_takes_the_same_forms_of_data(tiny):
    rows = cloze_rows(4)
    assert_same_rows(tiny.score(row for row in rows.to_dicts()), tiny.score(rows))
    text = "a <strong>dog</strong> saw a <strong>cat</strong>"
    pairs = similarity({"context1": text, "context2": text}, model=tiny, layers="last").pairs
    assert pairs["change"].to_list() == [0]
    with pytest.raises(FastclozeError, match=r'give it as \{"text"'):
        tiny.words(["Open notes.txt"])


def test_a_hugging_face_dataset_is_read_with_its_selection(tiny):
    datasets = pytest.importorskip("datasets")
    rows = cloze_rows(4)
    data = datasets.Dataset.from_dict(rows.to_dict(as_series=False))
    assert_same_rows(tiny.score(data.select([3, 1])), tiny.score(rows[[3, 1]]))
    assert_same_rows(tiny.score(data.to_iterable_dataset()), tiny.score(rows))
    with pytest.raises(FastclozeError, match="has the splits 'train'"):
        tiny.score(datasets.DatasetDict(train=data))


def test_messages_name_the_true_cause(tiny, tmp_path):
    (tmp_path / "out.csv").write_text("row,status\n0,ok\n")
    for function in scan, provenance:
        with pytest.raises(FastclozeError, match="is a text file"):
            function(tmp_path / "out.csv")
    with pytest.raises(FastclozeError, match="standard input or output"):
        tiny.score(cloze_rows(2), out="-")
    (tmp_path / "rows.json").write_text('{\n "context": ["a ___"],\n "target": ["dog"]\n}')
    with pytest.raises(FastclozeError, match="is one JSON object"):
        tiny.score(tmp_path / "rows.json")


def test_an_unreadable_bundle_is_not_blamed_on_the_output(monkeypatch, tmp_path):
    def forbidden(path):
        raise PermissionError(13, "Permission denied", str(path))

    engine = Engine(ROOT / "tests/stored/v1/bundle", device="cpu")
    monkeypatch.setattr("fastcloze.models.weights.checksum", forbidden)
    with pytest.raises(FastclozeError, match=r"Cannot read the bundle's file .*Permission denied"):
        engine.score(cloze_rows(2), out=tmp_path)


@pytest.mark.parametrize(
    ("text", "note", "tokens"),
    [("the dog , a cat", "spaced_punctuation", ","), ("a </s> a", "inner_separator", "a</s>a")],
)
def test_whole_texts_and_tokens_get_the_notes_of_words(checkpoint, text, note, tokens):
    engine = Engine(checkpoint("gpt2"))
    assert engine.words([text, "a dog, a cat"], per_text=True)["note"].to_list() == [note, None]
    noted = engine.words([text, "a dog, a cat"], per_token=True).filter(note=note)
    assert "".join(noted["token"]).replace(" ", "") == tokens
