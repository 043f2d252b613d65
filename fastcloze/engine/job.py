"""`run` is the one way to run a task. It resumes what is there, and records how it was made."""

import json
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from fastcloze.engine import stored_runs
from fastcloze.engine.checks.forks import claim_thread_pools
from fastcloze.engine.executor import Executor
from fastcloze.engine.pipeline import Advance
from fastcloze.engine.tasks.base import Task, result_bytes
from fastcloze.errors import OUT, RESUME, FastclozeError, first_line, log, option
from fastcloze.files import system_problem
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs
from fastcloze.options import Writing
from fastcloze.paths import AnyPath, is_same_file
from fastcloze.progress import progress_bar
from fastcloze.runtime.device import Device, Gpu
from fastcloze.runtime.self_check import needs_self_check
from fastcloze.tables.footer import FORMAT_VERSION, Footer, shard_name
from fastcloze.tables.portable import periods_as_text
from fastcloze.tables.read.listing import would_list
from fastcloze.tables.read.source import Source, blocks
from fastcloze.tables.write import single
from fastcloze.tables.write.shards import Shards, count_values
from fastcloze.version import __version__

_SHARD_RESULT_BYTES = 256 << 20
_SHORT_ROW_TOKENS = 16  # What the CPU's usual shard size is made for.


@dataclass(frozen=True)
class Output:
    """Where a run's rows go: a folder of shards, one file, or with no `path` memory."""

    path: AnyPath | None = None
    writing: Writing = field(default_factory=Writing)

    @property
    def is_parquet(self) -> bool:
        """Whether the rows go to shards or a parquet file, where numbers in text stay text."""
        return self.path is not None and self.path.suffix.lower() not in {".csv", ".tsv"}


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


def run(executor: Executor, task: Task, source: Source, output: Output) -> tuple[pa.Table, Report]:
    """Run a task on the rows of `source`. The table is empty if the rows were written."""
    job = plan_job(executor, task, source)
    if output.path is None:
        return job.collect()
    return pa.table({}), job.write_to(output.path, output.writing)


def plan_job(executor: Executor, task: Task, source: Source) -> "Job":
    """Check the input, and refuse options that do not suit the model. Nothing is run yet."""
    claim_thread_pools()
    job = Job(executor, task, task.prepared(source))
    task.check(job.source, executor.model.encoder)
    executor.introduce(job.start_token)
    return job


