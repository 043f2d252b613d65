"""A job is one task on one input. It resumes what is there, and records how results were made."""

import json
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from fastcloze.engine.checks.resuming import RULES, require_same_rules, warn_of_other_weights
from fastcloze.engine.executor import Executor
from fastcloze.engine.model import LoadedModel
from fastcloze.engine.options import Writing
from fastcloze.engine.pipeline import Advance, Write, stream
from fastcloze.engine.progress import progress_bar
from fastcloze.engine.tasks.base import Task, result_bytes
from fastcloze.errors import RESUME, FastclozeError, first_line, log, option
from fastcloze.files import system_problem
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs
from fastcloze.paths import AnyPath, is_same_file
from fastcloze.runtime.device import Device, Gpu
from fastcloze.runtime.self_check import needs_self_check
from fastcloze.tables.footer import (
    FORMAT_VERSION,
    Footer,
    differences,
    read_footer,
    shard_name,
    shard_paths,
)
from fastcloze.tables.portable import periods_as_text
from fastcloze.tables.read.blocks import blocks
from fastcloze.tables.read.listing import would_list
from fastcloze.tables.read.source import Source
from fastcloze.tables.write import single
from fastcloze.tables.write.shards import Shards, count_values
from fastcloze.version import __version__

_SHARD_RESULT_BYTES = 256 << 20
_SHORT_ROW_TOKENS = 16  # What the CPU's usual shard size is made for.
_LONG_SECONDS = 60
_SAMPLED_ROWS = 100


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


