"""Run tasks with models: check all of it first, then compute whatever the output lacks."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime

import pyarrow as pa

from fastcloze.engine.executor import Executor
from fastcloze.engine.model import Model
from fastcloze.engine.options import PromptOptions
from fastcloze.engine.several_models import Models
from fastcloze.engine.shard_size import choose_shard_rows
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import (
    OUT,
    OVERWRITE,
    FastclozeError,
    Option,
    OptionError,
    ResumableError,
    each_notice_once,
    log,
)
from fastcloze.files import explained, text_checksum
from fastcloze.forks import claim_thread_pools
from fastcloze.progress import progress_bar
from fastcloze.tables.footer import ANY, FORMAT_VERSION, RULES, Footer, label_of, partition_of
from fastcloze.tables.portable import periods_as_text, with_shared_texts
from fastcloze.tables.read.source import Source, blocks
from fastcloze.tables.write.merging import total, with_model_column
from fastcloze.tables.write.output import Output, Run
from fastcloze.tables.write.shards import count_rows, count_values
from fastcloze.text.status import advise
from fastcloze.version import __version__


@dataclass(frozen=True)
class Report:
    """What a run did. `rows` counts input rows, and `statuses` and `notes` count output rows."""

    rows: int
    resumed_rows: int
    seconds: float
    device: str
    precision: str
    statuses: Counter[str]
    notes: Counter[str]
    stage_seconds: dict[str, float] = field(default_factory=dict)  # The stages overlap.
    resumed_outputs: int = 0  # The output rows of the `resumed_rows`.
    model_kind: str = ""  # "masked" or "causal".


@dataclass(frozen=True)
class Job:
    """A task for one model, and the shards that it is to fill. It has none if it runs in memory."""

    task: Task
    shards: Run | None
    announcement: str = ""  # This is logged before its rows are computed.
    max_kept_bytes: float = math.inf  # Of its rows in memory. Later ones are only counted.


@dataclass(frozen=True)
class Result:
    model: str
    job: Job
    report: Report
    table: pa.Table | None = None  # The rows, if they were not written.


def run(
    models: Models,
    task: Task,
    source: Source,
    output: Output | None,
    max_kept_bytes: float = math.inf,
) -> tuple[pa.Table | None, dict[str, Report]]:
    """Make the table of a command such as `score`. Return it, unless it goes to `output`."""
    task = replace(task, has_model_column=models.are_listed)
    doubts = task.doubts(source)
    doubts.refuse()
    source, widths = task.prepared(source), dict[str, object]()

    def jobs_of(name: str, model: Model) -> list[Job]:
        doubts.refuse(model.encoder.tokenizer)
        outputs = task.outputs(model.encoder.sizes)
        asked = {"layers": outputs.vector_widths(model.encoder.sizes.hidden), "lens": outputs.lens}
        for option, columns in asked.items():
            if widths.setdefault(option, columns) != columns:
                raise OptionError(
                    Option(option),
                    "gives it other columns than the models before it, since its layers differ in "
                    "number or width.",
                    "List the layers by number, or run it by itself.",
                )
        shards = _shards_of(name, model, task, source, output) if output else None
        return [Job(task, shards, max_kept_bytes=max_kept_bytes)]

    with output or nullcontext():
        results = run_jobs(models, jobs_of, source, output)
        reports = {result.model: result.report for result in results}
        if output:
            output.merge()
            return None, reports
    tables = [
        with_model_column(r.table, r.model) if models.are_listed else r.table for r in results
    ]
    return pa.concat_tables(tables), reports


def _shards_of(name: str, model: Model, task: Task, source: Source, output: Output) -> Run:
    identity = describe(model, task, source)
    if not task.has_model_column:
        return Run(output.root, identity)
    folder = partition_of(output.root, name)
    if label_of(folder) != name:
        identity["model_name"] = name
        log.warning(
            f"{name} is too long for a folder's name. fastcloze.scan gives it whole, but other "
            f"readers of the folder give {label_of(folder)}."
        )
    return Run(folder, identity, name)


def describe(model: Model, task: Task, source: Source) -> Footer:
    """Return the part of a footer that is known before the model runs. See docs/architecture.md."""
    options = task.options.stored() | {"among_models": task.has_model_column}
    if options.get("chat"):  # The model's fingerprint does not tell its template.
        options["chat_template"] = text_checksum(
            json.dumps(model.encoder.special.chat, sort_keys=True)
        )
    columns, left_out = source.columns_fingerprint, task.left_out(source.schema.names)
    numbers = [name for name in source.made_numeric if name not in left_out]
    return {
        "format_version": FORMAT_VERSION,
        "fastcloze_version": __version__,
        "rules": RULES,
        "command": task.command,
        "options": json.loads(json.dumps(options)),
        "model": model.bundle.model,
        "revision": model.bundle.revision,
        "model_fingerprint": model.bundle.fingerprint,
        "model_kind": model.encoder.objective,
        "start_token": model.start_token(bos=task.options.has_start_token),
        "model_layers": model.encoder.sizes.n_layers,
        "input_files": [path.name for path in source.paths[:100]],
        "input_fingerprint": source.fingerprint,
        "input_rows": source.n_rows,
        **({"input_columns": columns} if columns else {}),
        **({"input_numbers": numbers} if numbers else {}),
    }


@each_notice_once()
def run_jobs(
    models: Models,
    jobs_of: Callable[[str, Model], Sequence[Job]],
    source: Source,
    output: Output | None,
) -> list[Result]:
    """Do each model's jobs in turn. Every model is loaded and checked before any of them runs.

    Once something has been written, a model that fails does not stop the others.
    """
    claim_thread_pools()
    jobs = _planned(models, jobs_of, source)
    runs = [job.shards for each in jobs.values() for job in each if job.shards]
    if output:
        output.check(runs)
    stored = [footer for run in runs if output for footer in output.footers(run)[:1]]
    results, failures = [], []
    for name in models.names:
        try:
            with models.loaded(name) as executor:
                for job in jobs[name]:
                    result = _do(name, job, executor, source, output, stored)
                    report = replace(result.report, model_kind=executor.model.encoder.objective)
                    results.append(replace(result, report=report))
        except FastclozeError as error:
            if len(models.names) == 1 or not (output and output.is_claimed):
                raise
            log.warning(f"{error} The run goes on with the other models.")
            failures.append(str(error))
    advise({status for result in results for status in result.report.statuses})
    if failures:
        raise ResumableError(" ".join(failures), "Mend that, or leave the model out.")
    return results


def _planned(
    models: Models, jobs_of: Callable[[str, Model], Sequence[Job]], source: Source
) -> dict[str, list[Job]]:
    """Load each model, and refuse the options that do not suit it."""
    jobs: dict[str, list[Job]] = {}
    first_named: dict[tuple[str, str], str] = {}
    for name in models.names:
        with models.loaded(name) as executor:
            model, precision = executor.model, executor.config.precision
            if precision:
                model.source.require_precision(model.bundle, precision)
            jobs[name] = [_in_precision(job, precision) for job in jobs_of(name, model)]
            for task in (job.task for job in jobs[name]):
                task.outputs(model.encoder.sizes)
                next(task.slices(source.no_rows(), model.encoder))
            weights = model.bundle.fingerprint, executor.setup.precision.name
        if (other := first_named.setdefault(weights, name)) != name:
            log.warning(
                f"{name} has the same weights as {other}, so they will give the same scores. Check "
                "their names and revisions."
            )
    return jobs


def _in_precision(job: Job, precision: str | None) -> Job:
    if not job.shards:
        return job
    identity = job.shards.identity | {"precision": precision or ANY}
    return replace(job, shards=replace(job.shards, identity=identity))


def _do(
    name: str,
    job: Job,
    executor: Executor,
    source: Source,
    output: Output | None,
    stored: list[Footer],
) -> Result:
    """Do one job. `stored` has a footer of each run that the output held at the start."""
    task, model = job.task, executor.model
    executor.introduce(model.start_token(bos=task.options.has_start_token))
    if not (output and job.shards):
        dated = replace(job, task=_dated(task, model, [])[0])
        return Result(name, job, *_collect(dated, executor, source))
    if not output.is_finished(job.shards):
        begun_in = _precision_to_keep(model, [*output.footers(job.shards)[:1], *stored])
        executor.prepare(task, source, begun_in)
        output.claim()  # This looks again, since another run may have added shards meanwhile.
    kept = output.footers(job.shards)
    if output.is_finished(job.shards):
        report = _report(kept, source.n_rows, 0, kept[0]["device"], kept[0]["precision"])
        return Result(name, job, _resumed(report, kept))
    if job.announcement:
        log.info(job.announcement)
    started, n_done = time.perf_counter(), count_rows(kept)
    task, date = _dated(task, model, kept)
    footer = job.shards.identity | executor.how_computed(task) | date
    _warn_of_other_int8(output, kept, footer)
    with explained(output.path):
        device, size = executor.setup.device, output.writing.shard_rows
        size = size or choose_shard_rows(task, source, model.encoder, device)
    with (
        output.adding_to(job.shards, footer, size) as writer,
        progress_bar(source.n_rows, n_done, show=executor.shows_progress) as advance,
    ):
        if n_done:
            log.info(f"Resuming: {n_done:,} of {source.n_rows:,} rows are already done.")
        stages = executor.fill(writer, task, source, advance)
    seconds, footers = time.perf_counter() - started, output.footers(job.shards)
    report = _report(footers, source.n_rows, seconds, executor.place, footer["precision"])
    return Result(name, job, _resumed(replace(report, stage_seconds=stages), kept))


def _dated(task: Task, model: Model, kept: list[Footer]) -> tuple[Task, Footer]:
    """If the chat template writes the date, give the task that of its shards, or else today's."""
    options, chat = task.options, model.encoder.special.chat
    if not (
        isinstance(options, PromptOptions)
        and options.chat
        and chat
        and "strftime_now" in chat["template"]
    ):
        return task, {}
    date = kept[0]["chat_date"] if kept else datetime.now().isoformat(timespec="seconds")
    log.info(f"This model's chat template writes the date into each prompt. It is {date[:10]}.")
    return replace(task, options=replace(options, chat_date=date)), {"chat_date": date}


