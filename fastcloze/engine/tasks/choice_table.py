"""Find the options, the contexts and the answers of a forced choice in the user's table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.options import ChoiceOptions
from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.paths import PathLike, local_path
from fastcloze.ragged import Strings, expand, matches, offsets_of
from fastcloze.tables.read.columns import column_of, find_column, fold, is_text, text_column
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.reader import find_encoding, read_lines
from fastcloze.tables.read.source import Source
from fastcloze.text.blanks import has_blank
from fastcloze.text.cleaning import clean, composed
from fastcloze.text.contexts import context_columns, template_columns
from fastcloze.text.doubts import Doubts

_OTHER_ANSWER_NAMES = "answers", "correct", "correct_answer", "right_answer", "gold", "label"
_SAMPLED_OPTIONS = 10_000


def options_of(table: pa.Table, options: ChoiceOptions) -> tuple[np.ndarray, pa.Array]:
    """Return the number of options in each row, and all options in row order.

    A row with an empty list counts as having one empty option.
    """
    if options.listed:
        every = np.tile(np.arange(len(options.listed)), len(table))
        listed = pa.array(options.listed, pa.large_string())
        return np.full(len(table), len(options.listed)), listed.take(every)
    if options.options_column is not None:
        return _listed(table, options.options_column)
    columns = [text_column(table, name).to_arrow() for name in options.option_column]
    by_row = np.arange(len(columns) * len(table)).reshape(len(columns), -1).T.ravel()
    return np.full(len(table), len(columns)), pa.concat_arrays(columns).take(by_row)


def for_comparing(cells: pa.Array, options: ChoiceOptions) -> pa.Array:
    """Return answers or options in the form in which they are compared."""
    texts = Strings.from_arrow(cells)
    read = composed(texts) if options.as_written else clean(texts)
    return pc.utf8_trim_whitespace(read.to_arrow())


def with_usual_columns(options: ChoiceOptions, source: Source) -> ChoiceOptions:
    """Return the options with the table's `context` and `answer`. An empty name stands for none."""
    first = _first_rows(source, options)
    context, answer = options.context_column, options.answer_column
    takes_none = options.shared_tokens or options.target_column
    if context is None and options.context_template is None and not takes_none:
        context = "context" if _holds_contexts(first, options) else None
    if answer is None and _unused(first, "answer", options) is not None:
        answer = "answer"
    if answer is None:
        holders = (name for name in _OTHER_ANSWER_NAMES if _holds_answers(first, name, options))
        answer = next(holders, None)
        if answer is None:
            _refuse_numbered_answers(first, options)
    return replace(options, context_column=context or None, answer_column=answer or None)


