"""Run with several models in turn: for a study, or for one table with a `model` column."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from fastcloze.engine.checks.forks import claim_thread_pools
from fastcloze.engine.executor import Executor
from fastcloze.engine.job import (
    Job,
    Output,
    Report,
    describe_work,
    explained,
    refuse_to_replace_input,
)
from fastcloze.engine.loading import load_executor
from fastcloze.engine.options import EngineConfig, Writing
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import FastclozeError, each_notice_once, log, option
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import (
    INCOMPLETE,
    MODEL,
    Footer,
    disagreement,
    first_footers,
    model_partitions,
    partition_of,
    provenance,
    shard_paths,
)
from fastcloze.tables.read.source import Source
from fastcloze.tables.write import single
from fastcloze.tables.write.shards import claim, mark_unfinished

T = TypeVar("T")
Loaders = Mapping[str, Callable[[], Executor]]  # By the name that the `model` column is to have.


def in_turn(
    executors: Iterable[tuple[str, Executor]], work: Callable[[str, Executor], T]
) -> dict[str, T]:
    """Do some work with each named model. Only one is on the device at a time."""
    results = {}
    for name, executor in executors:
        with closing(executor):
            results[name] = work(name, executor)
    return results


def model_names(given: Sequence[str]) -> list[str]:
    """Split each at its commas, unless it is the name of a folder."""
    parts = ([name] if Path(name).is_dir() else name.split(",") for name in given)
    return [name.strip() for listed in parts for name in listed]


def loaders_by_name(given: Sequence[str], config: EngineConfig, progress: bool) -> Loaders:
    require_distinct(names := model_names(given))
    return {name: partial(load_executor, name, config, progress) for name in names}


def require_distinct(names: Sequence[str]) -> None:
    if not all(names) or len(set(map(str.casefold, names))) < len(names):
        raise FastclozeError(
            f"{option('models')} needs different names, as in A,B@REVISION, and none empty."
        )


@dataclass
class Outcome:
    """What several models gave. One that fails does not lose the rows of the others."""

    table: pa.Table = field(default_factory=lambda: pa.table({}))
    reports: dict[str, Report] = field(default_factory=dict)
    failures: dict[str, FastclozeError] = field(default_factory=dict)

    @property
    def complaint(self) -> str:
        return " ".join(f"{name} failed: {error.message}" for name, error in self.failures.items())


@each_notice_once()
def run_several(loaders: Loaders, task: Task, source: Source, output: Output) -> Outcome:
    """Do as `job.run` does with each model. A failure is an error if the rows are to be written."""
    claim_thread_pools()
    task, outcome = task.for_several_models(), Outcome()
    source = task.prepared(source)
    usable = _check_every_model(loaders, task, source, outcome)
    if not usable or (outcome.failures and output.path and output.writing.overwrite):
        raise FastclozeError(f"{outcome.complaint} Nothing has been run or changed.")
    if outcome.failures:
        log.warning(f"{outcome.complaint} The run goes on with the other models.")
    several = _Several(usable, task, source, outcome)
    if output.path is None:
        several.collect()
    else:
        with explained(output.path):
            refuse_to_replace_input(output.path, source)
            several.write(output.path, output.writing)
    return outcome


def _check_every_model(loaders: Loaders, task: Task, source: Source, outcome: Outcome) -> Loaders:
    """Refuse options that any model lacks, and give the models that load.

    None is kept, so that a hundred checkpoints take no more memory than one.
    """
    first_named: dict[tuple[str, str], str] = {}
    lenses = set()
    for name, load in loaders.items():
        try:
            executor = load()
        except FastclozeError as error:
            outcome.failures[name] = error
            continue
        try:
            task.check(source, executor.model.encoder)
        except FastclozeError as error:
            raise FastclozeError(f"No model was run, because of {name}: {error.message}") from error
        lenses.add(task.outputs(executor.model.encoder.sizes).lens)
        if len(lenses) > 1:
            raise FastclozeError(
                f"{option('lens')} gives {name} other columns than the models before it, since it "
                "has another number of layers. List the layers by number, or run it by itself."
            )
        weights = executor.model.bundle.fingerprint, executor.setup.precision.name
        if (other := first_named.setdefault(weights, name)) != name:
            log.warning(
                f"{name} has the same weights as {other}, so they will give the same scores. "
                "Check their names and revisions."
            )
    return {name: load for name, load in loaders.items() if name not in outcome.failures}


@dataclass(frozen=True)
class _Several:
    loaders: Loaders
    task: Task
    source: Source
    outcome: Outcome

    def collect(self) -> None:
        done = self._with_each(lambda _, job: job.collect())
        if not done:
            raise FastclozeError(self.outcome.complaint)
        self.outcome.table = pa.concat_tables(_named(rows, n) for n, (rows, _) in done.items())
        self.outcome.reports = {name: report for name, (_, report) in done.items()}

    def write(self, out: AnyPath, writing: Writing) -> None:
        """Fill a partition for each model, and make one file of them if `out` names a file."""
        is_one_file = single.is_single_file(out)
        if is_one_file and out.exists() and not writing.overwrite:
            self._report_finished_file(out, writing)
            return
        folder = single.staging_folder(out) if is_one_file else out
        self._require_only_ours(folder, writing)
        if writing.overwrite:  # A fault of the device must show before anything is removed.
            with closing(next(iter(self.loaders.values()))()) as first:
                first.prepare(self.task, self.source)
        with claim(folder):  # An error leaves it marked as unfinished.
            self._fill(folder, writing)
            if self.outcome.failures:
                kept = (
                    f" The other models' scores are kept in {folder}."
                    if self.outcome.reports
                    else ""
                )
                raise FastclozeError(
                    f"{self.outcome.complaint}{kept} Mend that or leave the model out, and run "
                    f"again without {option('overwrite', True)}."
                )
        if is_one_file:
            self._merge(out, folder, writing)

    def _fill(self, folder: AnyPath, writing: Writing) -> None:
        """Old scores all go before any new one is written, so a run that is stopped can resume."""
        for partition in model_partitions(folder).values():
            if writing.overwrite or not shard_paths(partition):
                _remove(partition)
        partitions = {name: partition_of(folder, name) for name in self.loaders}
        for (
            partition
        ) in partitions.values():  # A reader that looks only there must meet a mark too.
            if not shard_paths(partition):
                mark_unfinished(partition)
        resuming = replace(writing, overwrite=False)
        self.outcome.reports = self._with_each(
            lambda name, job: job.write_to(partitions[name], resuming)
        )

    def _with_each(self, work: Callable[[str, Job], T]) -> dict[str, T]:
        """Give the results of the models that did not fail."""

        def attempt(name: str, executor: Executor) -> T | None:
            job = Job(executor, self.task, self.source)
            executor.introduce(job.start_token)
            try:
                return work(name, job)
            except FastclozeError as error:
                self.outcome.failures[name] = error
                log.warning(f"{name} failed: {error.message}")
                return None

        results = in_turn(((name, load()) for name, load in self.loaders.items()), attempt)
        return {name: result for name, result in results.items() if result is not None}

    def _report_finished_file(self, out: AnyPath, writing: Writing) -> None:
        """The file must hold this very run. Any other file needs `overwrite`."""
        run = _of_all(self._with_each(lambda _, job: job.provenance()))
        footer = single.finished_already(out, run, overwrite=False, escape=writing.escape)
        if self.outcome.failures or not footer:
            raise FastclozeError(self.outcome.complaint)
        stored, n_rows = footer["models"], self.source.n_rows

        def report(name: str, job: Job) -> Report:
            job.require_same_rules(out, [stored[name]], job.provenance())
            return job.report([stored[name]], n_rows)

        self.outcome.reports = self._with_each(report)
        if self.outcome.failures:
            raise FastclozeError(self.outcome.complaint)
        if single.staging_folder(out).is_dir():  # The run was killed while it removed its shards.
            with single.emptied(out):
                pass

    def _require_only_ours(self, folder: AnyPath, writing: Writing) -> None:
        """Refuse a folder with anything else in it, which would be read as part of the table."""
        if folder.is_file():
            raise FastclozeError(f"{folder} is a file. Choose another {option('out')}.")
        partitions = model_partitions(folder)
        present: list[AnyPath] = [*folder.glob("[!.]*")]
        if foreign := [p for p in present if p.name != INCOMPLETE and p not in partitions.values()]:
            raise FastclozeError(
                f"{folder} holds {foreign[0].name}, which is no part of a run with "
                f"{option('models')}. Choose another {option('out')}."
            )
        if writing.overwrite:
            return
        stored = [run for path in partitions.values() for run in first_footers(path)]
        if fault := disagreement([*stored, describe_work(self.task, self.source)]):
            raise FastclozeError(
                f"{folder} holds a run that differs in: {fault}. Match it to resume, choose "
                f"another {option('out')}, or add {option('overwrite', True)} to replace it."
            )
        named = {*self.loaders, *self.outcome.failures}
        if others := [n for n, path in partitions.items() if n not in named and shard_paths(path)]:
            raise FastclozeError(
                f"{folder} also holds scores of {others[0]}. Name it in {option('models')} to keep "
                f"them, or remove {partitions[others[0]]}."
            )

    def _merge(self, out: AnyPath, folder: AnyPath, writing: Writing) -> None:
        partitions = {name: partition_of(folder, name) for name in self.loaders}
        footers = {name: single.merged_footer(provenance(p)) for name, p in partitions.items()}
        totals = {
            key: dict(single.total([*footers.values()], key)) for key in ("statuses", "notes")
        }

        def tables() -> Iterator[pa.Table]:
            for name, path in partitions.items():
                yield from (_named(table, name) for table in single.row_groups(shard_paths(path)))

        with single.emptied(out):
            single.write_file(out, tables(), _of_all(footers) | totals, escape=writing.escape)


def _remove(partition: AnyPath) -> None:
    with suppress(FileNotFoundError):
        (partition / INCOMPLETE).unlink()
    single.remove_shards(partition)


def _of_all(footers: dict[str, Footer]) -> Footer:
    """Make one footer of what the models' footers share. It holds each of them under `models`."""
    first = next(iter(footers.values()))
    shared = {
        key: value
        for key, value in first.items()
        if all(f.get(key) == value for f in footers.values())
    }
    listed = {
        key: ",".join(str(f[key]) for f in footers.values()) for key in ("model", "precision")
    }
    identity = ",".join(f"{name}={footer['model_fingerprint']}" for name, footer in footers.items())
    return shared | listed | {"model_fingerprint": identity, "models": footers}


def _named(table: pa.Table, model: str) -> pa.Table:
    return table.append_column(MODEL, pa.repeat(model, len(table)))
