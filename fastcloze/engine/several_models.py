"""Run one task with several models, one after another, into one table with a `model` column."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from fastcloze.engine.job import Job, Report, describe_work, explained, refuse_to_replace_input
from fastcloze.engine.options import Writing
from fastcloze.errors import FastclozeError, log, option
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


def model_names(given: Sequence[str]) -> list[str]:
    """Each may list several, with commas, unless it is the name of a folder."""
    parts = ([name] if Path(name).is_dir() else name.split(",") for name in map(str, given))
    names = [name.strip() for listed in parts for name in listed]
    if not all(names) or len(set(map(str.casefold, names))) < len(names):
        raise FastclozeError(
            f"{option('models')} needs different names, as in A,B@REVISION, and none empty."
        )
    return names


def name_and_revision(name: str) -> tuple[str, str | None]:
    model, at, revision = name.rpartition("@")
    return (model, revision) if at and not Path(name).is_dir() else (name, None)


@dataclass(frozen=True)
class SeveralModels:
    names: list[str]
    load: Callable[[str, str | None], Any]  # Makes an Engine from a model and a revision.
    task: Any
    source: Source

    def __post_init__(self) -> None:
        if getattr(self.task, "layers", None):
            raise FastclozeError(
                f"{option('layers')} gives each model other columns, so it needs one "
                f"{option('model')}."
            )

    def collect(self) -> tuple[pa.Table, list[Report]]:
        """A model that fails draws a warning, because an error would lose the others' rows."""
        done, failures = self._with_each(lambda engine, task, _: engine.collect(task, self.source))
        if not done:
            raise FastclozeError(_failed(failures))
        if failures:
            log.warning(f"{_failed(failures)} The table has only the other models.")
        tables = [_named(table, name) for name, (table, _) in done.items()]
        return pa.concat_tables(tables), [report for _, report in done.values()]

    def write(self, out: AnyPath, writing: Writing) -> list[Report]:
        """Fill a partition for each model, and make one file of them if `out` names a file."""
        with explained(out):
            refuse_to_replace_input(out, self.source)
            is_single = single.is_single_file(out)
            if is_single and (reports := self._finished_already(out, writing)):
                return reports
            folder = single.staging_folder(out) if is_single else out
            self._require_only_ours(folder, writing)
            with claim(folder):
                done, failures = self._fill(folder, writing)
            if failures:
                kept = f"The other models' scores are kept in {folder}. " * bool(done)
                raise FastclozeError(
                    f"{_failed(failures)} {kept}Mend that or leave the model out, and run again "
                    f"without {option('overwrite', True)}."
                )
            if is_single:
                self._merge(out, folder, writing)
        return list(done.values())

    def _fill(
        self, folder: AnyPath, writing: Writing
    ) -> tuple[dict[str, Report], dict[str, FastclozeError]]:
        def write(engine: Any, task: Any, name: str) -> Report:
            return engine.write(task, self.source, partition_of(folder, name), **vars(writing))

        for name in self.names:  # A reader that looks only into partitions must meet a mark too.
            if not shard_paths(partition_of(folder, name)):
                mark_unfinished(partition_of(folder, name))
        done, failures = self._with_each(write)
        for name, partition in model_partitions(folder).items():
            if not shard_paths(partition) or not (failures or name in self.names):
                with suppress(FileNotFoundError):
                    (partition / INCOMPLETE).unlink()
                single.remove_shards(partition)
        if fault := disagreement(_stored_runs(folder)):  # This leaves the folder marked unfinished.
            raise FastclozeError(
                f"{_failed(failures)} So {folder} now holds old scores beside new ones, which "
                f"differ in: {fault}. Mend that or leave the model out, and add "
                f"{option('overwrite', True)}."
            )
        return done, failures

    def _with_each(
        self, run: Callable[[Any, Any, str], T]
    ) -> tuple[dict[str, T], dict[str, FastclozeError]]:
        done, failures = {}, {}
        for name in self.names:
            try:
                engine = self.load(*name_and_revision(name))
                try:
                    done[name] = run(engine, replace(self.task, among_models=True), name)
                finally:
                    engine.unload()
            except FastclozeError as error:
                failures[name] = error
                if name != self.names[-1]:
                    log.warning(f"{name} failed, and the run goes on: {error.message}")
        return done, failures

    def _finished_already(self, out: AnyPath, writing: Writing) -> list[Report]:
        """Give the reports of a file that holds this very run. Any other file needs `overwrite`."""
        if writing.overwrite or not out.exists():
            return []
        jobs: dict[str, Job] = self._with_each(
            lambda engine, task, _: engine.job(task, self.source)
        )[0]
        if len(jobs) < len(self.names):
            raise FastclozeError(
                f"{out} already exists. Add {option('overwrite', True)} to replace it."
            )
        run = _of_all({name: job.provenance() for name, job in jobs.items()})
        footer = single.finished_already(out, run, overwrite=False, escape=writing.escape)
        if single.staging_folder(out).is_dir():  # The run was killed while it removed its shards.
            with single.emptied(out):
                pass
        own = footer["models"] if footer else {}
        return [jobs[name].report([own[name]], self.source.n_rows) for name in own]

    def _require_only_ours(self, folder: AnyPath, writing: Writing) -> None:
        """Whatever else lay in the folder would be read as part of the table."""
        if folder.is_file():
            raise FastclozeError(f"{folder} is a file. Choose another {option('out')}.")
        partitions = model_partitions(folder)
        present: list[AnyPath] = [*folder.glob("[!.]*")]
        if foreign := [p for p in present if p.name != INCOMPLETE and p not in partitions.values()]:
            raise FastclozeError(
                f"{folder} holds {foreign[0].name}, which is no part of a run with "
                f"{option('models')}. Choose another {option('out')}."
            )
        asked = describe_work(replace(self.task, among_models=True), self.source)
        if not writing.overwrite and (fault := disagreement([*_stored_runs(folder), asked])):
            raise FastclozeError(
                f"{folder} holds a run that differs in: {fault}. Match it to resume, choose "
                f"another {option('out')}, or add {option('overwrite', True)} to replace it."
            )
        others = [
            name for name in partitions if name not in self.names and shard_paths(partitions[name])
        ]
        if others and not writing.overwrite:
            raise FastclozeError(
                f"{folder} also holds scores of {others[0]}. Name it in {option('models')} to keep "
                f"them, or remove {partitions[others[0]]}."
            )

    def _merge(self, out: AnyPath, folder: AnyPath, writing: Writing) -> None:
        partitions = {name: partition_of(folder, name) for name in self.names}
        footers = {
            name: single.merged_footer(provenance(path)) for name, path in partitions.items()
        }
        totals = {
            key: dict(single.total([*footers.values()], key)) for key in ("statuses", "notes")
        }

        def tables() -> Iterator[pa.Table]:
            for name, path in partitions.items():
                yield from (_named(table, name) for table in single.row_groups(shard_paths(path)))

        with single.emptied(out):
            single.write_file(out, tables(), _of_all(footers) | totals, escape=writing.escape)


def _stored_runs(folder: AnyPath) -> list[Footer]:
    return [run for path in model_partitions(folder).values() for run in first_footers(path)]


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


def _failed(failures: dict[str, FastclozeError]) -> str:
    return " ".join(f"{name} failed: {error.message}" for name, error in failures.items())
