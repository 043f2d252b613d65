"""Measure one workload on one executor: its speed in whole and in parts, and its error."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.bench.machine import gpu_memory_bytes, memory_samples
from fastcloze.bench.workloads import Workload
from fastcloze.engine.executor import Executor
from fastcloze.engine.run import Report, run
from fastcloze.engine.several_models import Models
from fastcloze.engine.shard_size import choose_shard_rows
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import FastclozeError
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.models.graph import Body
from fastcloze.models.weights import Weights
from fastcloze.options import Writing
from fastcloze.runtime.backends import Setup, onnx_cpu
from fastcloze.runtime.batching import Schedule
from fastcloze.runtime.device import count_cores
from fastcloze.runtime.network import Network
from fastcloze.tables.read.source import Source, blocks, open_source
from fastcloze.tables.write.output import Output

Record = dict[str, Any]

_LEAST_HOST_ROWS = 2000  # With fewer, opening and closing files is most of the time.
_LEAST_HOST_TEXTS = 10
_FIRST_ROWS = 4


class _IdleNetwork(Network):
    def __init__(self, architecture: Architecture, weights: Weights, setup: Setup) -> None:
        super().__init__(architecture, weights, setup, onnx_cpu.Backend(setup))

    def prepare(self, outputs: Outputs) -> None:
        """There is no graph to open."""

    def run(self, batch: Batch, outputs: Outputs, max_head_rows: int = 256) -> Results:
        """It makes the inputs and fills the outputs, as the host would for a device."""
        self.body(outputs).feed(batch)
        results = outputs.empty_results(len(batch), self.architecture.sizes.hidden)
        for name, array in results.items():
            if array.shape[1:] > (1,):
                array.fill(1)
            else:  # Values that vary, so that they cost as much to format and to compress.
                array.ravel()[:] = batch.target if name == "top_ids" else batch.target / -9973
        return results


def idle_like(executor: Executor) -> Executor:
    """Make an executor with this one's batch and shard sizes, whose results mean nothing."""
    device, precision = str(executor.setup.device), executor.setup.precision.name
    config = replace(executor.config, device=device, precision=precision, self_check=False)
    weights = [executor.weights(executor.setup)]
    return Executor(executor.model, config, make_network=_IdleNetwork, weights=weights)


def run_alone(
    executor: Executor, task: Task, source: Source, out: Path | None = None
) -> tuple[pa.Table, Report]:
    """Run one model as a command does. The table is None if it goes to `out`."""
    output = Output(out, source, Writing()) if out else None
    table, reports = run(Models([executor], executor.config), task, source, output)
    return table, reports[next(iter(reports))]


def file_to_shards(executor: Executor, task: Task, file: Path) -> tuple[float, Report]:
    """All that a command does once its model is loaded. No token is remembered from before."""
    executor.runner(task.outputs(executor.model.encoder.sizes))
    executor.model.encoder.forget()
    out = file.with_name("shards")
    shutil.rmtree(out, ignore_errors=True)
    started = time.perf_counter()
    _, report = run_alone(executor, task, open_source(file, task.columns()), out)
    return time.perf_counter() - started, report


def fitting_rows(
    executor: Executor, workload: Workload, file: Path, seconds: float, least: int = 1
) -> int:
    """Find about as many rows as take that long, but at least enough to keep every core busy."""
    filling = workload.rows_per_core * (executor.config.threads or count_cores())
    count = min(max(least, filling), workload.most_rows)
    while True:
        workload.write(file, count)
        taken, _ = file_to_shards(executor, workload.task, file)
        if taken > seconds / 3 or count == workload.most_rows:
            return min(max(int(count * seconds / taken), count), workload.most_rows)
        count = min(int(count * min(seconds / 2 / taken, 10)) + 1, workload.most_rows)


def scheduled(executor: Executor, task: Task, file: Path) -> list[Schedule]:
    """The file's rows, encoded and bucketed as a run would do it."""
    source = open_source(file)
    read = blocks(
        source, choose_shard_rows(task, source, executor.model.encoder, executor.setup.device)
    )
    return [
        part.bucket() for block in read for part in task.slices(block.table, executor.model.encoder)
    ]


class Host:
    """The host alone. It is far faster than a model, so it gets more rows, in a file of its own."""

    def __init__(self, executor: Executor, workload: Workload, file: Path, seconds: float) -> None:
        self.file, idle = file, idle_like(executor)
        least = _LEAST_HOST_TEXTS if workload.peer_method == "words" else _LEAST_HOST_ROWS
        workload.write(file, fitting_rows(idle, workload, file, seconds, least))
        schedules = scheduled(idle, workload.task, file)
        self.n_tokens = sum(bucket.ids.size for each in schedules for bucket in each.buckets)


