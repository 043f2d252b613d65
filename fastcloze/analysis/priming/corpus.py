"""One pass over a corpus for a seeded sample of each target's sentences."""

import heapq
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
import xxhash

from fastcloze.engine.encode.spacing import unspaced_letters
from fastcloze.engine.encode.spans import occurrences
from fastcloze.errors import FastclozeError
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.text import find_encoding, read_lines

_BLOCK_CHARACTERS = 4 << 20
_BLANK = r"\[MASK\]|<mask>|___"
_JOINED_BEFORE, _JOINED_AFTER = re.compile(r"(\w['’.@-]|_)$"), re.compile(r"['’.@-]\w|_")


def candidates(
    corpus: Path, targets: Sequence[str], cap: int, seed: int, encoding: str | None
) -> pl.DataFrame:
    """`target`, `context` and `draw`: the `cap` blanked sentences with the lowest draws.

    A draw is a hash of the sentence, the target and the seed. So a repeated sentence counts once,
    and neither the order of the corpus nor the other targets change a target's sample.
    """
    if not corpus.is_file():
        raise FastclozeError(f"The corpus {corpus} is not a file. Check the path.")
    wanted = pl.DataFrame({"target": targets}, {"target": pl.String}).with_row_index("number")
    wanted = wanted.with_columns(pattern=_spaced("target")).filter(pl.col("pattern") != " ")
    patterns = wanted["pattern"].unique().to_list()
    salts = _hashes([f"{seed} {target}" for target in targets])
    heaps: list[list[tuple[int, str]]] = [[] for _ in targets]
    limits = np.full(len(targets), np.iinfo(np.int64).max)

    with reading(corpus):
        for lines in _blocks(read_lines(corpus, find_encoding(corpus, encoding))):
            matches = _spaced("line").str.extract_many(patterns, overlapping=True).list.unique()
            hits = (
                pl.DataFrame({"line": lines})
                .with_row_index("at")
                .filter(~pl.col("line").str.contains(_BLANK))
                .select("at", pattern=matches)
                .explode("pattern")
                .join(wanted, "pattern")
            )
            at, number = hits["at"].to_numpy(), hits["number"].to_numpy()
            draws = _mix(_hashes(lines)[at] ^ salts[number])
            eligible = np.flatnonzero(draws < limits[number])
            for hit in eligible[np.argsort(draws[eligible])]:
                word, draw = number[hit], int(draws[hit])
                if draw < limits[word] and (context := _blanked(lines[at[hit]], targets[word])):
                    limits[word] = _keep(heaps[word], (-draw, context), cap)
    rows = [(t, c, -draw) for t, heap in zip(targets, heaps, strict=True) for draw, c in heap]
    schema = {"target": pl.String, "context": pl.String, "draw": pl.Int64}
    return pl.DataFrame(rows, schema, orient="row").sort("target", "draw")


def _blocks(lines: Iterator[str]) -> Iterator[list[str]]:
    block, size = [], 0
    for line in lines:
        block.append(line.strip())
        if (size := size + len(line)) > _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _spaced(column: str) -> pl.Expr:
    """Lower-cased words with one space around each, so that a substring is a run of words."""
    text = pl.col(column).str.to_lowercase().str.replace_all(unspaced_letters(), " $0 ")
    return (" " + text + " ").str.replace_all(r"[^\p{L}\p{N}\p{M}]+", " ")


def _hashes(texts: Sequence[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(t.encode()) for t in texts), np.uint64, len(texts))


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, so that targets do not favour the same sentences."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> shift) * np.uint64(factor)
    return ((bits ^ bits >> 31) >> 1).astype(np.int64)


def _blanked(sentence: str, target: str) -> str | None:
    """`dog's` and `dog-tired` count as the word's second use, but are not blanked."""
    if len(matches := occurrences(sentence, target)) != 1:
        return None
    before, after = sentence[: matches[0]], sentence[matches[0] + len(target) :]
    if _JOINED_BEFORE.search(before[-2:]) or _JOINED_AFTER.match(after):
        return None
    return f"{before}[MASK]{after}"


def _keep(heap: list[tuple[int, str]], entry: tuple[int, str], cap: int) -> int:
    """Returns the draw that the next entry must beat."""
    if entry not in heap:
        (heapq.heappush if len(heap) < cap else heapq.heapreplace)(heap, entry)
    return -heap[0][0] if len(heap) == cap else np.iinfo(np.int64).max