@dataclass(frozen=True)
class Job:
    """One task on one input."""

    executor: Executor
    task: Task
    source: Source

    def collect(self) -> tuple[pa.Table, Report]:
        """Run in this process, and keep the output in memory."""
        if self.executor.model.config.workers:
            raise FastclozeError(f"{option('workers')} write their own shards, so they need {OUT}.")
        self.executor.prepare(self.task, self.source)
        started, tables = time.perf_counter(), list[pa.Table]()
        with explained(None), self._progress(0) as advance:
            shard_rows = self.shard_rows(self.executor.setup.device)
            every = blocks(self.source, shard_rows, limits=self.executor.model.encoder.limits)
            self.executor.compute(every, self.task, lambda table, _: tables.append(table), advance)
        table = periods_as_text(pa.concat_tables(tables))
        counts = {"statuses": count_values(table["status"]), "notes": count_values(table["note"])}
        return table, self.report([counts], 0, started)

    def write_to(self, out: AnyPath, writing: Writing) -> Report:
        """Run into a folder of shards or one file, and resume whatever is there."""
        with explained(out):
            is_one_file = single.is_single_file(out)
            refuse_to_replace_input(out, self.source)
        self.executor.prepare(self.task, self.source)
        with explained(out):
            job = self if writing.overwrite else self._as_begun(out)
            if is_one_file:
                return job._write_file(out, writing)
            return job._write_shards(out, out, writing)[1]

    def _as_begun(self, out: AnyPath) -> "Job":
        """Give the job whose columns are those of the shards that `out` already has."""
        task, source = stored_runs.as_begun(out, self.task, self.source, self.provenance())
        return replace(self, task=task, source=source)

    def _write_file(self, out: AnyPath, writing: Writing) -> Report:
        """Write shards beside the file, so that it too can resume, and then merge them."""
        started, provenance = time.perf_counter(), self.provenance()
        if footer := single.finished_already(out, provenance, writing):
            self.require_same_rules(out, [footer], provenance)
            single.remove_leftovers(out, provenance)
            return self.report([footer], self.source.n_rows, started)
        shards, report = self._write_shards(out, single.staging_folder(out), writing)
        single.merge(out, shards.finished, writing)
        return replace(report, seconds=time.perf_counter() - started)

    def _write_shards(
        self, out: AnyPath, folder: AnyPath, writing: Writing
    ) -> tuple[Shards, Report]:
        """Have the executor compute the shards that `folder` lacks. Messages speak of `out`."""
        started, provenance, setup = time.perf_counter(), self.provenance(), self.executor.setup
        shard_rows = writing.shard_rows or self.shard_rows(setup.device)
        shards = Shards(folder, provenance, shard_rows, overwrite=writing.overwrite)
        stored, n_done, stages = list(shards.finished.values()), shards.finished_rows, {}
        self.require_same_rules(out, stored, provenance)
        if not shards.covers_every_row:
            weights = self.executor.model.weights_for(setup)
            stored_runs.warn_of_other_arithmetic(out, stored, provenance, weights)
        if not shards.is_complete:
            n_rows = self.source.n_rows
            with shards.writing() as writer, self._progress(n_done) as advance:
                if n_done:
                    log.info(f"Resuming: {n_done:,} of {n_rows:,} rows are already done.")
                stages = self.executor.fill(writer, self.task, self.source, advance)
        return shards, self.report(list(shards.finished.values()), n_done, started, stages)

    def require_same_rules(self, out: AnyPath, stored: list[Footer], provenance: Footer) -> None:
        model = self.executor.model
        stored_runs.require_same_rules(out, stored, provenance, model, self.task, self.source)

    @contextmanager
    def _progress(self, done: int) -> Iterator[Advance]:
        started, executor = time.monotonic(), self.executor
        with progress_bar(self.source.n_rows, done, show=executor.shows_progress) as advance_bar:

            def advance(rows: float) -> None:
                advance_bar(rows)
                if time.monotonic() - started > executor.model.encoder.limits.long_run_seconds:
                    executor.advise_a_faster_precision()

            yield advance

    @property
    def start_token(self) -> str | None:
        """Give the token that goes before each of the task's texts, if one does."""
        encoder = self.executor.model.encoder
        return encoder.written(encoder.special.before if self.task.view.bos else []) or None

    def shard_rows(self, device: Device) -> int:
        """Choose a shard's size. Where many rows share a context, it gets more, to fill batches."""
        encoder = self.executor.model.encoder
        outputs = self.task.outputs(encoder.sizes)
        usual = default_shard_rows(device, outputs, encoder.sizes)
        most = default_shard_rows(Gpu(), outputs, encoder.sizes)
        if usual >= min(most, self.source.n_rows):
            return usual
        with closing(blocks(self.source, most, limits=encoder.limits)) as read:
            sample = self.task.sample_of_shared_rows(next(read).table, usual)
        if sample is None:
            return usual
        output = next(self.task.slices(sample, encoder))
        n_tokens = sum(bucket.ids.size for bucket in output.bucket().buckets)
        sharing = _SHORT_ROW_TOKENS * len(output.rows) // n_tokens if n_tokens else 0
        return min(usual << (sharing.bit_length() - 1), most) if sharing >= 4 else usual

    def provenance(self) -> Footer:
        """Give what every shard's footer says of the run. docs/architecture.md lists the keys."""
        model, setup = self.executor.model, self.executor.setup
        checked = "passed" if model.config.self_check else "skipped"
        columns = self.source.columns_fingerprint
        return {
            "format_version": FORMAT_VERSION,
            "fastcloze_version": __version__,
            "rules": stored_runs.RULES,
            **describe_work(self.task, self.source),
            "model": model.bundle.model,
            "revision": model.bundle.revision,
            "model_fingerprint": model.bundle.fingerprint,
            "model_kind": model.encoder.objective,
            "start_token": self.start_token,
            "model_layers": model.encoder.sizes.n_layers,
            "precision": setup.precision.name,
            "weights_checksum": model.weights_for(setup).checksum,
            "device": str(setup.device),
            "self_check": checked if needs_self_check(setup) else "not_needed",
            "input_files": [path.name for path in self.source.paths[:100]],
            "input_rows": self.source.n_rows,
            **({"input_columns": columns} if columns else {}),
        } | self.executor.arithmetic

    def report(
        self,
        footers: list[Footer],
        resumed: int,
        started: float | None = None,
        stages: dict[str, float] | None = None,
    ) -> Report:
        return Report(
            rows=self.source.n_rows,
            resumed_rows=resumed,
            seconds=time.perf_counter() - started if started else 0,
            device=self.executor.place,
            precision=self.executor.setup.precision.name,
            statuses=single.total(footers, "statuses"),
            notes=single.total(footers, "notes"),
            stage_seconds=stages or {},
        )

    def write(
        self, out: AnyPath, *, shard_rows: int | None, overwrite: bool, escape: bool
    ) -> Report:
        """This is the released form of `write_to`, which `Engine.job` leads to."""
        writing = Writing(shard_rows=shard_rows, overwrite=overwrite, escape=escape)
        return self.write_to(out, writing)


def describe_work(task: Task, source: Source) -> Footer:
    """Give the part of a footer that is the same whichever model does the work."""
    options = json.loads(json.dumps(task.options(), default=int))
    return {"command": task.command, "options": options, "input_fingerprint": source.fingerprint}


def default_shard_rows(device: Device, outputs: Outputs, sizes: Sizes) -> int:
    """The device's default, or fewer where a row's results are large."""
    row_bytes = max(result_bytes(outputs, sizes), 1)
    return max(min(device.shard_rows, _SHARD_RESULT_BYTES // row_bytes), 1)


def refuse_to_replace_input(out: AnyPath, source: Source) -> None:
    named = option("out", out)
    for path in source.paths:
        if out.resolve() == path.resolve().parent or is_same_file(out, path):
            raise FastclozeError(f"{named} is, or holds, the input {path}. Choose another.")
    for given in source.given:
        if would_list(given, out) or would_list(given, out / shard_name(0)):
            raise FastclozeError(f"{named} would become part of {given}. Choose another.")


@contextmanager
def explained(out: AnyPath | None) -> Iterator[None]:
    """Whatever goes wrong in any stage, the user learns what is kept and how to go on."""
    try:
        yield
    except FastclozeError:
        raise
    except Exception as error:
        if out and (problem := system_problem(error, out)):
            problem += " Mend that first."
        elif isinstance(error, MemoryError):
            sizes = f"{option('shard_rows')} or {option('max_batch_tokens')}"
            problem = f"Out of memory. Lower {sizes}."
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = (
                f"The run failed with {type(error).__name__}: {first_line(error)} (in "
                f"{Path(place.filename).name}, line {place.lineno}). Please report this."
            )
        raise FastclozeError(f"{problem} {RESUME}" if out else problem) from error
