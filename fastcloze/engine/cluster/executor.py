"""The executor that has Ray's workers compute the shards. It needs no GPU itself."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from typing import Any, ClassVar

import pyarrow as pa

from fastcloze.engine.cluster.connect import connect
from fastcloze.engine.cluster.worker import Assignment, Shipment, Worker
from fastcloze.engine.executor import Executor
from fastcloze.engine.model import Model
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.pipeline import Advance
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import RESUME, FastclozeError, each_notice_once, first_line, log, option
from fastcloze.lazy import ray
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Device, DeviceError, Gpu, count_gpus, within_allotment
from fastcloze.tables.read.source import Source, blocks
from fastcloze.tables.write.shards import ShardWriter
from fastcloze.version import __version__

_RETRIES = 3
_SHARDS_IN_FLIGHT = 2  # For each worker, so that one is encoded while another is on the device.
_POLL_SECONDS, _PATIENCE_SECONDS = 1, 60


def check_cluster_options(config: EngineConfig) -> None:
    if config.workers is None:
        raise FastclozeError(
            f"{option('ray_address')} needs {option('workers')}, to say how many to run there."
        )
    if config.device.startswith("cuda:"):
        raise FastclozeError(
            f"Ray hands out the GPUs. Use {option('device', 'cuda')}, and pick with "
            "CUDA_VISIBLE_DEVICES."
        )
    if not find_spec("ray"):
        raise FastclozeError(
            option("workers") + ' needs Ray. In the fastcloze checkout: pip install ".[ray]"'
        )


class RayExecutor(Executor):
    """It keeps its workers from one run to the next."""

    # Ray has one connection in a process, and one executor's idle workers would keep out another's.
    _latest: ClassVar["RayExecutor | None"] = None

    def __init__(self, model: Model, *, shows_progress: bool = False) -> None:
        super().__init__(model, shows_progress=shows_progress)
        self._n_workers = int(model.config.workers or 1)
        self._actors: list[Any] = []
        self._shipment: Shipment | None = None  # A restarted actor needs its objects again.
        self._n_cpus, self._n_gpus = 1, 0  # Of each worker.
        self._lens: tuple[int, ...] = ()

    @property
    def place(self) -> str:
        return f"{self._n_workers} x {self.setup.device.kind}"

    def prepare(self, task: Task, source: Source) -> None:
        lens = task.outputs(self.model.encoder.sizes).lens  # The workers need its fp32 scores.
        if self._actors and ray.is_initialized() and lens in {(), self._lens}:
            return self._wait_for_one(task)
        if RayExecutor._latest:
            RayExecutor._latest.close()
        RayExecutor._latest, self._lens = self, lens
        config, setup = self.model.config, self.setup
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        n_cpus = max(within_allotment(cores or 1), self._n_workers * (config.threads or 1))
        n_gpus = 0 if config.ray_address or config.device == "cpu" else count_gpus()
        is_local = connect(config.ray_address, n_cpus, n_gpus)
        if config.device == "auto" and not self._has_run:
            without_gpus = setup.device if is_local else Device()
            setup = self.model.setup_on(Gpu() if _n_cluster_gpus() else without_gpus)
        self.with_fallback(setup, partial(self._start, task=task, is_local=is_local))

    def fill(
        self, writer: ShardWriter, task: Task, source: Source, advance: Advance
    ) -> dict[str, float]:
        """A worker gets shards only once it is ready, so one that Ray cannot place holds none."""
        todo = _assignments(writer, task, source)
        running = {actor.ready.remote(task).future(): actor for actor in self._actors}
        with self._explained(), each_notice_once():
            while len(writer.finished) < max(-(-source.n_rows // writer.shard_rows), 1):
                actor = running.pop(done := self._next(list(running)))
                if result := done.result():
                    footer, notices = result
                    writer.finished[footer["first_row"] // writer.shard_rows] = footer
                    advance(footer["end_row"] - footer["first_row"])
                    for notice in notices:
                        log.warning(notice)
                for _ in range(1 if result else _SHARDS_IN_FLIGHT):
                    if assignment := next(todo, None):
                        running[actor.write.remote(assignment).future()] = actor
        return {}

    def close(self) -> None:
        super().close()
        actors, self._actors = self._actors, []
        for actor in actors if actors and ray.is_initialized() else []:
            ray.kill(actor)

    def _start(self, setup: Setup, task: Task, is_local: bool) -> None:
        model, weights = self.model, self.model.weights_for(setup)
        is_measured = model.config.self_check and not setup.precision.is_exact
        lenses = {(), self._lens} if is_measured else set()
        known = (lens for lens in lenses if model.held_out.can_measure(weights, lens))
        references = {lens: model.held_out.reference(lens) for lens in known}
        self._shipment = Shipment.pack(model.bundle, weights, references, is_local=is_local)
        self._share_out(setup.device)
        actor = ray.remote(Worker).options(
            num_cpus=self._n_cpus,
            num_gpus=self._n_gpus,
            max_restarts=_RETRIES,
            max_task_retries=_RETRIES,
            max_concurrency=_SHARDS_IN_FLIGHT,
            scheduling_strategy="SPREAD",
        )
        config = replace(model.config, revision=None, workers=None, ray_address=None)
        config = replace(config, device=str(setup.device), precision=setup.precision.name)
        arguments: Any = self._shipment, replace(config, threads=self._n_cpus), __version__
        self._actors = [actor.remote(*arguments) for _ in range(self._n_workers)]
        self._wait_for_one(task)

    def _share_out(self, device: Device) -> None:
        """Give each worker a GPU, or else as many CPUs as let all of the workers fit."""
        nodes, self._n_gpus = _cpus_by_node(), int(device.gpu is not None)
        widths = range(max(nodes, default=0), 0, -1)
        fitting = next((n for n in widths if sum(c // n for c in nodes) >= self._n_workers), 1)
        self._n_cpus = 1 if self._n_gpus else self.model.config.threads or fitting
        if (n_places := self._n_places()) < self._n_workers:
            need = "a GPU" if self._n_gpus else f"{self._n_cpus} CPU(s)"
            raise (DeviceError if self._n_gpus and not n_places else FastclozeError)(
                f"{option('workers', self._n_workers)} each need {need}, and there is room for "
                f"{n_places}. Ask for fewer, or use another {option('device')}."
            )

    def _n_places(self) -> int:
        if self._n_gpus:
            return _n_cluster_gpus()
        return sum(n_cpus // self._n_cpus for n_cpus in _cpus_by_node())

    def _wait_for_one(self, task: Task) -> None:
        """Whatever is wrong with the device or the model shows before the output is touched."""
        with self._explained():
            self._next([actor.ready.remote(task).future() for actor in self._actors]).result()

    def _next(self, futures: list[Future[Any]]) -> Future[Any]:
        since = time.monotonic()
        while not (done := wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done):
            if time.monotonic() - since > _PATIENCE_SECONDS:
                since = time.monotonic()
                if self._n_places() < self._n_workers:
                    raise FastclozeError(
                        f"The cluster has lost a node, and {self._n_workers} workers no longer "
                        f"fit. {RESUME} It may have fewer {option('workers')}."
                    )
                log.info("Waiting for the workers. `ray status` shows whether they have room.")
        return done.pop()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """After any fault the workers are stopped, so that none writes to a folder we have left."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, ray.exceptions.RayTaskError):
                raise error.cause from None
            if isinstance(error, ray.exceptions.RayError):
                raise FastclozeError(
                    f"Ray gave up on a worker: {first_line(error)} Check its memory, and that "
                    f"fastcloze is installed on every node. {RESUME}"
                ) from error
            raise


def _n_cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def _cpus_by_node() -> list[int]:
    return [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]


def _assignments(shards: ShardWriter, task: Task, source: Source) -> Iterator[Assignment]:
    size, finished = shards.shard_rows, set(shards.finished)
    common = task, shards.folder.resolve(), shards.run, size
    if source.parquet:
        for first in range(0, source.n_rows, size):
            if first // size not in finished:
                yield Assignment(*common, first, source.parquet)
        return
    for index, own in groupby(blocks(source, size, finished), lambda p: p.first_row // size):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, source.schema) as writer:
            for block in own:
                writer.write_table(block.table)
        yield Assignment(*common, index * size, sink.getvalue().to_pybytes())
