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
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task, slices_of_parts
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.score import Score
from fastcloze.engine.tasks.shared_tokens import SharedTokens
from fastcloze.errors import FastclozeError, Option, OptionError
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs
from fastcloze.ragged import Strings, expand, join, offsets_of, split_by_cost
from fastcloze.tables.read.columns import WantedColumn, fold, text_column
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.source import Source
from fastcloze.text.blanks import has_blank, has_words_after_blank
from fastcloze.text.contexts import context_columns, contexts_of, require_one_context
from fastcloze.text.doubts import Doubts
from fastcloze.text.prefixes import Prefixes
from fastcloze.text.status import Status, flag
from fastcloze.text.tokens import Encoder
from fastcloze.text.typos import is_missing, is_no_word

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
        flag = Option("context_column" if options.target_column else "option_column")
        wanted = [WantedColumn(name, flag) for name in options.option_column]
        if options.target_column:
            wanted.append(WantedColumn(options.target_column, Option("target_column")))
        wanted += self.prefix_columns()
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
        firsts = {"text": Strings.from_arrow(cells.take(offsets_of(counts)[:-1]))}
        target = options.target_column
        return firsts | ({"word": text_column(table, target)} if target else {})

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
        parts = (slice(first, first + n_rows) for first in range(0, max(len(table), 1), n_rows))
        return slices_of_parts(table, parts, partial(self._slices, encoder=encoder))

    def _slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        counts, options = choice_table.options_of(table, self.options)
        (row, index), bounds = expand(counts), offsets_of(counts)
        trimmed = pc.utf8_trim_whitespace(options)
        objective = objective_of(encoder, self._score_task.settings)
        prefixes = objective.prefixes(table)
        shared, repeated_bytes = None, prefixes.sizes(len(table))  # What a row's options share.
        if self.options.target_column:
            shared = text_column(table, self.options.target_column).to_arrow()
        elif self.options.has_context:
            shared = self.texts(table)["text"].to_arrow()
        if shared is not None:
            repeated_bytes = repeated_bytes + pc.binary_length(shared).to_numpy()
        for rows in split_by_cost(counts * repeated_bytes, encoder.limits.block_bytes):
            some = slice(bounds[rows.start], bounds[rows.stop])
            before = prefixes[row[some]]
            if shared is None:
                given, texts = Strings.from_arrow(options[some]), Strings.from_arrow(trimmed[some])
                before = objective.keeping_spaces(before, given, texts)
                outputs = self._as_texts(texts, before, encoder)
            elif self.options.target_column:
                contexts = _with_blanks(options[some], encoder)
                outputs = self._in_blanks(contexts, shared.take(row[some]), before, encoder)
            else:
                outputs = self._in_contexts(shared.take(row[some]), options[some], before, encoder)
            for output in outputs:
                indices = output.rows + some.start
                labelled = output.finished_by(
                    partial(_columns, index[indices], trimmed.take(indices))
                )
                yield replace(labelled, rows=row[indices])

    def _as_texts(
        self, options: Strings, prefixes: Prefixes, encoder: Encoder
    ) -> Iterator[OutputSlice]:
        task = (SharedTokens if self.options.shared_tokens else PerText)(WordsOptions(**self._how))
        return task.score_texts(options, prefixes, encoder)

    def _in_contexts(
        self, contexts: pa.Array, options: pa.Array, prefixes: Prefixes, encoder: Encoder
    ) -> Iterator[OutputSlice]:
        is_whole = np.full(len(contexts), bool(self.options.whole_text))
        if self.options.whole_text is None and encoder.objective == "causal":
            is_whole = has_words_after_blank(Strings.from_arrow(contexts))
        if not is_whole.any():
            return self._in_blanks(contexts, options, prefixes, encoder)
        if is_whole.all():
            return self._as_whole_texts(contexts, options, prefixes, encoder)
        ways = {
            self._in_blanks: np.flatnonzero(~is_whole),
            self._as_whole_texts: np.flatnonzero(is_whole),
        }
        groups = (
            (rows, way(contexts.take(rows), options.take(rows), prefixes[rows], encoder))
            for way, rows in ways.items()
        )
        empty = next(self._in_blanks(contexts[:0], options[:0], prefixes[:0], encoder))
        return _in_order(groups, empty, len(contexts))

    @property
    def _how(self) -> dict[str, Any]:
        names = "multi_piece", "bos", "leading_space", "as_written", "prefix", "chat", "chat_date"
        return {name: getattr(self.options, name) for name in names}

    @property
    def _score_task(self) -> Score:
        return Score(ScoreOptions(surprisal_only=True, **self._how))

    def _in_blanks(
        self, contexts: pa.Array, options: pa.Array, prefixes: Prefixes, encoder: Encoder
    ) -> Iterator[OutputSlice]:
        pairs = pa.table({"context": contexts, "target": options})
        return self._score_task.after(prefixes, pairs, encoder)

    def _as_whole_texts(
        self, contexts: pa.Array, options: pa.Array, prefixes: Prefixes, encoder: Encoder
    ) -> Iterator[OutputSlice]:
        task = PerText(WordsOptions(**self._how))
        objective = objective_of(encoder, task.settings)
        given, targets = Strings.from_arrow(contexts), Strings.from_arrow(options)
        texts, spans, _ = objective.filled(given, targets)
        prefixes = objective.keeping_spaces(prefixes, given, texts, targets)
        loses_a_token = (spans.start == texts.starts) & (
            not (self.options.bos or self.options.prefix)
        )
        status = flag(spans.status, loses_a_token, Status.NO_CONTEXT)
        if not self.options.as_written:
            is_marked = is_no_word(texts, spans, encoder.tokenizer)
            status = flag(status, is_marked, Status.UNKNOWN_TARGET)
        return task.score_texts(texts, prefixes, encoder, status)


def _with_blanks(contexts: pa.Array, encoder: Encoder) -> pa.Array:
    """A target follows a context that has no blank. Only a masked model needs one written there."""
    if encoder.objective == "causal":
        return contexts
    texts = Strings.from_arrow(contexts)
    lacks_one = ~(has_blank(texts) | texts.is_blank() | is_missing(texts))
    return join(contexts, pc.if_else(lacks_one, " ___", "")).to_arrow()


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