def _first_rows(source: Source, options: ChoiceOptions) -> pa.Table:
    first = next(filter(len, source.tables()), None)
    if first is None:
        raise FastclozeError("The table has no rows.", "Give at least one choice.")
    return first.slice(0, max(_SAMPLED_OPTIONS // (len(options.listed) or 1), 10))


def _unused(table: pa.Table, name: str, options: ChoiceOptions) -> pa.Array | None:
    """Return a column's filled cells, if it has any as text and serves for nothing else."""
    in_template = context_columns(None, options.context_template)
    in_template += template_columns(options.prefix, "prefix")
    used = [*options.option_column, *options.by, *(column.name for column in in_template)]
    used += filter(None, [options.options_column, options.context_column, options.answer_column])
    used += filter(None, [options.target_column])
    if fold(name) in map(fold, used) or not find_column(table.column_names, name):
        return None
    if not is_text(column_of(table, name).type):
        return None
    cells = text_column(table, name)
    return None if cells.is_blank().all() else cells.to_arrow().filter(~cells.is_blank())


def _holds_contexts(table: pa.Table, options: ChoiceOptions) -> bool:
    """A column of that name may only label a condition, as `high constraint` does.

    Then it has no blank and no punctuation at its end, and the options are sentences by themselves.
    """
    if (cells := _unused(table, "context", options)) is None:
        return False
    if has_blank(Strings.from_arrow(cells)).any() or matches(cells, r"[.!?:,。]\W*$").any():
        return True
    choices = options_of(table, options)[1]
    are_sentences = matches(choices, r"^\s*\p{Lu}.*\s\S|。\s*$").mean() > 0.9
    are_phrases = matches(choices, r"\S\s+\S").mean() > 0.9
    return not (are_sentences or (are_phrases and not matches(cells, r"\S\s+\S").any()))


def _holds_answers(table: pa.Table, name: str, options: ChoiceOptions) -> bool:
    return _unused(table, name, options) is not None and _has_an_option(table, name, options)


def _has_an_option(table: pa.Table, name: str, options: ChoiceOptions) -> bool:
    counts, cells = options_of(table, options)
    answers = for_comparing(text_column(table, name).to_arrow(), options).take(expand(counts)[0])
    is_equal = pc.equal(answers, for_comparing(cells, options))
    return bool(pc.any(pc.and_(is_equal, pc.not_equal(answers, ""))).as_py())


def _refuse_numbered_answers(table: pa.Table, options: ChoiceOptions) -> None:
    """Such a column says that the first option is not always right, but not how it counts."""
    for name in () if options.listed else _OTHER_ANSWER_NAMES:
        cells = _unused(table, name, options)
        values = set() if cells is None else set(map(fold, cells.to_pylist()))
        if len(values) > 1 and values <= {*"012345abcde", *map(fold, options.option_column)}:
            raise FastclozeError(
                f"The column {name!r} seems to say which option is right, but not by its text.",
                f"Put the right option's text into a column named answer, or give "
                f"{Option('answer_column', '')} if the first option is always right.",
            )


def look_for_mistakes(source: Source, options: ChoiceOptions) -> None:
    """The first rows show the commonest ones, before a model has run for hours."""
    first = _first_rows(source, options)
    counts, cells = options_of(first, options)
    example = cells[0].as_py().strip()[:60]
    if counts.max() < 2:
        raise OptionError(
            Option("options_column"),
            f"{options.options_column!r} holds one option in a row, such as {example!r}.",
            "Put | between the options, or give lists in parquet or JSON.",
        )
    if (name := options.answer_column) and not _has_an_option(first, name, options):
        for answer in filter(str.strip, text_column(first, name).to_arrow().to_pylist()):
            raise FastclozeError(
                f"The column {name!r} must hold the right option's own text, but "
                f"{answer.strip()[:60]!r} is not an option such as {example!r}.",
                f"Write the text there, or give {Option('answer_column', '')} if the first option "
                "is always right.",
            )
    is_alone = not (options.has_context or options.target_column or options.prefix)
    if is_alone and matches(cells, r"^\s*[\p{Latin}'’-]*\s*$").all():
        log.warning(
            "The options are single words, and each is scored as a whole text. If they fill a "
            f"blank, give {Option('context_column')} or {Option('context_template')}."
        )


def doubts_about_options(source: Source, options: ChoiceOptions) -> Doubts:
    """Two options that differ only in what cannot be seen would become a tie."""
    doubts, done = Doubts(), 0
    tables = [_first_rows(source, options).slice(0, 1)] if options.listed else source.tables()
    for table in () if options.as_written else tables:
        for row, first, second in _merged_options(table, options):
            doubts.add(
                "equal options",
                done + row,
                f"has the options {first[:60]!a} and {second[:60]!a}, which differ only in spaces "
                "or in characters that cannot be seen.",
            )
            return doubts
        done += len(table)
    return doubts


def _merged_options(table: pa.Table, options: ChoiceOptions) -> Iterator[tuple[int, str, str]]:
    counts, cells = options_of(table, options)
    bare, read = pc.utf8_trim_whitespace(cells), for_comparing(cells, options)
    is_changed = pc.not_equal(bare, read).to_numpy(zero_copy_only=False)
    bounds = offsets_of(counts)
    for row in np.unique(expand(counts)[0][is_changed]).tolist():
        some, seen = slice(bounds[row], bounds[row + 1]), dict[str, str]()
        for written, form in zip(bare[some].to_pylist(), read[some].to_pylist(), strict=True):
            if form and seen.setdefault(form, written) != written:
                yield row, seen[form], written


def read_options(file: PathLike, encoding: str | None) -> tuple[str, ...]:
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
