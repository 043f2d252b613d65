"""A forced-choice study from its input to tables and a figure."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import polars as pl
import pyarrow as pa

from fastcloze.engine.api import ModelList, models_in
from fastcloze.engine.options import ChoiceOptions
from fastcloze.engine.run import Report
from fastcloze.engine.several_models import Models
from fastcloze.engine.tasks.choice_table import options_of
from fastcloze.engine.tasks.choose import choose_task
from fastcloze.errors import OUT, FastclozeError, Option, OptionError
from fastcloze.options import DEFAULT_MODEL, MultiPiece, Repeatable, Writing
from fastcloze.paths import AnyPath, PathLike
from fastcloze.ragged import split_by_cost
from fastcloze.studies import common, scores
from fastcloze.studies.choice.decisions import decide, result_columns, scored_rows
from fastcloze.studies.choice.summary import COLUMNS, Tally, draw_accuracy
from fastcloze.tables.read.columns import find_column, fold
from fastcloze.tables.read.in_memory import Data, as_table
from fastcloze.tables.read.options import ReadOptions, reading_in
from fastcloze.tables.read.schemas import bytes_by_row, without_unused_categories
from fastcloze.tables.read.source import Source, open_source
from fastcloze.tables.write.delimited import write_delimited
from fastcloze.tables.write.layout import keep_names
from fastcloze.tables.write.output import Study

_FILES = ["choices.parquet", "summary.csv", "accuracy.png", "accuracy.svg"]
_WRITE_BYTES = 64 << 20  # Of the user's cells, which are repeated for each option.
_MOST_REPEATS = 20  # Of a cell that lists a row's options.


@dataclass(frozen=True)
class Choices:
    choices: pl.LazyFrame
    summary: pl.DataFrame
    statuses: Counter[str]  # Of input rows, once for each model.
    reports: list[Report]


def choose(
    data: Data,
    out: PathLike | None = None,
    *,
    option_columns: Repeatable = (),
    options_column: str | None = None,
    options_file: PathLike | None = None,
    context_column: str | Repeatable | None = None,
    context_template: str | None = None,
    target_column: str | None = None,
    prefix: str | None = None,
    chat: bool = False,
    answer_column: str | None = None,
    by: Repeatable = (),
    whole_text: bool | None = None,
    shared_tokens: bool = False,
    per_token_mean: bool = False,
    multi_piece: MultiPiece = "l2r",
    bos: bool = True,
    leading_space: bool = False,
    models: ModelList = DEFAULT_MODEL,
    as_written: bool = False,
    read: ReadOptions | None = None,
    parse_numbers: bool | None = None,
    shard_rows: int | None = None,
    overwrite: bool = False,
    escape: bool = True,
    device: str = "auto",
    precision: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    max_batch_tokens: int | None = None,
    threads: int | None = None,
    gpu_tuning: str | None = None,
    self_check: bool = True,
    workers: int | None = None,
    ray_address: str | None = None,
    progress: bool = False,
) -> Choices:
    """Which of each row's options a model prefers, and how often that is the right one.

    Parameters:
        data: A table or paths, as for `Engine.score`.
        out: A folder for the tables, the figure and the scores. Without it, no file is kept.
        option_columns: Two or more columns, each with one option.
        options_column: Or one column with all of them: lists, or text that is split at |.
        options_file: Or a text file with one option on each line, which serve for all rows.
        context_column, context_template: A context whose blank the options fill, as for
            `Engine.score`. By default the column `context`. With none, or "", each option is a
            whole text.
        target_column: With a list as `context_column`, those contexts are the options, and this
            column's text is scored after each.
        prefix, chat: As for `Engine.score`.
        answer_column: Holds the right option's text. By default the column `answer`. With none,
            or "", the first option is right, but an `options_file` then has no right one.
        models: One model or several, each a name or an Engine.
        by: Your own columns, to group the summary by.
        whole_text: Score the whole context with the option in its blank. By default a causal
            model does so where words follow the blank.
        shared_tokens: Score only the tokens that two texts share, as CrowS-Pairs does.
        per_token_mean: Compare the options' mean surprisal for a token, and not their sums.
        multi_piece, bos, leading_space, as_written, read, parse_numbers: As for `Engine.score`.
        shard_rows, overwrite: As for `Engine.score`.
        escape: In summary.csv, put an apostrophe before text that looks like a formula.
        device, precision, revision, trust_remote_code, max_batch_tokens, threads, gpu_tuning,
        self_check, workers, ray_address, progress: As for `Engine`, for models given by name.

    Returns:
        `.choices`, a LazyFrame with a row for each model, input row and option: `row`, your
        columns, `model`, `option_index`, `option`, `surprisal_bits`, `n_pieces`, `probability`,
        `chosen`, `is_answer`, `status` and `note`. `.summary`, by `model` and your groups: `n`,
        `excluded`, and `accuracy` with `_low` and `_high`. Also `.statuses` and `.reports`.

    Example:
        >>> pair = {"good": "The keys are on the table.", "bad": "The keys is on the table."}
        >>> result = fastcloze.choose([pair], option_columns=["good", "bad"])
        >>> result.choices.collect()["chosen"].to_list(), result.summary["accuracy"].item()
        ([True, False], 1.0)
    """
    keywords = dict(locals())
    options, writing = ChoiceOptions.among(keywords), Writing.among(keywords)
    return run_study(data, out, options, models_in(keywords), reading_in(keywords), writing)


def run_study(
    data: Data,
    out: PathLike | None,
    options: ChoiceOptions,
    models: Models,
    read: ReadOptions,
    writing: Writing,
    most_options: int | None = None,
) -> Choices:
    """With `most_options`, a larger table is refused, as too large to print."""
    task = choose_task(options, read)
    data = as_table(data, None, 'choose([{"a": {}, "b": ...}])')
    source = open_source(data, task.columns(), read, options.by)
    groups, task = _groups(source.schema, options.by), task.fitted(source)
    if most_options:
        _require_few(source, task.options, most_options)
    task.doubts(source).refuse()
    names = keep_names(source.schema.names, ["row", *result_columns(task.options)])

    with scores.study_output(out, source, writing, Study("choose", _FILES)) as output:
        scored = scores.score(models, {"": task}, source, output, "Scoring with {model}.")
        tallies = [
            Tally(model, groups, has_answers=task.options.has_answers) for model in scored.folders
        ]
        with output.making_results():
            rows = _choices(source, task.options, scored.folders, names, tallies)
            record = {"models": scored.records, "options": vars(task.options)}
            choices = scores.write_table(output, rows, record)
            for tally in tallies:
                tally.warn(compares_sums=not options.per_token_mean)
            statuses = sum((tally.statuses for tally in tallies), Counter[str]())
            tables = {tally.model: tally.table() for tally in tallies}
            summary = pl.concat(tables.values()).drop("chance")
            labels = keep_names([names[name] for name in groups], COLUMNS).values()
            summary.columns = ["model", *labels, *COLUMNS]
            if out is None:
                return Choices(choices.collect().lazy(), summary, statuses, scored.reports)
            write_delimited(output.path / "summary.csv", [summary], escape=writing.escape)
            if statuses["ok"] and task.options.has_answers:
                draw_accuracy(output.path / "accuracy", tables, groups)
    return Choices(choices, summary, statuses, scored.reports)


def _require_few(source: Source, options: ChoiceOptions, most: int) -> None:
    counts = (options_of(table[:most], options)[0].sum() for table in source.tables())
    if source.n_rows * len(options.listed) > most or any(n > most for n in accumulate(counts)):
        raise FastclozeError(
            f"Over {most:,} options are too many to print.", f"Add {OUT} with a folder."
        )


def _groups(schema: pa.Schema, by: Repeatable) -> list[str]:
    """The input's own names for them. The summary is always by model."""
    by = [name for name in by if fold(name) != "model" or find_column(schema.names, name)]
    groups = common.find_columns(schema.names, by, "by")
    for name in groups:
        kind = schema.field(name).type
        if pa.types.is_nested(kind) or pa.types.is_duration(kind) or "binary" in str(kind):
            raise OptionError(
                Option("by"),
                f"{name!r} holds {kind}, not single values that can name a group.",
                "Name another.",
            )
    return groups


