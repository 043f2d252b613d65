"""The surprisal of each option of a forced choice: in a context's blank, or as a whole text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.options import ChoiceOptions, ScoreOptions, WordsOptions
from fastcloze.engine.tasks import choice_table
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.score import Score
from fastcloze.engine.tasks.shared_tokens import SharedTokens
from fastcloze.errors import FastclozeError, Option, OptionError
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs
from fastcloze.ragged import Strings, expand, offsets_of, split_by_cost
from fastcloze.tables.read.columns import WantedColumn, fold
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.source import Source
from fastcloze.text.blanks import has_words_after_blank
from fastcloze.text.contexts import context_columns, contexts_of, require_one_context
from fastcloze.text.doubts import Doubts
from fastcloze.text.status import Status, flag
from fastcloze.text.tokens import Encoder
from fastcloze.text.typos import is_no_word

_MOST_LISTED = 1 << 18  # The options of a file that are written out at once.
_RESULTS = "status", "note", "surprisal_bits", "n_pieces"


def choose_task(options: ChoiceOptions, read: ReadOptions) -> "Choose":
    """Make the task, and read its options file, if it has one."""
    task = Choose(options)
    if not options.options_file:
        return task
    listed = choice_table.read_options(options.options_file, read.encoding)
    return Choose(replace(options, listed=listed))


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
        if len(set(map(fold, named))) < len(named):
            raise OptionError(
                Option("option_column"), "names one column twice.", "Drop the repeat."
            )
        require_one_context(bool(self.options.context_column), self.options.context_template)
        if self.options.shared_tokens and (len(named) != 2 or self.options.has_context):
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

    def columns(self) -> list[WantedColumn]:
        options = self.options
        wanted = [WantedColumn(name, Option("option_column")) for name in options.option_column]
        wanted += context_columns(options.context_column or None, options.context_template)
        if options.options_column is not None:
            wanted.append(WantedColumn(options.options_column, Option("options_column"), "list"))
        if options.answer_column:
            wanted.append(WantedColumn(options.answer_column, Option("answer_column")))
        return wanted + [WantedColumn(name, kind="optional") for name in ("context", "answer")]

    def fitted(self, source: Source) -> Self:
        options = choice_table.with_usual_columns(self.options, source)
        if (options.options_file or options.whole_text) and not options.has_context:
            raise OptionError(
                Option("whole_text", True) if options.whole_text else Option("options_file"),
                "needs a context for the options to fill.",
                f"Give {Option('context_column')} or {Option('context_template')}.",
            )
        choice_table.look_for_mistakes(source, options)
        return replace(self, options=options)

    def doubts(self, source: Source) -> Doubts:
        return choice_table.doubts_about_options(source, self.options)

    def texts(self, table: pa.Table) -> dict[str, Strings]:
        if (options := self.options).has_context:
            column, template = options.context_column, options.context_template
            return {"text": contexts_of(table, column, template, as_written=options.as_written)}
        counts, cells = choice_table.options_of(table, options)
        return {"text": Strings.from_arrow(cells.take(offsets_of(counts)[:-1]))}

    def left_out(self, names: list[str]) -> list[str]:
        return names

    def outputs(self, sizes: Sizes) -> Outputs:
        return Outputs(log_prob=True)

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
        counts, options = choice_table.options_of(table, self.options)
        (row, index), bounds = expand(counts), offsets_of(counts)
        trimmed = pc.utf8_trim_whitespace(options)
        contexts, repeated_bytes = None, np.zeros_like(counts)
        if self.options.has_context:
            contexts = self.texts(table)["text"].to_arrow()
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
        if contexts is None:
            task = SharedTokens if self.options.shared_tokens else PerText
            return task(WordsOptions(**self._how)).score_texts(Strings.from_arrow(options), encoder)
        is_whole = np.full(len(contexts), bool(self.options.whole_text))
        if self.options.whole_text is None and encoder.objective == "causal":
            is_whole = has_words_after_blank(Strings.from_arrow(contexts))
        if not is_whole.any():
            return self._in_blanks(contexts, options, encoder)
        if is_whole.all():
            return self._as_whole_texts(contexts, options, encoder)
        ways = {self._in_blanks: ~is_whole, self._as_whole_texts: is_whole}
        groups = (
            (np.flatnonzero(rows), way(contexts.filter(rows), options.filter(rows), encoder))
            for way, rows in ways.items()
        )
        empty = next(self._in_blanks(contexts[:0], options[:0], encoder))
        return _in_order(groups, empty, len(contexts))

    @property
    def _how(self) -> dict[str, Any]:
        names = "multi_piece", "bos", "leading_space", "as_written"
        return {name: getattr(self.options, name) for name in names}

    def _in_blanks(
        self, contexts: pa.Array, options: pa.Array, encoder: Encoder
    ) -> Iterator[OutputSlice]:
        pairs = pa.table({"context": contexts, "target": options})
        return Score(ScoreOptions(surprisal_only=True, **self._how)).slices(pairs, encoder)

    def _as_whole_texts(
        self, contexts: pa.Array, options: pa.Array, encoder: Encoder
    ) -> Iterator[OutputSlice]:
        task = PerText(WordsOptions(**self._how))
        objective = objective_of(encoder, task.settings)
        texts, spans, _ = objective.filled(*map(Strings.from_arrow, (contexts, options)))
        loses_a_token = (spans.start == texts.starts) & (not self.options.bos)
        status = flag(spans.status, loses_a_token, Status.NO_CONTEXT)
        if not self.options.as_written:
            is_marked = is_no_word(texts, spans, encoder.tokenizer)
            status = flag(status, is_marked, Status.UNKNOWN_TARGET)
        return task.score_texts(texts, encoder, status)


def _columns(index: np.ndarray, options: pa.Array, scores: Columns) -> Columns:
    labels = {"option_index": pa.array(index, pa.int32()), "option": options.cast(pa.string())}
    return labels | {name: scores[name] for name in _RESULTS}


def _in_order(
    groups: Iterable[tuple[np.ndarray, Iterator[OutputSlice]]], last: OutputSlice, n_rows: int
) -> Iterator[OutputSlice]:
    """Run several groups of rows, and give all of their results with the `last`, empty slice."""
    parts: list[pa.Table] = []

    def hold(rows: np.ndarray, scores: Columns) -> Columns:
        parts.append(pa.table({"row": rows} | {name: scores[name] for name in _RESULTS}))
        return {name: scores[name][:0] for name in _RESULTS}

    def merged(_: Columns) -> Columns:
        table = pa.concat_tables(parts).sort_by("row")
        return {name: table[name].combine_chunks() for name in _RESULTS}

    for rows, outputs in groups:
        for output in outputs:
            yield replace(output.finished_by(partial(hold, rows[output.rows])), rows=rows[:0])
    yield replace(last.finished_by(merged), rows=np.arange(n_rows))