@dataclass(frozen=True)
class Job:
    model: LoadedModel
    executor: Executor
    task: Task
    source: Source
    shows_progress: bool = False

    def __post_init__(self) -> None:
        if self.model.is_open:
            return
        first = next(self.source.tables(), self.source.no_rows())[:_SAMPLED_ROWS]
        n_bytes = sum(len(texts.data) for texts in self.task.examples(first).values())
        self.model.input_size = (
            self.source.n_rows,
            n_bytes * self.source.n_rows / max(len(first), 1),
        )

    @property
    def outputs(self) -> Outputs:
        return self.task.outputs(self.model.encoder.sizes)

    def collect(self) -> tuple[pa.Table, Report]:
        """Run in this process, and keep the output in memory."""
        runner = self.model.runner(self.outputs)
        started = time.perf_counter()
        tables: list[pa.Table] = []
        with explained(None), self._progress(0) as advance:
            write: Write = lambda table, _: tables.append(table)  # noqa: E731
            read = blocks(self.source, self.shard_rows(runner.device))
            stream(read, self.task, self.model.encoder, runner, write, advance)
        table = periods_as_text(pa.concat_tables(tables))
        counts = {"statuses": count_values(table["status"]), "notes": count_values(table["note"])}
        return table, self.report([counts], 0, started)

    def write(
        self, out: AnyPath, *, shard_rows: int | None, overwrite: bool, escape: bool
    ) -> Report:
        """Run into a folder of shards or one file, and resume whatever is there."""
        shard_rows = Writing(shard_rows=shard_rows).shard_rows
        self.task.outputs(self.model.encoder.sizes)  # Refuses options that do not fit the model.
        with explained(out):
            is_single = single.is_single_file(out)
            refuse_to_replace_input(out, self.source)
        self.executor.prepare(self.task)
        with explained(out):
            job = self if overwrite else self._as_begun(out, is_single=is_single)
        if job is not self:
            return job.write(out, shard_rows=shard_rows, overwrite=overwrite, escape=escape)
        started, setup = time.perf_counter(), self.model.setup
        with explained(out):
            run = self.provenance()
            if is_single and (
                footer := single.finished_already(out, run, overwrite=overwrite, escape=escape)
            ):
                require_same_rules(out, [footer], run, self.model.bundle, self.task, self.source)
                single.remove_leftovers(out, run)
                return self.report([footer], self.source.n_rows, started)
            folder = single.staging_folder(out) if is_single else out
            shard_rows = shard_rows or self.shard_rows(setup.device)
            shards = Shards(folder, run, shard_rows, overwrite=overwrite)
            resumed = shards.finished_rows
            if stored := list(shards.finished.values()):
                require_same_rules(out, stored, run, self.model.bundle, self.task, self.source)
            if not shards.covers_every_row:
                warn_of_other_weights(out, stored, run, self.model.weights_for(setup))
            stages = {} if shards.is_complete else self._fill(shards)
            if is_single:
                single.merge(out, shards.finished, escape=escape)
        return self.report(list(shards.finished.values()), resumed, started, stages)

    def _as_begun(self, out: AnyPath, *, is_single: bool) -> "Job":
        """All shards of a run must have the same columns, also if an earlier release began it."""
        paths = [out, *shard_paths(single.staging_folder(out))] if is_single else shard_paths(out)
        stored = next(filter(None, map(read_footer, paths)), None)
        if stored and (task := self.task.as_begun(stored)) is not self.task:
            return replace(self, task=task)
        if not stored or differences(stored, self.provenance()):
            return self
        if stored.get("input_columns") == self.source.columns_fingerprint:
            return self
        if "input_columns" in stored or not self.source.as_first_released:
            raise FastclozeError(
                f"{out} holds a run that differs in: the input's partition keys or index. Match it "
                f"to resume, choose another {option('out')}, or add {option('overwrite', True)} to "
                "replace it."
            )
        log.warning(
            f"{out} was begun without some of the input's columns or types, such as partition "
            f"keys, and keeps the columns that it began with. Add {option('overwrite', True)} to "
            "have them all."
        )
        return replace(self, source=self.source.as_first_released())

    def _fill(self, shards: Shards) -> dict[str, float]:
        with shards.writing() as writer:
            if done := shards.finished_rows:
                log.info(f"Resuming: {done:,} of {self.source.n_rows:,} rows are already done.")
            with self._progress(done) as advance:
                return self.executor.fill(writer, self.task, self.source, advance)

    @contextmanager
    def _progress(self, done: int) -> Iterator[Advance]:
        started, n_rows = time.monotonic(), self.source.n_rows
        with progress_bar(n_rows, done, show=self.shows_progress) as advance_bar:

            def advance(rows: float) -> None:
                advance_bar(rows)
                if time.monotonic() - started > _LONG_SECONDS:
                    self.model.suggest_a_faster_precision()

            yield advance

    def shard_rows(self, device: Device) -> int:
        """Where many rows share a context, a shard gets more, or its batches would be tiny."""
        encoder = self.model.encoder
        usual = default_shard_rows(device, self.outputs, encoder.sizes)
        most = default_shard_rows(Gpu(), self.outputs, encoder.sizes)
        if usual >= min(most, self.source.n_rows):
            return usual
        with closing(blocks(self.source, most)) as read:
            sample = self.task.sample_of_shared_rows(next(read).table, usual)
        if sample is None:
            return usual
        output = next(self.task.slices(sample, encoder))
        n_tokens = sum(bucket.ids.size for bucket in output.bucket().buckets)
        sharing = _SHORT_ROW_TOKENS * len(output.rows) // n_tokens if n_tokens else 0
        return min(usual << (sharing.bit_length() - 1), most) if sharing >= 4 else usual

    def provenance(self) -> Footer:
        bundle, setup = self.model.bundle, self.model.setup
        checked = "passed" if self.model.config.self_check else "skipped"
        columns = self.source.columns_fingerprint
        return {
            "format_version": FORMAT_VERSION,
            "fastcloze_version": __version__,
            "rules": RULES,
            **describe_work(self.task, self.source),
            "model": bundle.model,
            "revision": bundle.revision,
            "model_fingerprint": bundle.fingerprint,
            "model_kind": self.model.encoder.objective,
            "start_token": self.model.start_token(self.task),
            "model_layers": self.model.encoder.sizes.n_layers,
            "precision": setup.precision.name,
            "weights_checksum": self.model.weights_for(setup).checksum,
            "device": str(setup.device),
            "self_check": checked if needs_self_check(setup) else "not_needed",
            "input_files": [path.name for path in self.source.paths[:100]],
            "input_rows": self.source.n_rows,
            **({"input_columns": columns} if columns else {}),
        } | self.model.error_record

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
            precision=self.model.setup.precision.name,
            statuses=single.total(footers, "statuses"),
            notes=single.total(footers, "notes"),
            stage_seconds=stages or {},
        )


def describe_work(task: Task, source: Source) -> Footer:
    """Give the part of a footer that is the same whichever model does the work."""
    options = json.loads(json.dumps(task.options(), default=int))
    return {"command": task.command, "options": options, "input_fingerprint": source.fingerprint}


def default_shard_rows(device: Device, outputs: Outputs, sizes: Sizes) -> int:
    """The device's default, or fewer where a row's results are large."""
    row_bytes = max(result_bytes(outputs, sizes), 1)
    return max(min(device.shard_rows, _SHARD_RESULT_BYTES // row_bytes), 1)


def refuse_to_replace_input(out: AnyPath, source: Source) -> None:
    for path in source.paths:
        if out.resolve() == path.resolve().parent or is_same_file(out, path):
            raise FastclozeError(
                f"{option('out', out)} is, or holds, the input {path}. Choose another."
            )
    for given in source.given:
        if would_list(given, out) or would_list(given, out / shard_name(0)):
            raise FastclozeError(
                f"{option('out', out)} would become part of {given}. Choose another."
            )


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
            problem = (
                f"Out of memory. Lower {option('shard_rows')} or {option('max_batch_tokens')}."
            )
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = (
                f"The run failed with {type(error).__name__}: {first_line(error)} (in "
                f"{Path(place.filename).name}, line {place.lineno}). Please report this."
            )
        raise FastclozeError(f"{problem} {RESUME}" if out else problem) from error
