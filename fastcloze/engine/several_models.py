"""Run with several models in turn: for a study, or for one table with a `model` column."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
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
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import OUT, OVERWRITE, FastclozeError, each_notice_once, log, option
from fastcloze.options import Writing
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import (
    INCOMPLETE,
    MODEL,
    Footer,
    disagreement,
    first_footers,
    holds_another_run,
    model_partitions,
    partition_of,
    provenance,
    shard_paths,
)
from fastcloze.tables.read.source import Source
from fastcloze.tables.write import single
from fastcloze.tables.write.shards import claim, mark_unfinished

T = TypeVar("T")
Load = Callable[[], Executor]
Loaders = Mapping[str, Load]  # By the name that the `model` column is to have.


def in_turn(executors: Iterable[tuple[str, Executor]]) -> Iterator[tuple[str, Executor]]:
    """Yield each named model, and close it before the next, so that one is on the device."""
    for name, executor in executors:
        with closing(executor):
            yield name, executor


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


@each_notice_once()
def run_several(loaders: Loaders, task: Task, source: Source, output: Output) -> "Several":
    """Do as `job.run` does with each model. A failure is an error if the rows are to be written."""
    claim_thread_pools()
    task = task.for_several_models()
    several = Several(dict(loaders), task, source := task.prepared(source))
    several.check_every_model()
    if not several.loaders or (several.failures and output.path and output.writing.overwrite):
        raise FastclozeError(f"{several.complaint} Nothing has been run or changed.")
    if several.failures:
        log.warning(f"{several.complaint} The run goes on with the other models.")
    if output.path is None:
        several.collect()
    else:
        with explained(output.path):
            refuse_to_replace_input(output.path, source)
            several.write(output.path, output.writing)
    return several


class Several:
    """A run with several models, and what they gave. One that fails loses no other's rows."""

    def __init__(self, loaders: dict[str, Load], task: Task, source: Source) -> None:
        self.loaders, self.task, self.source = loaders, task, source
        self.table = pa.table({})
        self.reports: dict[str, Report] = {}
        self.failures: dict[str, FastclozeError] = {}

    @property
    def complaint(self) -> str:
        return " ".join(f"{name} failed: {error.message}" for name, error in self.failures.items())

    def check_every_model(self) -> None:
        """Refuse options that any model lacks, and leave out the models that do not load.

        None is kept, so that a hundred checkpoints take no more memory than one.
        """
        first_named: dict[tuple[str, str], str] = {}
        lenses = set()
        for name in list(self.loaders):
            try:
                executor = self.loaders[name]()
            except FastclozeError as error:
                self.failures[name] = error
                del self.loaders[name]
                continue
            try:
                self.task.check(self.source, executor.model.encoder)
            except FastclozeError as error:
                cause = f"because of {name}: {error.message}"
                raise FastclozeError(f"No model was run, {cause}") from error
            lenses.add(self.task.outputs(executor.model.encoder.sizes).lens)
            if len(lenses) > 1:
                raise FastclozeError(
                    f"{option('lens')} gives {name} other columns than the models before it, since "
                    "it has another number of layers. List the layers by number, or run it by "
                    "itself."
                )
            weights = executor.model.bundle.fingerprint, executor.setup.precision.name
            if (other := first_named.setdefault(weights, name)) != name:
                log.warning(
                    f"{name} has the same weights as {other}, so they will give the same scores. "
                    "Check their names and revisions."
                )

    def collect(self) -> None:
        if not (done := self._with_each(lambda _, job: job.collect())):
            raise FastclozeError(self.complaint)
        self.table = pa.concat_tables(_named(rows, name) for name, (rows, _) in done.items())
        self.reports = {name: report for name, (_, report) in done.items()}

    def write(self, out: AnyPath, writing: Writing) -> None:
        """Fill a partition for each model, and make one file of them if `out` names a file."""
        is_one_file = single.is_single_file(out)
        if is_one_file and out.exists() and not writing.overwrite:
            return self._report_finished_file(out, writing)
        folder = single.staging_folder(out) if is_one_file else out
        partitions = {name: partition_of(folder, name) for name in self.loaders}
        self._require_only_ours(folder, writing)
        if writing.overwrite:  # A fault of the device must show before anything is removed.
            with closing(next(iter(self.loaders.values()))()) as first:
                first.prepare(self.task, self.source)
        with claim(folder):  # An error leaves it marked as unfinished.
            self._fill(folder, partitions, writing)
            if self.failures:
                kept = f" The other models' scores are kept in {folder}." if self.reports else ""
                raise FastclozeError(
                    f"{self.complaint}{kept} Mend that or leave the model out, and run again "
                    f"without {OVERWRITE}."
                )
        if is_one_file:
            _merge(out, partitions, writing)

    def _fill(self, folder: AnyPath, partitions: dict[str, AnyPath], writing: Writing) -> None:
        """Old scores all go before any new one is written, so a run that is stopped can resume."""
        for old in model_partitions(folder).values():
            if writing.overwrite or not shard_paths(old):
                (old / INCOMPLETE).unlink(missing_ok=True)
                single.remove_shards(old)
        for partition in partitions.values():
            if not shard_paths(partition):
                mark_unfinished(partition)  # A reader that looks only there must meet a mark too.
        resuming = replace(writing, overwrite=False)
        self.reports = self._with_each(lambda name, job: job.write_to(partitions[name], resuming))

    def _with_each(self, work: Callable[[str, Job], T]) -> dict[str, T]:
        """Give the results of the models that did not fail."""
        results = {}
        for name, executor in in_turn((name, load()) for name, load in self.loaders.items()):
            job = Job(executor, self.task, self.source)
            executor.introduce(job.start_token)
            try:
                results[name] = work(name, job)
            except FastclozeError as error:
                self.failures[name] = error
                log.warning(f"{name} failed: {error.message}")
        return results

    def _report_finished_file(self, out: AnyPath, writing: Writing) -> None:
        """The file must hold this very run. Any other file needs `overwrite`."""
        run = _of_all(self._with_each(lambda _, job: job.provenance()))
        footer = single.finished_already(out, run, writing)
        if self.failures or not footer:
            raise FastclozeError(self.complaint)
        stored, n_rows = footer["models"], self.source.n_rows

        def report(name: str, job: Job) -> Report:
            job.require_same_rules(out, [stored[name]], job.provenance())
            return job.report([stored[name]], n_rows)

        self.reports = self._with_each(report)
        if self.failures:
            raise FastclozeError(self.complaint)
        if single.staging_folder(out).is_dir():  # The run was killed while it removed its shards.
            with single.emptied(out):
                pass

    def _require_only_ours(self, folder: AnyPath, writing: Writing) -> None:
        """Refuse a folder with anything else in it, which would be read as part of the table."""
        if folder.is_file():
            raise FastclozeError(f"{folder} is a file. Choose another {OUT}.")
        partitions = model_partitions(folder)
        present: list[AnyPath] = [*folder.glob("[!.]*")]
        if foreign := [p for p in present if p.name != INCOMPLETE and p not in partitions.values()]:
            raise FastclozeError(
                f"{folder} holds {foreign[0].name}, which is no part of a run with "
                f"{option('models')}. Choose another {OUT}."
            )
        if writing.overwrite:
            return
        stored = [run for path in partitions.values() for run in first_footers(path)]
        if fault := disagreement([*stored, describe_work(self.task, self.source)]):
            raise holds_another_run(folder, fault)
        named = {*self.loaders, *self.failures}
        if others := [n for n, path in partitions.items() if n not in named and shard_paths(path)]:
            raise FastclozeError(
                f"{folder} also holds scores of {others[0]}. Name it in {option('models')} to keep "
                f"them, or remove {partitions[others[0]]}."
            )


def _merge(out: AnyPath, partitions: dict[str, AnyPath], writing: Writing) -> None:
    footers = {name: single.merged_footer(provenance(path)) for name, path in partitions.items()}
    totals = {key: dict(single.total([*footers.values()], key)) for key in ("statuses", "notes")}
    groups = {name: single.row_groups(shard_paths(path)) for name, path in partitions.items()}
    tables = (_named(table, name) for name in groups for table in groups[name])
    with single.emptied(out):
        single.write_file(out, tables, _of_all(footers) | totals, writing)


def _of_all(footers: dict[str, Footer]) -> Footer:
    """Make one footer of what the models' footers share. It holds each of them under `models`."""
    first, *others = every = list(footers.values())
    shared = {key: first[key] for key in first if all(f.get(key) == first[key] for f in others)}
    listed = {key: ",".join(str(f[key]) for f in every) for key in ("model", "precision")}
    identity = ",".join(f"{name}={footer['model_fingerprint']}" for name, footer in footers.items())
    return shared | listed | {"model_fingerprint": identity, "models": footers}


def _named(table: pa.Table, model: str) -> pa.Table:
    return table.append_column(MODEL, pa.repeat(model, len(table)))
