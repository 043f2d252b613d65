"""Dependency-based contextualized embedding (Gamallo, 2020).

A word's vector is the mean of its static vector and those of its head and direct dependents.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastcloze.analysis.similarity.design import Design
from fastcloze.analysis.similarity.ratings import Vectors, words_of_rows
from fastcloze.analysis.similarity.static_vectors import read_vectors
from fastcloze.engine.tasks.embed import Embed
from fastcloze.errors import FastclozeError, first_line, option

CONFIGS = ["adj", "verb", "noun", "noun+adj", "noun+verb", "noun+verb+adj", "word-only"]
_CLASSES = {"NOUN": "noun", "PROPN": "noun", "VERB": "verb", "ADJ": "adj"}

_Keys = tuple[str, str]  # The lower-cased lemma, then the surface form.


@dataclass(frozen=True)
class _Word:
    tokens: list[_Keys]
    neighbours: list[tuple[str, _Keys]]  # Each with its word class.


def load_parser(model: str, *, needs_vectors: bool) -> Any:
    try:
        import spacy
    except ImportError as error:
        raise FastclozeError(
            f"{option('method', 'dce')} needs spaCy. In the fastcloze checkout, run: "
            'pip install ".[syntax]"'
        ) from error
    try:
        nlp = spacy.load(model, exclude=["ner"])
    except (OSError, ValueError) as error:
        raise FastclozeError(
            f"Cannot load the spaCy model {model} ({first_line(error)[:120]}). Run: python -m "
            f"spacy download {Path(model).name}, or give {option('spacy_model')} an unpacked "
            "model's folder."
        ) from error
    if not any("token.dep" in nlp.get_pipe_meta(name).assigns for name in nlp.pipe_names):
        raise FastclozeError(
            f"The spaCy model {model} has no parser. Run: python -m spacy download en_core_web_lg"
        )
    if needs_vectors and not nlp.vocab.vectors.size:
        raise FastclozeError(
            f"The spaCy model {model} has no word vectors. Give {option('vectors')} FILE, or use a "
            "model that has them: python -m spacy download en_core_web_lg"
        )
    return nlp


def dce_vectors(
    table: pa.Table, design: Design, nlp: Any, vector_file: Path | None, link_prepositions: bool
) -> list[Vectors]:
    parsed = [_parse(table, f, design.n_words, nlp, link_prepositions) for f in design.finders]
    words = [word for _, rows in parsed for row in rows for word in row]
    tokens = [keys for word in words for keys in (*word.tokens, *(k for _, k in word.neighbours))]
    keys = {key for keys in tokens for key in keys}
    if vector_file is None:
        vectors = {key: nlp.vocab.get_vector(key) for key in keys if nlp.vocab.has_vector(key)}
    else:
        vectors = read_vectors(vector_file, keys)
    vectors = {key: vector for key, vector in vectors.items() if vector.any()}
    return [_embed(status, rows, design.n_words, vectors) for status, rows in parsed]


def _parse(
    table: pa.Table, finder: Embed, n_words: int, nlp: Any, link_prepositions: bool
) -> tuple[np.ndarray, list[list[_Word]]]:
    """Each row's status, and the words of each row that is ok."""
    texts, spans = finder.places(table)
    rows, starts, ends = (
        spans["row"].to_numpy(),
        spans["start"].to_pylist(),
        spans["end"].to_pylist(),
    )
    status, span_indices = words_of_rows(rows, spans["status"].to_numpy(), n_words)
    documents = nlp.pipe(texts.take(rows[span_indices[:, 0]]).to_pylist(), batch_size=64)
    aligned = []
    for document, indices in zip(documents, span_indices, strict=True):
        words = [_word(document, starts[i], ends[i], link_prepositions) for i in indices]
        if all(words):
            aligned.append(list(filter(None, words)))
        else:
            status[rows[indices[0]]] = "target_not_aligned"
    return status, aligned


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


def _embed(
    status: np.ndarray, rows: list[list[_Word]], n_words: int, vectors: dict[str, np.ndarray]
) -> Vectors:
    def look_up(keys: _Keys) -> list[np.ndarray]:
        return [vectors[key] for key in keys if key in vectors][:1]

    def embed(word: _Word, classes: list[str]) -> np.ndarray:
        others = [v for kind, keys in word.neighbours if kind in classes for v in look_up(keys)]
        word_vector = np.mean([look_up(keys)[0] for keys in word.tokens], axis=0)
        return np.array([word_vector, *others], np.float64).mean(axis=0)

    is_known = np.array(
        [all(look_up(k) for word in row for k in word.tokens) for row in rows], bool
    )
    status[np.flatnonzero(status == "ok")[~is_known]] = "no_vector"
    rows = [row for row, known in zip(rows, is_known, strict=True) if known]
    shape, result = (len(rows), n_words, len(next(iter(vectors.values()), [0]))), {}
    for config in CONFIGS:
        embedded = [[embed(word, config.split("+")) for word in row] for row in rows]
        result[config] = np.array(embedded).reshape(shape)
    return Vectors(status, result)
