"""Dependency-based contextualized embedding (Gamallo, 2020).

A word's vector is the mean of its static vector and those of its head and direct dependents. Static
vectors come from spaCy, or from one pass over a word2vec (text or binary) or GloVe file.
"""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import polars as pl
import pyarrow as pa

from fastcloze.engine.tasks.embed import Embed
from fastcloze.errors import FastclozeError, Option, OptionError, first_line
from fastcloze.paths import local_path
from fastcloze.studies.options import SimilarityOptions
from fastcloze.studies.similarity.design import Design, TextVectors, pairs_table, words_of_rows
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.reader import open_bytes

CONFIGS = ["adj", "verb", "noun", "noun+adj", "noun+verb", "noun+verb+adj", "word-only"]
_CLASSES = {"NOUN": "noun", "PROPN": "noun", "VERB": "verb", "ADJ": "adj"}

_Keys = tuple[str, str]  # The lower-cased lemma, then the surface form.
_MAX_LINE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Word:
    tokens: list[_Keys]
    neighbours: list[tuple[str, _Keys]]  # Each with its word class.


def _load_parser(model: str, *, needs_vectors: bool) -> Any:
    try:
        import spacy
    except ImportError as error:
        raise OptionError(
            Option("method", "dce"),
            "needs spaCy.",
            'In the fastcloze checkout, run: pip install ".[syntax]"',
        ) from error
    try:
        nlp = spacy.load(model, exclude=["ner"])
    except (OSError, ValueError) as error:
        raise FastclozeError(
            f"Cannot load the spaCy model {model} ({first_line(error)[:120]}).",
            f"Run: python -m spacy download {Path(model).name}, or give {Option('spacy_model')} "
            "an unpacked model's folder.",
        ) from error
    if not any("token.dep" in nlp.get_pipe_meta(name).assigns for name in nlp.pipe_names):
        raise FastclozeError(
            f"The spaCy model {model} has no parser.",
            "Run: python -m spacy download en_core_web_lg",
        )
    if needs_vectors and not nlp.vocab.vectors.size:
        raise FastclozeError(
            f"The spaCy model {model} has no word vectors.",
            f"Give {Option('vectors')} FILE, or use a model that has them: python -m spacy "
            "download en_core_web_lg",
        )
    return nlp


