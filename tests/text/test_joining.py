"""Cells, regions and targets are joined as they were written. The texts are model-written."""

import numpy as np
import pyarrow as pa
import pytest
import regex

from fastcloze.ragged import Strings
from fastcloze.text.blanks import fill_blanks
from fastcloze.text.joining import Joining, without_region_marks
from fastcloze.text.spans import by_pattern


def strings(*texts):
    return Strings.from_arrow(pa.array(texts))


def joined(cells, **how):
    """Join the cells between two other texts, which must not affect them."""
    given = ['"Open', "(", *cells, ",", "end"]
    texts, spans = Joining(**how).texts_of(strings(*given), np.array([0, 2, len(cells) + 2]))
    placed = map(texts.text, spans.start, spans.end)
    assert [cell.strip() for cell in placed] == [cell.strip() for cell in given]
    return texts.to_arrow()[1].as_py()


@pytest.mark.parametrize(
    "written",
    ["Er rief: »Komm her!«", "She said, “Go home” twice.", "Er sagte „nein“ dazu.", "वह आया। फिर",
     "¿Qué tal? Bien.", 'He said "no" and "yes".', "It (really) isn't", "Il dit «oui» ici",
     "It costs $5, or 7% more", "Well... no", 'She asked: "Why?" He left.'],
)  # fmt: skip
def test_punctuation_in_cells_of_its_own_is_attached_as_it_was_written(written):
    assert joined(regex.findall(r"[\w\p{M}']+|\.\.\.|\S", written)) == written


@pytest.mark.parametrize("written", ["James' book", "the dogs' bowl", "He says 'no' twice"])
def test_a_possessive_is_told_from_an_opening_quote_mark(written):
    assert joined(regex.findall(r"\w+|\S", written)) == written


@pytest.mark.parametrize(
    "text",
    ["一杯|水", "食べる|の", "ฉันดื่ม|น้ำ", "好。|他", "他说：|“|你好|。|”|然后", "我|有|3|个",
     "我|喜欢|iPhone|。",
     "iPhone|を|買った", "a well-|known man", "well|-known", "and/|or", "de l’|eau", "dell'|acqua",
     "de lʼ|eau", "de l´|eau", "he|'s here", "did|n't go", "2|,000 men", "``|no|''"],
)  # fmt: skip
def test_these_cells_run_on(text):
    assert joined(text.split("|")) == text.replace("|", "")


@pytest.mark.parametrize(
    "text",
    ["나는|커피를", "大韓民國|국민", "the cats'|bowl", "was goin'|home", 'said "no"|twice',
     "said 'no'|twice",
     "sagte „nein“|dazu", "so -|then", "«oui»|ici", "Good ol'|Tom", "He was 6'|tall", "5$|5",
     "pre-|and|post-war", "Ein-|und|Ausgang", "un po'|di", "the word|猫|means cat", "at|-5|degrees",
     "in|.NET", "only|.5", "fine|:)", "in the|'90s", "a ``masterpiece''|last",
     "hab'|ich", "e'|vero", "komt|'s|avonds", "dijo —hola—|y"],
)  # fmt: skip
def test_these_cells_have_a_space_between_them(text):
    assert joined(text.split("|")) == text.replace("|", " ")


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        ([" A", " humming", "bird", " flew", " by", "."], " A hummingbird flew by."),
        (["A ", "well", "-", "known ", "man", "."], "A well-known man."),
        ([" I", " was-", " I", " left", " ,"], "I was- I left,"),
        (["The ", "dog ", "ran", "home"], "The dog ran home"),
        (["The", " dog", "ran", "home ", ","], "The dog ran home,"),
        (["The", " cat", " sat.", "Then", " it", " left."], "The cat sat. Then it left."),
        (["The man", " walked", " to it", "and left."], "The man walked to it and left."),
        (["end.\n", "Next", "", "\nline"], "end.\nNext\nline"),
    ],
)
def test_a_cells_own_spaces_count_unless_they_are_strays(cells, text):
    assert joined(cells) == text


def test_a_given_separator_decides():
    assert joined(["a ", ",", "猫", "猫"], separator=" ", attaches=False) == "a , 猫 猫"
    assert joined(["a ", ",", "b"], separator="", attaches=False) == "a ,b"
    assert joined(["a", ",", "b"], separator="_") == "a,_b"


@pytest.mark.parametrize(
    ("given", "pattern", "text"),
    [
        ("/The pilot/landed//safely./", "[^/]+", "The pilot landed safely."),
        ("When he left|,|she cried", r"[^|]+", "When he left, she cried"),
        ("Dogs*bark", r"[^*]+", "Dogs bark"),
        ("太郎が/花子を/見た", "[^/]+", "太郎が花子を見た"),
        ("cats and/or dogs", r"\w+", "cats and/or dogs"),
        ("and/or", r"\w+", "and/or"),
    ],
)
def test_marks_between_regions_read_as_spaces(given, pattern, text):
    texts = strings(given, given)
    units = by_pattern(texts, pattern)
    edited = without_region_marks(texts, units, pattern)
    assert edited.texts.to_arrow().to_pylist() == [text, text]
    moved = edited.forward(units)
    assert [*map(edited.texts.text, moved.start, moved.end)] == regex.findall(pattern, given) * 2


@pytest.mark.parametrize(
    ("context", "target", "text"),
    [
        ("He left ___", ",", "He left,"),
        ("He left ", "'s", "He left's"),
        ('He said "no ___', '"', 'He said "no"'),
        ("He said ___", '"', 'He said "'),
        ("a well- ___", "known", "a well- known"),
        ("a well- ", "known", "a well- known"),
        ("a well-", " known", "a well- known"),
        ("a well-", "known", "a well-known"),
        ("The word is", "猫", "The word is 猫"),
        ("我喜欢", "猫", "我喜欢猫"),
        ("def f():\r\n    ", "return\r\n", "def f():\n    return"),
        ("The end.", "\n", "The end.\n"),
        ("  ___", " The", "The"),
    ],
)
def test_a_target_follows_its_context_as_a_writer_would_put_it(context, target, text):
    texts, spans, _ = fill_blanks(strings(context), strings(target), is_continuation=True)
    assert (texts.to_arrow()[0].as_py(), spans.status[0]) == (text, 0)
    assert texts.text(spans.start[0], spans.end[0]) == (target.strip() or target)