def _collect(job: Job, executor: Executor, source: Source) -> tuple[Report, pa.Table]:
    """Run in this process, and keep the rows in memory."""
    if executor.config.workers:
        raise OptionError(Option("workers"), f"write their own shards, so they need {OUT}.")
    task, room, counts = job.task, job.max_kept_bytes, list[Footer]()

    def keep(table: pa.Table, ends_shard: bool) -> None:
        nonlocal room
        counts.append(
            {"statuses": count_values(table["status"]), "notes": count_values(table["note"])}
        )
        if room > 0:
            tables.append(with_shared_texts(periods_as_text(table)))
            room -= table.nbytes

    executor.prepare(task, source)
    started, tables, encoder = time.perf_counter(), list[pa.Table](), executor.model.encoder
    with explained(None), progress_bar(source.n_rows, 0, show=executor.shows_progress) as advance:
        size = choose_shard_rows(task, source, encoder, executor.setup.device)
        every = blocks(source, size, limits=encoder.limits)
        executor.compute(every, task, keep, advance)
    table, seconds = pa.concat_tables(tables), time.perf_counter() - started
    precision = executor.setup.precision.name
    return _report(counts, source.n_rows, seconds, executor.place, precision), table


def _report(
    footers: list[Footer], n_rows: int, seconds: float, device: str, precision: str
) -> Report:
    statuses, notes = total(footers, "statuses"), total(footers, "notes")
    return Report(n_rows, 0, seconds, device, precision, statuses, notes)


