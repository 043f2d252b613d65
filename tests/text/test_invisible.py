"""A text and its invisible variants get the same scores, and offsets stay the user's own."""

import random
import re
import unicodedata

import polars as pl
import pytest

from fastcloze import Engine, choose, prime, similarity
from tests.support.helpers import SMALL, assert_same_rows

WORDS = [
    "the",
    "café",
    "naïve",
    "dog",
    "saw",
    "Ångström's",
    "well-known",
    "한국어",
    "Việt",
    "door,",
    "(yes)",
    "ran",
    "می\u200cخوانم",
]
GAPS = " ", " ", "  ", "\xa0", "\u202f", " \xa0 ", "\u200b ", " \u200e", " \ufeff "
HIDDEN = "\xad\u200b\u2060"
RESULTS = ["status", "note", "surprisal_bits"]


@pytest.fixture(scope="module", params=[SMALL, "EleutherAI/pythia-70m"])
def engine(request):
    return Engine(request.param, device="cpu", precision="fp32")


@pytest.fixture
def rng():
    return random.Random(0)


def sentences(rng, count=20):
    return [[*rng.sample(WORDS, rng.randint(2, 7)), "today."] for _ in range(count)]


def disguised(rng, word):
    if len(word) > 2 and rng.random() < 0.3:
        word = word[:2] + rng.choice(HIDDEN) + word[2:]
    return unicodedata.normalize(rng.choice(["NFC", "NFD"]), word)


def variant(rng, words):
    first, *rest = (disguised(rng, word) for word in words)
    text = first + "".join(rng.choice(GAPS) + word for word in rest)
    return rng.choice(["", *GAPS]) + text + rng.choice(["", *GAPS])


def visible(text):
    return unicodedata.normalize("NFC", re.sub(f"[{HIDDEN}\u200e\ufeff]", "", text)).strip()


@pytest.mark.parametrize(
    "options",
    [{}, {"word_pattern": r"\w+"}, {"context_words": 2}, {"per_token": True}, {"per_text": True}],
    ids=str,
)
def test_running_text(engine, rng, options):
    words = sentences(rng)
    plain, odd = [" ".join(each) for each in words], [variant(rng, each) for each in words]
    expected, found = (engine.words(texts, **options) for texts in (plain, odd))
    assert_same_rows(found[RESULTS], expected[RESULTS])
    assert expected["surprisal_bits"].null_count() < len(expected) / 4
    if "start" in found.columns:
        places = (each.drop_nulls("start")["row", "start", "end"] for each in (found, expected))
        for (row, start, end), (_, first, last) in zip(*(p.rows() for p in places), strict=True):
            assert visible(odd[row][start:end]) == plain[row][first:last].strip()
    if "word" in found.columns:
        assert all(
            odd[r][a:b] == word for r, a, b, word in found["row", "start", "end", "word"].rows()
        )


@pytest.mark.parametrize("per_token", [False, True])
def test_cells(engine, rng, per_token):
    plain = pl.DataFrame({"id": range(20), "text": sentences(rng)}).explode("text")
    cells = [rng.choice(["", "\u200b"]) + variant(rng, [word]) for word in plain["text"]]
    odd = plain.with_columns(text=pl.Series(cells))
    expected, found = (engine.words(rows, by="id", per_token=per_token) for rows in (plain, odd))
    assert_same_rows(found[RESULTS], expected[RESULTS])
    assert found["text"].to_list() == [cells[row] for row in found["row"]]
    if per_token:
        places = (each.drop_nulls("start")["text", "start", "end"] for each in (found, expected))
        for (cell, start, end), (word, first, last) in zip(
            *(p.rows() for p in places), strict=True
        ):
            assert visible(cell.strip()[start:end]) == word[first:last]


def test_blanks(engine, rng):
    contexts = [[*each[:-1], "___", "today."] for each in sentences(rng)]
    targets = rng.choices([*WORDS, ","], k=len(contexts))
    plain = {"context": list(map(" ".join, contexts)), "target": targets}
    odd = {"context": [variant(rng, each) for each in contexts]}
    odd["target"] = [variant(rng, [target]) + rng.choice(["", "\r\n"]) for target in targets]
    assert_same_rows(*(engine.score(rows)[RESULTS] for rows in (odd, plain)))
    few = (rows["context"][:4] for rows in (odd, plain))
    assert_same_rows(*(engine.predict(each, top_k=1)[[*RESULTS, "word"]] for each in few))


def test_vectors(engine, rng):
    words = [[each[0], f"<strong>{each[1]}</strong>", *each[2:]] for each in sentences(rng)]
    plain = [" ".join(each) for each in words]
    odd = [re.sub(f"(?<=<[s/])[{HIDDEN}]", "", variant(rng, each)) for each in words]
    expected, found = engine.embed(plain), engine.embed(odd)
    untagged = [re.sub("</?strong>", "", text) for text in odd]
    by_offsets = engine.embed(found["start", "end"].with_columns(text=pl.Series(untagged)))
    by_word = engine.embed({"text": untagged, "word": expected["word"]})
    layer = expected.columns[-1]
    for each in found, by_offsets, by_word:
        assert_same_rows(each["status", layer], expected["status", layer])
        assert [untagged[r][a:b] for r, a, b in each["row", "start", "end"].rows()] == [
            *each["word"]
        ]


def test_the_studies(engine):
    def run(spell):
        context, word = spell("We sat in a ___ at noon."), spell("café")
        trial = {"context": context, "target": word, "related": spell("thé"), "unrelated": "dog"}
        pair = spell("A <strong>café</strong> is no <strong>pub</strong>.")
        return (
            prime([trial], models=engine, scenarios="word").trials.select("facilitation_bits"),
            choose([trial], option_columns=["target", "related"], models=engine).choices.select(
                RESULTS
            ),
            similarity({"context1": pair}, text_column="context1", model=engine).pairs.select(
                "sim"
            ),
        )

    odd = run(lambda text: unicodedata.normalize("NFD", " " + text.replace(" ", "\xa0 ")))
    for found, expected in zip(odd, run(str), strict=True):
        assert_same_rows(found, expected)
        assert found.lazy().collect()[:, -1].null_count() == 0
