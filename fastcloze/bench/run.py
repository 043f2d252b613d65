"""`fastcloze bench`: every workload at every setting, and the peers, in interleaved rounds."""

import gc
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.bench import machine, measure
from fastcloze.bench.measure import Measurement, Record, error_against, results_of
from fastcloze.bench.peers import race
from fastcloze.bench.plan import Plan
from fastcloze.bench.shapes import random_bundle
from fastcloze.bench.workloads import DEFAULT_WORKLOADS, Sentences, Workload, built_in, from_source
from fastcloze.engine.executor import Executor
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.several_models import load_executor
from fastcloze.engine.tasks.base import Task
from fastcloze.engine.tasks.score import Score
from fastcloze.errors import FastclozeError, each_notice_once, first_line, log
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.runtime.device import count_cores
from fastcloze.tables.read.source import Source

# The other timings, as multiples of --seconds.
_HOST, _MATRIX, _PEER_TRIAL, _SLOW_PEER = 0.5, 0.1, 0.7, 3
_MOST_ERROR_ROWS = 200


def bench(plan: Plan, source: Source | None = None, task: Task | None = None) -> Record:
    """With a `source`, its rows are a workload, and the built-in ones run only if named."""
    with tempfile.TemporaryDirectory(prefix="fastcloze-") as name, each_notice_once():
        try:
            return _measured(_Run(plan, Path(name)), source, task)
        except BaseException as error:
            _forget_frames(error)
            raise
        finally:
            gc.collect()  # Windows cannot remove a file that a session still has open.


