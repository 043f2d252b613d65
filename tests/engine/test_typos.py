"""Written start tokens and line breaks, ratings with commas, and messages for slips."""

import multiprocessing
import pickle

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, choose, prime, provenance, scan, similarity
from tests.support.helpers import (
    ROOT,
    assert_same_rows,
    cloze_rows,
    largest_difference,
    reference,
)

START = "<|endoftext|>"


@pytest.fixture(scope="module")
def causal(checkpoint):
    return Engine(checkpoint("llama"), device="cpu", precision="fp32")


def test_line_breaks_in_a_target_are_scored_as_written(causal):
    right = reference("odd_causal")["line_breaks"]
    found = causal.score({"context": "a dog.___", "target": list(right)}, as_written=True)
    assert largest_difference(found["surprisal_bits"], list(right.values())) < 1e-3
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


def test_whole_texts_and_tokens_get_the_notes_of_words(checkpoint):
    engine, texts = Engine(checkpoint("gpt2")), ["a </s> a", "a dog, a cat"]
    whole, tokens = (
        engine.words(texts, as_written=True, **{way: True}) for way in ("per_text", "per_token")
    )
    assert whole["note"].to_list() == ["inner_separator", None]
    assert "".join(tokens.filter(note="inner_separator")["token"]).replace(" ", "") == "a</s>a"