def _choices(
    source: Source,
    options: ChoiceOptions,
    shards: dict[str, AnyPath],
    names: dict[str, str],
    tallies: list[Tally],
) -> Iterator[pa.Table]:
    """The rows of choices.parquet, which are counted as they pass."""
    for tally in tallies:
        for given, of_options in scored_rows(source, shards[tally.model]):
            decided = decide(given, of_options, tally.model, options)
            tally.add(given, decided)
            given = common.storable(given).rename_columns(list(names.values()))
            listed = find_column(list(names), options.options_column or "")
            yield from _beside_the_input(decided, given, names.get(listed or ""))


def _beside_the_input(
    decided: pl.DataFrame, given: pa.Table, listed: str | None
) -> Iterator[pa.Table]:
    """Repeat the user's cells for each option. The column that lists them is named `listed`.

    A long list stands only beside its first option, or the table would grow with its square.
    """
    row = (decided["row"] - decided["row"][0]).to_numpy()
    is_left_out = (np.bincount(row)[row] > _MOST_REPEATS) & (decided["option_index"] > 0).to_numpy()
    row_bytes = bytes_by_row(given.drop_columns([listed] if listed else []))
    for some in split_by_cost(row_bytes[row], _WRITE_BYTES):
        results = decided[some].to_arrow()
        columns = {"row": results["row"]}
        for name in given.column_names:
            indices = pa.array(row[some], mask=is_left_out[some] & (name == listed))
            columns[name] = given[name].take(indices)
        table = pa.table(columns | {name: results[name] for name in decided.columns[1:]})
        yield without_unused_categories(table)
