"""The surprisal of each option of a forced choice: in a context's blank, or as a whole text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.options import ChoiceOptions, ScoreOptions, WordsOptions
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.running_text import Covering
from fastcloze.engine.tasks.score import Score
from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs
from fastcloze.paths import PathLike, local_path
from fastcloze.ragged import Strings, expand, offsets_of, split_by_cost
from fastcloze.tables.read.columns import WantedColumn, column_of, fold, text_column
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import find_encoding, read_lines
from fastcloze.tables.read.source import Source
from fastcloze.text.blanks import fill_blanks
from fastcloze.text.contexts import context_columns, contexts_of, require_one_context
from fastcloze.text.status import Status, flag
from fastcloze.text.tokens import Encoder, SpanTokens, Tokens

_MOST_LISTED = 1 << 18  # The options of a file that are written out at once.
_ANSWER_NAMES = {"answer", "answers", "correct", "correct_answer", "right_answer", "gold", "label"}
_START, _END = -1, -2  # CrowS-Pairs aligns two texts with their start and end tokens.


def choose_task(options: ChoiceOptions, read: ReadOptions) -> "Choose":
    """Make the task, and read its options file, if it has one."""
    task = Choose(options)
    if not options.options_file:
        return task
    return Choose(replace(options, listed=_read_options(options.options_file, read.encoding)))


@dataclass(frozen=True)
class Choose(Task):
    options: ChoiceOptions

    command = "choose"
    hint = (
        "A row needs two or more options. With a context they fill its one blank (___), and "
        "without one they are whole texts with no blank."
    )

    def __post_init__(self) -> None:
        named = self.options.option_column
        ways = named, self.options.options_column, self.options.options_file
        if sum(map(bool, ways)) != 1 or len(named) == 1:
            raise FastclozeError(
                f"Give two or more columns with {Option('option_column')}, or else one "
                f"{Option('options_column')} or one {Option('options_file')}."
            )
        if (self.options.options_file or self.options.whole_text) and not self.has_context:
            raise OptionError(
                Option("whole_text", True) if self.options.whole_text else Option("options_file"),
                "needs a context for the options to fill.",
                f"Give {Option('context_column')} or {Option('context_template')}.",
            )
        if len(set(map(fold, named))) < len(named):
            raise OptionError(
                Option("option_column"), "names one column twice.", "Drop the repeat."
            )
        require_one_context(self.options.context_column is not None, self.options.context_template)
        if self.options.shared_tokens and (len(named) != 2 or self.has_context):
            raise OptionError(
                Option("shared_tokens", True),
                "compares two whole texts.",
                f"Give two columns with {Option('option_column')}, and no context.",
            )
        if self.options.shared_tokens and self.options.multi_piece != "l2r":
            raise OptionError(
                Option("shared_tokens", True),
                "masks each token alone.",
                f"Drop {Option('multi_piece')}.",
            )

    @property
    def has_context(self) -> bool:
        return self.options.context_column is not None or self.options.context_template is not None

    def columns(self) -> list[WantedColumn]:
        wanted = [
            WantedColumn(name, Option("option_column")) for name in self.options.option_column
        ]
        wanted += context_columns(self.options.context_column, self.options.context_template)
        if self.options.options_column is not None:
            wanted.append(
                WantedColumn(self.options.options_column, Option("options_column"), "list")
            )
        if self.options.answer_column is not None:
            wanted.append(WantedColumn(self.options.answer_column, Option("answer_column")))
        return wanted

    def prepared(self, source: Source) -> Source:
        used = {fold(column.name) for column in self.columns()}
        unused = [name for name in source.schema.names if fold(name) in _ANSWER_NAMES - used]
        if unused and self.options.answer_column is None:
            log.warning(
                f"The column {unused[0]!r} is not used, and each row's first option counts as "
                f"right. If it holds the right option, name it with {Option('answer_column')}."
            )
        elif self.options.listed and self.options.answer_column is None:
            log.info(
                f"With no {Option('answer_column')}, the first option counts as right: "
                f"{self.options.listed[0]!r}."
            )
        return source

    def texts(self, table: pa.Table) -> dict[str, Strings]:
        if self.has_context:
            return {
                "text": contexts_of(
                    table, self.options.context_column, self.options.context_template
                )
            }
        counts, options = self.options_of(table)
        return {"text": Strings.from_arrow(options.take(offsets_of(counts)[:-1]))}

    def left_out(self, names: list[str]) -> list[str]:
        return names

    def outputs(self, sizes: Sizes) -> Outputs:
        return Outputs(log_prob=True)

    def options_of(self, table: pa.Table) -> tuple[np.ndarray, pa.Array]:
        """Return the number of options in each row, and all options in row order.

        A row with an empty list counts as having one empty option.
        """
        if self.options.listed:
            every = np.tile(np.arange(len(self.options.listed)), len(table))
            options = pa.array(self.options.listed, pa.large_string())
            return np.full(len(table), len(self.options.listed)), options.take(every)
        if self.options.options_column is not None:
            return _listed(table, self.options.options_column)
        columns = [text_column(table, name).to_arrow() for name in self.options.option_column]
        by_row = np.arange(len(columns) * len(table)).reshape(len(columns), -1).T.ravel()
        return np.full(len(table), len(columns)), pa.concat_arrays(columns).take(by_row)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        n_rows = (
            max(_MOST_LISTED // len(self.options.listed), 1)
            if self.options.listed
            else len(table) + 1
        )
        for first in range(0, max(len(table), 1), n_rows):
            for output in self._slices(table.slice(first, n_rows), encoder):
                yield replace(output, rows=output.rows + first)

    def _slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        counts, options = self.options_of(table)
        (row, index), bounds = expand(counts), offsets_of(counts)
        trimmed = pc.utf8_trim_whitespace(options)
        contexts, repeated_bytes = None, np.zeros_like(counts)
        if self.has_context:
            contexts = contexts_of(
                table, self.options.context_column, self.options.context_template
            ).to_arrow()
            repeated_bytes = counts * pc.binary_length(contexts).to_numpy()
        for rows in split_by_cost(repeated_bytes, encoder.limits.block_bytes):
            some = slice(bounds[rows.start], bounds[rows.stop])
            some_contexts = None if contexts is None else contexts.take(row[some])
            texts = trimmed if contexts is None else options
            for output in self._score(some_contexts, texts[some], encoder):
                indices = output.rows + some.start
                labelled = output.finished_by(
                    partial(_columns, index[indices], trimmed.take(indices))
                )
                yield replace(labelled, rows=row[indices])

    def _score(
        self, contexts: pa.Array | None, options: pa.Array, encoder: Encoder
    ) -> Iterator[OutputSlice]:
        how: dict[str, Any] = {"multi_piece": self.options.multi_piece, "bos": self.options.bos}
        how["leading_space"] = self.options.leading_space
        if contexts is None:
            task = (SharedTokens if self.options.shared_tokens else PerText)(WordsOptions(**how))
            return task.score_texts(Strings.from_arrow(options), encoder)
        if self.options.whole_text:
            texts, spans, *_ = fill_blanks(
                Strings.from_arrow(contexts), Strings.from_arrow(options)
            )
            is_unscored = (spans.start == texts.starts) & (
                not self.options.bos
            )  # It would lose a token.
            status = flag(spans.status, is_unscored, Status.NO_CONTEXT)
            return PerText(WordsOptions(**how)).score_texts(texts, encoder, status)
        pairs = pa.table({"context": contexts, "target": options})
        return Score(ScoreOptions(surprisal_only=True, **how)).slices(pairs, encoder)


def _read_options(file: PathLike, encoding: str | None) -> tuple[str, ...]:
    path = local_path(file, Option("options_file"))
    with reading(path):
        lines = Counter(
            filter(None, map(str.strip, read_lines(path, find_encoding(path, encoding))))
        )
    if len(lines) < 2 or any("\0" in line for line in lines):
        raise FastclozeError(f"{path} needs two or more options as plain text, one on each line.")
    repeated, count = lines.most_common(1)[0]
    if count > 1:
        raise FastclozeError(f"{path} has the option {repeated[:60]!r} {count} times.", "Keep one.")
    return tuple(lines)


def _listed(table: pa.Table, name: str) -> tuple[np.ndarray, pa.Array]:
    column = column_of(table, name)
    is_list = "list" in str(column.type).partition("<")[0]
    lists = column if is_list else pc.split_pattern(text_column(table, name).to_arrow(), "|")
    options = text_column(pa.table({name: pc.list_flatten(lists)}), name).to_arrow()
    if not is_list:
        options = pc.utf8_trim_whitespace(options)
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)
    counts = np.maximum(lengths, 1)
    row, index = expand(counts)
    indices = pa.array(offsets_of(lengths)[row] + index, mask=lengths[row] == 0)
    return counts, options.take(indices).fill_null("")


def _columns(index: np.ndarray, options: pa.Array, scores: Columns) -> Columns:
    labels = {"option_index": pa.array(index, pa.int32()), "option": options.cast(pa.string())}
    return labels | {k: scores[k] for k in ("status", "note", "surprisal_bits", "n_pieces")}


@dataclass(frozen=True)
class SharedTokens(PerText):
    """Score only the tokens that two texts share, as CrowS-Pairs does (Nangia et al., 2020).

    Texts 0 and 1 are a pair, and so on. Each shared token is a span, and so is masked alone.
    """

    def narrowed(self, encoder: Encoder, tokens: Tokens, covering: Covering) -> Covering:
        spans, row, status = covering
        status = flag(status, np.diff(tokens.offsets) > encoder.capacity, Status.TOO_LONG)
        status = np.where(status == Status.OK, status.reshape(-1, 2)[:, ::-1].ravel(), status)
        is_shared = np.zeros(len(tokens.ids), bool)
        for pair in np.flatnonzero(status[::2] == Status.OK):
            start, middle, end = tokens.offsets[2 * pair : 2 * pair + 3]
            first, second = tokens.ids[start:middle], tokens.ids[middle:end]
            is_shared[start:middle], is_shared[middle:end] = _matched(first, second)
        span, step = expand(spans.count)
        token = spans.first[span] + step
        span, token = span[is_shared[token]], token[is_shared[token]]
        alone = SpanTokens(token, np.ones_like(token), spans.text_start[span], spans.text_end[span])
        has_none = np.bincount(row[span], minlength=len(status)) == 0
        return alone, row[span], flag(status, has_none, Status.NO_SHARED_TOKENS)


def _matched(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each text, a mask of the tokens that align with the other text's."""
    a, b = ([_START, *ids.tolist(), _END] for ids in (first, second))
    in_a, in_b = np.zeros(len(a), bool), np.zeros(len(b), bool)
    for at_a, at_b, size in SequenceMatcher(None, a, b).get_matching_blocks():
        in_a[at_a : at_a + size] = in_b[at_b : at_b + size] = True
    return in_a[1:-1], in_b[1:-1]
