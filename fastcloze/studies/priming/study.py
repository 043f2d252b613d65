"""The priming study from stimuli to tables and figures."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import polars as pl

from fastcloze.engine.api import ModelList, models_in
from fastcloze.engine.run import Report
from fastcloze.engine.several_models import Models
from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.files import text_checksum
from fastcloze.options import DEFAULT_MODEL, MultiPiece, Repeatable, Writing, as_list
from fastcloze.paths import PathLike
from fastcloze.studies import common, scores
from fastcloze.studies.options import NEUTRAL_CONTEXT, PrimeOptions
from fastcloze.studies.priming import figures
from fastcloze.studies.priming.conditions import (
    PRIMES,
    Condition,
    ConditionOptions,
    templates_by_name,
)
from fastcloze.studies.priming.stimulus_file import StimulusColumns, StimulusFile
from fastcloze.studies.priming.summary import correlate, effects, summarise
from fastcloze.studies.priming.trials import RESULTS, trials
from fastcloze.tables.footer import scan, scan_files
from fastcloze.tables.read.columns import WantedColumn, find_column, fold, text_column
from fastcloze.tables.read.in_memory import Data, as_table
from fastcloze.tables.read.options import ReadOptions, reading_in
from fastcloze.tables.read.source import Source, open_source
from fastcloze.tables.write.delimited import write_delimited
from fastcloze.tables.write.layout import keep_names
from fastcloze.tables.write.output import Study
from fastcloze.text.blanks import count_blanks

_FILES = ["trials.parquet", "summary.csv"]
_FILES += [f"{stem}.{kind}" for stem in ("facilitation", "primed") for kind in ("png", "svg")]
_FILES += ["human.csv", "human.png", "human.svg"]


@dataclass(frozen=True)
class Priming:
    trials: pl.LazyFrame
    summary: pl.DataFrame
    statuses: Counter[str]  # Of trials.
    reports: list[Report]
    human: pl.DataFrame | None = None


def prime(
    data: Data,
    out: PathLike | None = None,
    *,
    models: ModelList = DEFAULT_MODEL,
    target_column: str = "target",
    related_column: str = "related",
    unrelated_column: str = "unrelated",
    context_column: str | None = None,
    human: Repeatable = (),
    scenarios: Repeatable | None = None,
    templates: Repeatable = (),
    by: Repeatable = (),
    neutral: str = NEUTRAL_CONTEXT,
    add_neutral: bool = True,
    multi_piece: MultiPiece = "l2r",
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
) -> Priming:
    """How much `related` lowers the surprisal of `target` in `context`, against `unrelated`.

    Parameters:
        data: A table or paths, as for `Engine.score`, with those columns, and perhaps `relation`.
            Without contexts, each distinct triple is run in the neutral context alone.
        out: A folder for the tables, figures and scores. Without it, no file is kept.
        models: One model or several, each a name or an Engine.
        target_column, related_column, unrelated_column, context_column: Your names for them.
        human: Columns with people's priming effects, to correlate with neutral facilitation.
        scenarios: "word", "sentence", or by default both.
        templates: More scenarios, such as "I thought of {prime}."
        by: Also group the summary by "model", or by your own columns.
        neutral, add_neutral: The neutral context, and whether to add it where a triple lacks it.
        multi_piece, as_written, read, parse_numbers, shard_rows, overwrite: As for `Engine.score`.
        escape: In summary.csv, put an apostrophe before text that looks like a formula.
        device, precision, revision, trust_remote_code, max_batch_tokens, threads, gpu_tuning,
        self_check, workers, ray_address, progress: As for `Engine`, for models given by name.

    Returns:
        `.trials`, a LazyFrame with a row for each stimulus, model and scenario: `row`, your
        columns, `added`, `model`, `scenario`, `status`, `note`, `n_pieces`, the `unprimed_`,
        `related_` and `unrelated_` `surprisal_bits` and `rank`, `facilitation_bits`, `primed`,
        `constraint` and `bin`. `.summary`, by `relation`, `scenario` and `bin`: `n`, `n_targets`,
        and `facilitation_bits` and `primed` with `_low` and `_high`. `.human`, None without
        `human`: `measure`, `scenario`, `n`, and `spearman` with `_low` and `_high`. Also
        `.statuses` and `.reports`.

    Example:
        >>> triple = {"target": "nurse", "related": "doctor", "unrelated": "table"}
        >>> result = fastcloze.prime([triple | {"context": "She spoke to the ___."}])
        >>> result.trials.select("scenario", "added").collect().rows()
        [('word', False), ('word', True), ('sentence', False), ('sentence', True)]
    """
    keywords = dict(locals())
    options, writing = PrimeOptions.among(keywords), Writing.among(keywords)
    return run_study(data, out, options, models_in(keywords), reading_in(keywords), writing)


def run_study(
    data: Data,
    out: PathLike | None,
    options: PrimeOptions,
    models: Models,
    read: ReadOptions,
    writing: Writing,
) -> Priming:
    scenarios = None if options.scenario is None else as_list(options.scenario)
    chosen, neutral = templates_by_name(scenarios, options.template), options.neutral
    if count_blanks(neutral) != 1:
        raise OptionError(Option("neutral"), f"needs exactly one blank, as in {NEUTRAL_CONTEXT!r}.")
    triple = options.target_column, options.related_column, options.unrelated_column
    asked = StimulusColumns(*triple, options.context_column or "context")
    unprimed = ConditionOptions(
        as_written=options.as_written,
        multi_piece=options.multi_piece,
        target_column=None if asked.target == "target" else asked.target,
        context_column=None if asked.context == "context" else asked.context,
    )
    tasks, runs = {"unprimed": Condition(unprimed)}, {scenario: ["unprimed"] for scenario in chosen}
    for scenario, kind in product(chosen, PRIMES):
        stem = scenario if scenario.isalpha() else f"template-{text_checksum(scenario)[:8]}"
        runs[scenario].append(name := f"{stem}-{kind}")
        tasks[name] = Condition(
            replace(unprimed, template=chosen[scenario], prime_column=getattr(asked, kind))
        )
    source = _open(data, asked, options, read)
    prepared = StimulusFile(source, asked, neutral if options.add_neutral else None)
    measures = {name: effects(source, prepared.columns, name) for name in options.human}
    names = keep_names(prepared.given.schema.names, RESULTS)
    columns, groups = prepared.columns.renamed(names), _groups(options.by, names)

    with scores.study_output(out, source, writing, Study("prime", _FILES)) as output:
        scored = scores.score(models, tasks, prepared.stimuli, output, "{model}: {task}")
        conditions = {
            model: {scenario: [scan(root / name) for name in runs[scenario]] for scenario in chosen}
            for model, root in scored.folders.items()
        }
        record = {"models": scored.records, "scenarios": chosen, "multi_piece": options.multi_piece}
        with output.making_results():
            prepared.write(file := output.root / "stimuli.parquet")
            given = scan_files([file]).rename(names)
            rows = trials(given, columns, prepared.given.n_rows, conditions, neutral)
            if prepared.input_rows is not None:
                rows = rows.with_columns(row=pl.lit(prepared.input_rows).gather(pl.col("row")))
            table = scores.write_table(output, rows, record)
            result = Priming(
                table, summarise(table, columns, groups), _count(table), scored.reports
            )
            compared = None
            if measures:
                correlations, compared = correlate(
                    table, columns, measures, list(chosen), models.names, by_model="model" in groups
                )
                result = replace(result, human=correlations)
            if out is None:
                return replace(result, trials=table.collect().lazy())
            path = output.path
            write_delimited(path / "summary.csv", [result.summary], escape=writing.escape)
            if result.statuses["ok"]:
                pooled = summarise(table, columns) if groups else result.summary
                figures.draw(path, pooled, figures.panels(table, columns), list(chosen))
            if compared is not None:
                write_delimited(path / "human.csv", [correlations], escape=writing.escape)
                figures.draw_human(path / "human", compared, correlations)
    return result


def _open(data: Data, asked: StimulusColumns, study: PrimeOptions, read: ReadOptions) -> Source:
    options = {name: Option(f"{role}_column") for role, name in vars(asked).items()}
    required = [*asked.triple, asked.context] if study.context_column else asked.triple
    data = as_table(data, None, 'prime([{"context": {}, ...}])')
    source = open_source(data, [WantedColumn(n, options[n]) for n in required], read, study.by)
    common.find_columns(source.schema.names, study.human, "human")
    if not source.n_rows:
        raise FastclozeError("The table has no rows.", "Give at least one stimulus.")
    first = next(source.tables())
    for name in options:  # A column of the wrong type is refused here, before polars meets it.
        if find_column(first.column_names, name):
            text_column(first, name)
    return source


def _groups(by: Repeatable, names: dict[str, str]) -> list[str]:
    """`names` gives each of the user's columns its name among the trials."""
    options = {name: name for name in names.values()} | names | {"model": "model"}
    always = {"relation"} | ({"scenario", "bin"} - set(map(fold, options)))
    by = [name for name in by if fold(name) not in always]
    columns = common.find_columns(list(options), by, "by", "The table of trials")
    return list(dict.fromkeys(options[name] for name in columns))


def _count(table: pl.LazyFrame) -> Counter[str]:
    counts = table.group_by("status", "note").len().collect(engine="streaming")
    statuses = Counter(dict(counts.group_by("status").agg(pl.col("len").sum()).rows()))
    if excluded := [f"{n:,} {status}" for status, n in statuses.most_common() if status != "ok"]:
        log.warning(f"Trials excluded (see the status column): {', '.join(excluded)}.")
    if count := counts.filter(pl.col("note").str.contains("partial_constraint"))["len"].sum():
        log.warning(
            f"{count:,} trials take their constraint from only the models that could score them "
            "(note partial_constraint)."
        )
    return statuses