def rate(
    table: pa.Table, design: Design, options: SimilarityOptions
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Give the table of pairs, and where their vectors came from."""
    link = options.link_prepositions
    file = None if options.vectors is None else local_path(options.vectors, Option("vectors"))
    if file and not file.is_file():
        raise OptionError(Option("vectors", file), "does not exist.", "Check the path.")
    nlp = _load_parser(os.fspath(options.spacy_model), needs_vectors=file is None)
    parsed = [list(_parse(table, finder, design.n_words, nlp, link)) for finder in design.finders]
    words = [word for rows in parsed for _, row in rows for word in row]
    tokens = [keys for word in words for keys in (*word.tokens, *(k for _, k in word.neighbours))]
    keys = {key for keys in tokens for key in keys}
    if file is None:
        vectors = {key: nlp.vocab.get_vector(key) for key in keys if nlp.vocab.has_vector(key)}
    else:
        vectors = read_vectors(file, keys)
    vectors = {key: vector for key, vector in vectors.items() if vector.any()}
    columns = [[_embed(status, row, vectors) for status, row in rows] for rows in parsed]
    return pairs_table(design, columns, CONFIGS), {
        "spacy_model": "{lang}_{name}-{version}".format(**nlp.meta),
        "vectors": file and file.name,
        "link_prepositions": link,
    }


def _parse(
    table: pa.Table, finder: Embed, n_words: int, nlp: Any, link_prepositions: bool
) -> Iterator[tuple[str, list[_Word]]]:
    """Yield each row's status, and its words if it is ok."""
    texts, spans = finder.places(table)
    starts, ends = spans["start"].to_pylist(), spans["end"].to_pylist()
    row = spans["row"].to_numpy()
    rows = words_of_rows(row, spans["status"].to_numpy(), n_words)
    usable = texts.take(row[[indices[0] for _, indices in rows if indices]])
    documents = nlp.pipe(usable.to_pylist(), batch_size=64)
    for status, indices in rows:
        document = next(documents) if indices else None
        words = [_word(document, starts[i], ends[i], link_prepositions) for i in indices]
        yield (status, list(filter(None, words))) if all(words) else ("target_not_aligned", [])


def _word(document: Any, start: int, end: int, link_prepositions: bool) -> _Word | None:
    """None if the tags cut a word of the parser's, whose vector would be another word's."""

    def keys(token: Any) -> _Keys:
        return token.lemma_.lower(), token.text

    span = document.char_span(start, end, alignment_mode="expand")
    untagged = span.text[: start - span.start_char] + span.text[end - span.start_char :]
    if any(map(str.isalpha, untagged)):
        return None
    content = [token for token in span if not (token.is_punct or token.is_space)] or list(span)
    linked = [
        (_CLASSES[other.pos_], keys(other))
        for token in span
        for other in _linked(token, link_prepositions)
        if other.pos_ in _CLASSES and not span.start <= other.i < span.end
    ]
    return _Word(list(map(keys, content)), linked)


def _linked(token: Any, link_prepositions: bool) -> Iterator[Any]:
    head = token.head
    if link_prepositions and head.pos_ == "ADP":
        head = head.head
    if head.i != token.i:
        yield head
    for child in token.children:
        if link_prepositions and child.pos_ == "ADP":
            yield from child.children
        else:
            yield child


def _embed(status: str, words: list[_Word], vectors: dict[str, np.ndarray]) -> TextVectors:
    def look_up(keys: _Keys) -> list[np.ndarray]:
        return [vectors[key] for key in keys if key in vectors][:1]

    def embed(word: _Word, classes: list[str]) -> np.ndarray:
        others = [v for kind, keys in word.neighbours if kind in classes for v in look_up(keys)]
        word_vector = np.mean([look_up(keys)[0] for keys in word.tokens], axis=0)
        return np.array([word_vector, *others], np.float64).mean(axis=0)

    if not all(look_up(keys) for word in words for keys in word.tokens):
        return "no_vector", []
    return status, [np.array([embed(word, c.split("+")) for c in CONFIGS]) for word in words]


def read_vectors(path: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    wanted = {word.encode(): word for word in words}
    vectors: dict[str, np.ndarray] = {}
    with reading(path), open_bytes(path) as file:
        try:
            for key, vector in _entries(file, wanted):
                if not np.isfinite(vector).all():
                    raise ValueError(f"the vector of {wanted[key]!r} is not finite")
                vectors.setdefault(wanted[key], vector)
        except ValueError as error:
            raise FastclozeError(
                f"Cannot read {path}: {str(error)[:200]}.",
                f"{Option('vectors')} takes a whole word2vec (text or binary) or GloVe file, "
                "which may be gzipped.",
            ) from error
    return vectors


def _entries(file: BinaryIO, wanted: Collection[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
    first = file.readline(_MAX_LINE_BYTES).removeprefix(b"\xef\xbb\xbf")
    cells = first.split()
    if len(cells) == 2 and all(map(bytes.isdigit, cells)):
        count, size = map(int, cells)
        start = file.tell()
        is_text = _is_text_entry(file.readline(_MAX_LINE_BYTES), size)
        file.seek(start)
        if is_text:
            return _text(iter(file), size, wanted, count)
        return _binary(file, count, size, wanted)
    if not _is_text_entry(first, len(cells) - 1):
        raise ValueError("line 1 is not a word followed by numbers")
    return _text(chain([first], file), len(cells) - 1, wanted, None)


def _is_text_entry(line: bytes, size: int) -> bool:
    try:
        return size > 0 and len([float(cell) for cell in line.split()[1:]]) == size
    except ValueError:
        return False


def _text(
    lines: Iterator[bytes], size: int, wanted: Collection[bytes], count: int | None
) -> Iterator[tuple[bytes, np.ndarray]]:
    number = 0
    for number, line in enumerate(filter(bytes.strip, lines), 1):
        if line.count(b" ") + line.count(b"\t") < size:
            raise ValueError(f"entry {number:,} has fewer than {size} numbers")
        if line.split(None, 1)[0] in wanted:
            key, *numbers = line.rsplit(None, size)  # Some of GloVe's keys hold spaces.
            if key in wanted:
                yield key, np.array(list(map(float, numbers)), np.float32)
    if count not in {None, number}:
        raise ValueError(f"it has {number:,} entries, but its first line says {count:,}")


def _binary(
    file: BinaryIO, count: int, size: int, wanted: Collection[bytes]
) -> Iterator[tuple[bytes, np.ndarray]]:
    block, at = b"", 0
    for number in range(count):
        while (space := block.find(b" ", at)) < 0 or space + 1 + 4 * size > len(block):
            if not (more := file.read(1 << 22)):
                raise ValueError(f"it ends after {number:,} of {count:,} entries")
            block, at = block[at:] + more, 0
        if (key := block[at:space].lstrip(b"\n")) in wanted:
            yield key, np.frombuffer(block, "<f4", size, space + 1).copy()
        at = space + 1 + 4 * size
    if (block[at:] + file.read(16)).strip():
        raise ValueError(f"its entries do not have the {size} numbers that its first line says")