def _resumed(report: Report, kept: list[Footer]) -> Report:
    n_outputs = total(kept, "statuses").total()
    return replace(report, resumed_rows=count_rows(kept), resumed_outputs=n_outputs)


def _precision_to_keep(model: Model, stored: list[Footer]) -> str | None:
    """Return the precision in which a model must add to an output, if there is one.

    That is the precision of its own rows there. If it has none, it is one that was chosen for
    another model, as by a flag that is now left out. Another model's default binds it to nothing.
    """
    its_own = [run for run in stored if run["model_fingerprint"] == model.bundle.fingerprint]
    chosen = [run for run in stored if not run.get("precision_is_default")]
    return next((str(run["precision"]) for run in its_own + chosen), None)


def _warn_of_other_int8(output: Output, kept: list[Footer], footer: Footer) -> None:
    if footer["precision"] != "int8":
        return
    if any(shard["weights_checksum"] != footer["weights_checksum"] for shard in kept):
        difference = "with other int8 weights, from another calibration"
    elif any(("kernels" in shard) != ("kernels" in footer) for shard in kept):
        had = "without" if "kernels" in footer else "with"
        difference = f"{had} the compiled kernels, which round int8 in another way"
    else:
        return
    log.warning(
        f"{output.path} was begun {difference}. Both are close to fp32, but equal rows may differ "
        f"between the old shards and the new. Add {OVERWRITE} to compute all rows alike."
    )