def _forget_frames(error: BaseException | None) -> None:
    """A traceback's frames would keep the sessions open."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _measured(run: "_Run", source: Source | None, task: Task | None) -> Record:
    plan, first = run.plan, run.first
    encoder = first.model.encoder
    sentences = Sentences(encoder, plan.seed)
    names = plan.workload or ([] if source else DEFAULT_WORKLOADS[encoder.objective])
    workloads = [from_source(source, task or Score(), sentences.is_causal)] if source else []
    workloads += [built_in(name, sentences, encoder.sizes.n_layers) for name in names]
    for workload in workloads:
        run.measure(workload)
    packages = ["openvino"] if "bf16" in (plan.precision or []) else []
    return {
        "model": plan.model,
        "revision": first.model.bundle.revision,
        "random_weights": plan.random_weights,
        "device": str(first.setup.device),
        "self_check": plan.checks_itself,
        "threads": plan.threads,
        "threads_used": plan.threads or count_cores(),
        "seed": plan.seed,
        "repeats": plan.repeats,
        "hardware": machine.describe(first.setup.device, race.PACKAGES if plan.peers else packages),
        "results": run.results,
        "peers": run.peer_results,
        "not_timed": run.not_timed,
    }


class _Run:
    """Only one of our executors is on the device at a time, as it would be in a real run."""

    def __init__(self, plan: Plan, scratch: Path) -> None:
        self.plan, self.scratch = plan, scratch
        self.model = plan.model
        if plan.random_weights:
            self.model = str(random_bundle(plan.model, scratch, for_peers=plan.peers))
        self.results: list[Record] = []
        self.peer_results: list[Record] = []
        self.not_timed: dict[str, str] = {}  # The reason for each setting or peer that is left out.
        self._matrix_rates: dict[str, Callable[[], float]] = {}
        self.executors: dict[EngineConfig, Executor] = {}
        self._load_executors()
        self.first = next(iter(self.executors.values()))

    def _executor(self, setting: EngineConfig, device: str) -> Executor:
        return load_executor(self.model, replace(setting, device=device))

    def _load_executors(self) -> None:
        """A setting that cannot run here is left out, unless none can."""
        device, settings, errors = self.plan.device, self.plan.settings(), []
        is_for_gpus = all(PRECISIONS[name].is_for_gpus for name in self.plan.precision or [])
        if device == "auto" and not is_for_gpus:
            device = "cpu"
        for setting in settings:
            try:
                executor = self._executor(setting, device)
                executor.runner(Score().outputs(executor.model.encoder.sizes))  # Resolves `auto`.
            except FastclozeError as error:
                errors.append(error)
                tokens = setting.max_batch_tokens and f"{setting.max_batch_tokens:,} tokens a batch"
                parts = "fastcloze", setting.precision, tokens or "", setting.gpu_tuning
                self.not_timed[", ".join(filter(None, parts))] = str(error)
                continue
            executor.close()
            self.executors[setting], device = executor, str(executor.setup.device)
            if device == "cpu" and any(each.gpu_tuning for each in settings):
                raise FastclozeError("--gpu-tuning and --sweep-gpu need a GPU. This is the CPU.")
        if not self.executors:
            raise errors[0]

    def measure(self, workload: Workload) -> None:
        plan, task, first = self.plan, workload.task, self.first
        file = self.scratch / "rows.parquet"
        count = plan.rows or measure.fitting_rows(first, workload, file, plan.seconds)
        workload.write(file, min(count, workload.most_rows))
        table = pq.read_table(file)
        if plan.peers:
            pq.write_table(table := race.comparable(first, workload, table), file)
        log.info(f"{workload.name}: {len(table):,} rows.")

        ours = {}
        for setting, executor in self.executors.items():
            self._unload_all_but(executor)
            ours[setting] = Measurement(executor, task, file)
        n_checked = 1 if workload.peer_method == "words" else _MOST_ERROR_ROWS  # A text has many.
        reference = self._reference(task, table[:n_checked])
        host = measure.Host(first, workload, self.scratch / "host.parquet", _HOST * plan.seconds)
        schedules = measure.scheduled(first, task, file)
        tuned_peers = self._tuned_peers(workload, table) if plan.peers else []

        errors = {}
        for number in range(plan.repeats):  # Interleaved, so that a slow period affects all alike.
            log.info(f"{workload.name}: round {number + 1} of {plan.repeats}.")
            for setting, measurement in ours.items():
                executor = measurement.executor
                if len(ours) > 1:
                    self._unload_all_but(executor)
                    results_of(executor, task, table[: len(table) // 5 + 1])  # Warms it up again.
                measurement.time_round(schedules, host, self._matrix_rate(executor))
                if number == 0 and reference is not None and not _is_reference(executor):
                    found = results_of(executor, task, table[: min(n_checked, len(reference))])
                    errors[setting] = error_against(reference, found)
            for tuned in tuned_peers.copy():
                tuned_peers.remove(tuned)  # One that fails is not put back.
                with self._named_if_it_fails(tuned.peer, workload):
                    tuned.time_round()
                    tuned_peers.append(tuned)

        named = {"workload": workload.name}
        for setting, measurement in ours.items():
            further = {"gpu_tuning": setting.gpu_tuning, "error_against_fp32": errors.get(setting)}
            self.results.append(named | measurement.record(schedules, host) | further)
        self.peer_results += [named | tuned.record(reference) for tuned in tuned_peers]
        self._unload_all_but(first)

    def _unload_all_but(self, kept: Executor) -> None:
        for executor in self.executors.values():
            if executor is not kept:
                executor.close()

    def _reference(self, task: Task, rows: pa.Table) -> np.ndarray | None:
        is_needed = self.plan.peers or not all(map(_is_reference, self.executors.values()))
        if not is_needed or not self.first.model.has_exact_weights:
            return None
        setting = next(iter(self.executors))
        exact = replace(setting, precision=EXACT.name, max_batch_tokens=None, gpu_tuning=None)
        return measure.first_results(self._executor(exact, "cpu"), task, rows, self.plan.seconds)

    def _matrix_rate(self, executor: Executor) -> float:
        precision = (
            EXACT.name if executor.setup.device.is_reference else executor.setup.precision.name
        )
        if precision not in self._matrix_rates:
            seconds = _MATRIX * self.plan.seconds
            (folder := self.scratch / precision).mkdir()  # tf32's file has the name of fp32's.
            self._matrix_rates[precision] = machine.matmul_timer(executor, folder, seconds)
        return self._matrix_rates[precision]()

    def _tuned_peers(self, workload: Workload, table: pa.Table) -> list[race.TunedPeer]:
        plan, rows, tuned_peers = self.plan, race.rows_for_peers(workload, table), []
        tuned = partial(
            race.TunedPeer,
            threads=plan.threads or count_cores(),
            seconds=_PEER_TRIAL * plan.seconds,
            most_seconds=inf if plan.rows else _SLOW_PEER * plan.seconds,
        )
        for peer in race.peers_for(self.first.setup.device, workload.peer_method):
            if absent := peer.absent_packages:
                hint = 'In the fastcloze checkout, run: pip install ".[peers]"'
                self.not_timed[str(peer)] = f"It needs {' and '.join(absent)}. {hint}"
                continue
            log.info(f"{workload.name}: tuning {peer}.")
            with self._named_if_it_fails(peer, workload):
                tuned_peers.append(tuned(peer, self.first, workload.peer_method, rows))
        return tuned_peers

    @contextmanager
    def _named_if_it_fails(self, peer: race.Peer, workload: Workload) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.not_timed[f"{peer}, on {workload.name}"] = f"It failed: {first_line(error)}"


def _is_reference(executor: Executor) -> bool:
    return executor.setup.device.is_reference and executor.setup.precision.name == EXACT.name