class Measurement:
    """One setting's timings. They are taken a round at a time, so that settings can take turns."""

    def __init__(self, executor: Executor, task: Task, file: Path) -> None:
        self.executor, self.task, self.file = executor, task, file
        self.outputs = task.outputs(executor.model.encoder.sizes)
        with memory_samples() as samples:  # The warm-up, before the benchmark holds much itself.
            _, self.report = file_to_shards(executor, task, file)
        if not self.report.statuses["ok"]:
            raise FastclozeError("No row could be scored, so there is nothing to time.", task.hint)
        self.memory = {
            "peak_memory_bytes": max(samples),
            "gpu_memory_bytes": gpu_memory_bytes(executor.setup.device),
        }
        runner = executor.runner(self.outputs)
        self.max_batch_tokens, self.graph = runner.limits.tokens, runner.graph
        self.whole: list[float] = []
        self.model: list[float] = []
        self.host: list[tuple[float, Report]] = []
        self.matrix: list[float] = []

    def time_round(self, schedules: Sequence[Schedule], host: Host, matrix_rate: float) -> None:
        self.whole.append(file_to_shards(self.executor, self.task, self.file)[0])
        runner, started = self.executor.runner(self.outputs), time.perf_counter()
        for schedule in schedules:
            runner.run(schedule, lambda share: None)
        self.model.append(time.perf_counter() - started)
        self.host.append(file_to_shards(idle_like(self.executor), self.task, host.file))
        self.matrix.append(matrix_rate)

    def record(self, schedules: Sequence[Schedule], host: Host) -> Record:
        counts = count_work(schedules, self.graph)
        # These are output rows, so running text is counted in words.
        n_scored, n_host = self.report.statuses["ok"], self.host[0][1].statuses["ok"]
        model_alone = _rates(n_scored, counts["tokens_computed"], self.model)
        host_alone = _rates(n_host, host.n_tokens, [seconds for seconds, _ in self.host])
        stages = {
            stage: median(r.stage_seconds[stage] * n_scored / n_host for _, r in self.host)
            for stage in ("read", "encode", "write")
        }
        host_rate, model_rate = (r["rows_per_second"]["median"] for r in (host_alone, model_alone))
        flops_per_second = counts["flops"] / median(self.model)
        return {
            "precision": self.executor.setup.precision.name,
            "max_batch_tokens": self.max_batch_tokens,
            "rows": n_scored,
            "rows_not_scored": self.report.statuses.total() - n_scored,
            "statuses": dict(self.report.statuses),
            **counts,
            "file_to_shards": _rates(n_scored, counts["tokens_computed"], self.whole),
            "model_alone": model_alone,
            "host_alone": host_alone,
            "host_rows": n_host,
            "stage_seconds": stages | {"model": median(self.model)},
            "limit": "host" if host_rate < model_rate else "device",
            "flops_per_second": flops_per_second,
            "matrix_flops_per_second": spread(self.matrix),
            "share_of_matrix_rate": flops_per_second / median(self.matrix),
            **self.memory,
        }


def _rates(n_rows: int, n_tokens: int, seconds: Sequence[float]) -> Record:
    amounts = {"rows_per_second": n_rows, "tokens_per_second": n_tokens}
    return {name: spread([n / s for s in seconds]) for name, n in amounts.items()}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def count_work(schedules: Sequence[Schedule], graph: Body) -> dict[str, int]:
    """Only what reaches the model counts. A pass that shares another's sequence is saved."""
    buckets = [bucket for schedule in schedules for bucket in schedule.buckets]
    n_sequences = sum(len(bucket.ids) for bucket in buckets)
    return {
        "sequences_computed": n_sequences,
        "saved_by_deduplication": sum(len(schedule.order) for schedule in schedules) - n_sequences,
        "tokens_computed": sum(bucket.ids.size for bucket in buckets),
        "flops": sum(map(graph.flops, buckets)),
    }


def results_of(executor: Executor, task: Task, rows: pa.Table) -> np.ndarray:
    """Each row's surprisal, or its last vector. A row without a result has NaN."""
    table, _ = run_alone(executor, task, open_source(rows))
    if "surprisal_bits" in table.column_names:
        return table["surprisal_bits"].to_numpy()
    is_ok = pc.equal(table["status"], "ok").to_numpy()
    width = table.schema.types[-1].list_size
    vectors = np.full((len(table), width), np.nan)
    vectors[is_ok] = pc.list_flatten(table.columns[-1].filter(is_ok)).to_numpy().reshape(-1, width)
    return vectors


def first_results(executor: Executor, task: Task, rows: pa.Table, seconds: float) -> np.ndarray:
    """The results of as many of the first rows as take about that long."""
    executor.runner(task.outputs(executor.model.encoder.sizes))
    started, found = time.perf_counter(), results_of(executor, task, rows[:_FIRST_ROWS])
    done = _FIRST_ROWS
    while done < len(rows):
        taken = time.perf_counter() - started
        if (more := min(int(done * (seconds - taken) / taken), 3 * done)) < _FIRST_ROWS:
            break
        found = np.concatenate([found, results_of(executor, task, rows[done : done + more])])
        done += more
    return found


def error_against(reference: np.ndarray, found: np.ndarray) -> dict[str, Any]:
    """In bits for scores, and as 1 - cosine for vectors, on the first rows, which both have."""
    count = min(len(reference), len(found))
    a, b = (values[:count].astype(float).reshape(count, -1) for values in (reference, found))
    if reference.ndim == 1:
        errors, unit = np.abs(a - b)[:, 0], "bits"
    else:
        with np.errstate(invalid="ignore", divide="ignore"):
            cosines = (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
        errors, unit = np.abs(1 - cosines), "1 - cosine"
    errors = errors[np.isfinite(errors)]
    mean, largest = (float(errors.mean()), float(errors.max())) if len(errors) else (None, None)
    lost = int((np.isfinite(a).all(axis=1) != np.isfinite(b).all(axis=1)).sum())
    return {"unit": unit, "mean": mean, "max": largest, "rows": count, "rows_not_finite": lost}
