"""Seeded rows in a model's own vocabulary. Speed depends on their lengths, not their sense."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastcloze.engine.options import EmbedOptions
from fastcloze.engine.tasks.base import Task
from fastcloze.engine.tasks.embed import Embed
from fastcloze.engine.tasks.score import Score
from fastcloze.engine.tasks.words import Words
from fastcloze.errors import FastclozeError
from fastcloze.ragged import join, matches, offsets_of
from fastcloze.tables.read.source import Source, blocks
from fastcloze.text.spacing import unspaced_letters
from fastcloze.text.tokens import Encoder
from fastcloze.text.typos import has_mistyped_blank, is_missing

TARGETS_PER_CONTEXT = 100
_AROUND = 4  # Tokens beside the drawn words: the marked word, a full stop, the start and the end.
_ROWS_PER_BATCH = 100_000
_CONTEXT_WORDS = 30
_WORDS_PER_SENTENCE = 15
DEFAULT_WORKLOADS: dict[str, list[str]] = {
    "masked": ["cloze", "targets", "vectors", "mixed"],
    "causal": ["text", "completions"],
}


@dataclass(frozen=True)
class Workload:
    name: str
    task: Task
    write: Callable[[Path, int], None]  # A parquet file of that many rows.
    most_rows: int = 5_000_000
    peer_method: str = "surprisal"  # The method by which a peer does the same work.
    rows_per_core: int = 64  # Enough for a few batches, so that no core waits long at the end.


class Sentences:
    """Words of one token each, drawn by Zipf's law."""

    def __init__(self, encoder: Encoder, seed: int = 0) -> None:
        decoded = encoder.decode(np.arange(encoder.tokenizer.get_vocab_size())).unique()
        words = decoded.filter(pc.match_substring_regex(decoded, r"^\pL{2,}$"))
        words = words.cast(pa.large_string())
        tokens = encoder.tokenize(spaced := join(" ", words))
        is_plain = (np.diff(tokens.offsets) == 1) & ~encoder.is_unscorable(tokens)
        # Such words as NA and MASK would get no score, and Chinese ones no space.
        is_plain &= ~is_missing(spaced) & ~has_mistyped_blank(spaced, spaced, is_plain)
        self.words = words.filter(is_plain & ~matches(words, unspaced_letters()))
        self.max_tokens = min(encoder.sizes.max_tokens, 512)
        self._cumulative = np.cumsum(1 / np.arange(10, len(self.words) + 10))
        self._seed = seed
        self.is_causal = encoder.objective == "causal"

    def write(self, name: str, path: Path, count: int) -> None:
        random = np.random.default_rng(self._seed)
        sizes = (min(_ROWS_PER_BATCH, count - done) for done in range(0, count, _ROWS_PER_BATCH))
        tables = (self._rows(name, size, random) for size in sizes)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)

    def _rows(self, name: str, count: int, random: np.random.Generator) -> pa.Table:
        if name == "text":
            return pa.table({"text": self._texts(count, random)})
        if name == "completions":
            n_contexts = count // TARGETS_PER_CONTEXT + 1
            lengths = np.full(n_contexts, min(_CONTEXT_WORDS, self.max_tokens - 2 * _AROUND))
            contexts = self._phrases(lengths, random).take(np.arange(count) // TARGETS_PER_CONTEXT)
            targets = self._phrases(random.integers(1, 4, count), random)
            return pa.table({"context": contexts, "target": targets})
        targets = self._draw(count, random)
        if name == "vectors":
            lengths = random.integers(60, 201, count)
            marked = join("<strong>", targets, "</strong>").to_arrow()
            return pa.table({"text": self._around(marked, lengths, random)})
        if name == "mixed":
            lengths = np.exp(random.uniform(np.log(8), np.log(513), count)).astype(int)
        else:
            lengths = random.integers(10, 21, count)
        if self.is_causal:  # It would not read the words after a blank.
            contexts = self._phrases(np.minimum(lengths, self.max_tokens - _AROUND) - 2, random)
        else:
            contexts = self._around("[MASK]", lengths, random)
        if name == "targets":
            contexts = contexts.take(np.arange(count) // TARGETS_PER_CONTEXT)
        return pa.table({"context": contexts, "target": targets})

    def _around(
        self, middle: pa.Array, lengths: np.ndarray, random: np.random.Generator
    ) -> pa.Array:
        n_words = np.minimum(lengths, self.max_tokens) - _AROUND
        before = random.integers(1, n_words)
        left, right = (self._phrases(n, random) for n in (before, n_words - before))
        texts = join(left, " ", middle, " ", right, ".")
        return texts.to_arrow().cast(pa.string())

    def _texts(self, count: int, random: np.random.Generator) -> pa.Array:
        """Texts of 200 to 400 words, or fewer for a small model, with a full stop now and then."""
        lengths = np.minimum(random.integers(200, 401, count), self.max_tokens * 4 // 5)
        words = self._draw(lengths.sum(), random)
        is_last = random.random(len(words)) < 1 / _WORDS_PER_SENTENCE
        return _spaced(pc.if_else(is_last, join(words, ".").to_arrow(), words), lengths)

    def _phrases(self, lengths: np.ndarray, random: np.random.Generator) -> pa.Array:
        return _spaced(self._draw(lengths.sum(), random), lengths)

    def _draw(self, count: int, random: np.random.Generator) -> pa.Array:
        if not len(self.words):
            raise FastclozeError(
                "This vocabulary has no whole words.", "Give bench your own INPUT."
            )
        draws = random.random(count) * self._cumulative[-1]
        return self.words.take(np.searchsorted(self._cumulative, draws))


def _spaced(words: pa.Array, lengths: np.ndarray) -> pa.Array:
    lists = pa.LargeListArray.from_arrays(offsets_of(lengths), words)
    return pc.binary_join(lists, pa.scalar(" ", pa.large_string()))


def built_in(name: str, sentences: Sentences, n_layers: int) -> Workload:
    write = partial(sentences.write, name)
    if name in DEFAULT_WORKLOADS["causal"] and not sentences.is_causal:
        raise FastclozeError(
            f"--workload {name} is for causal models, and this one is masked.",
            f"Choose from {', '.join(DEFAULT_WORKLOADS['masked'])}.",
        )
    if name == "text":
        return Workload(name, Words(), write, 50_000, "words", rows_per_core=4)
    if name == "completions":
        return Workload(name, Score(), write, 1_000_000, "completions", 3 * TARGETS_PER_CONTEXT)
    if name == "vectors":
        method = "causal vectors" if sentences.is_causal else "vectors"  # No peer has the first.
        return Workload(
            name, Embed(EmbedOptions(layers=f"last{min(4, n_layers)}")), write, 200_000, method, 8
        )
    method = "completions" if sentences.is_causal else "surprisal"
    rows_per_core = {"cloze": 64, "targets": 32 * TARGETS_PER_CONTEXT, "mixed": 8}[name]
    most_rows = 200_000 if name == "mixed" else 5_000_000
    return Workload(name, Score(), write, most_rows, method, rows_per_core)


def from_source(source: Source, task: Task, is_causal: bool = False) -> Workload:
    """The first rows of the user's file."""

    def write(path: Path, count: int) -> None:
        with pq.ParquetWriter(path, source.schema) as writer:
            for block in blocks(source, count):
                writer.write_table(block.table)
                if block.ends_shard:
                    break

    method = "completions" if is_causal else "surprisal"
    return Workload(source.paths[0].name, task, write, source.n_rows, method)
