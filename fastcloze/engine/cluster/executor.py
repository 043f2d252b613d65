"""The executor that has Ray's workers compute the shards. It needs no GPU itself."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from typing import Any, ClassVar

import pyarrow as pa

from fastcloze import kernels
from fastcloze.engine.cluster.connect import connect
from fastcloze.engine.cluster.worker import Assignment, Shipment, Worker
from fastcloze.engine.executor import Executor
from fastcloze.engine.model import Model
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.pipeline import Advance
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import (
    FastclozeError,
    Option,
    OptionError,
    ResumableError,
    each_notice_once,
    first_line,
    log,
)
from fastcloze.lazy import ray
from fastcloze.models.batch import Outputs
from fastcloze.models.precisions import DEFAULT_INT16
from fastcloze.models.weights import PrecisionError
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Device, DeviceError, Gpu, count_gpus, within_allotment
from fastcloze.runtime.runner import Runner
from fastcloze.tables.read.source import Source, blocks
from fastcloze.tables.write.shards import ShardWriter
from fastcloze.version import __version__

_RETRIES = 3
_SHARDS_IN_FLIGHT = 2  # For each worker, so that one is encoded while another is on the device.
_POLL_SECONDS, _PATIENCE_SECONDS = 1, 60


def check_cluster_options(config: EngineConfig) -> None:
    if config.workers is None:
        raise OptionError(
            Option("ray_address"), f"needs {Option('workers')}, to say how many to run there."
        )
    if config.device.startswith("cuda:"):
        raise FastclozeError(
            "Ray hands out the GPUs.",
            f"Use {Option('device', 'cuda')}, and pick with CUDA_VISIBLE_DEVICES.",
        )
    if not find_spec("ray"):
        hint = 'In the fastcloze checkout: pip install ".[ray]"'
        raise OptionError(Option("workers"), "needs Ray.", hint)


class RayExecutor(Executor):
    """It keeps its workers from one run to the next."""

    # Ray has one connection in a process, and one executor's idle workers would keep out another's.
    _latest: ClassVar["RayExecutor | None"] = None

    def __init__(self, model: Model, config: EngineConfig, *, shows_progress: bool = False) -> None:
        super().__init__(model, config, shows_progress=shows_progress)
        self._n_workers = config.workers or 1
        self._actors: list[Any] = []
        self._shipment: Shipment | None = None  # A restarted actor needs its objects again.
        self._n_cpus, self._n_gpus = 1, 0  # Of each worker.
        self._workers_setup: Setup | None = None
        self._lens: tuple[int, ...] = ()
        self._is_local = True  # Whether the cluster is one that we started on this machine.

    @property
    def place(self) -> str:
        return f"{self._n_workers} x {self.setup.device.kind}"

    def _load(self, task: Task, source: Source) -> None:
        config, choice = self.config, self.choice
        if RayExecutor._latest and RayExecutor._latest is not self:
            RayExecutor._latest.close()
        if not ray.is_initialized():
            self.close()
        RayExecutor._latest = self
        if not self._actors:
            has_affinity = hasattr(os, "sched_getaffinity")
            cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
            n_cpus = max(within_allotment(cores or 1), self._n_workers * (config.threads or 1))
            n_gpus = 0 if config.ray_address or config.device == "cpu" else count_gpus()
            self._is_local = connect(config.ray_address, n_cpus, n_gpus)
        if config.device == "auto" and not choice.has_run:
            without_gpus = choice.usual.device if self._is_local else Device()
            choice.usual = choice.on(Gpu() if _n_cluster_gpus() else without_gpus)
        outputs = task.outputs(self.model.encoder.sizes)
        choice.first_that_works(outputs, partial(self._get_ready, task, outputs))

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

    def _get_ready(self, task: Task, outputs: Outputs, setup: Setup) -> None:
        # The workers need a lens's fp32 scores, and are sent those when they start.
        if self._workers_setup != setup or outputs.lens not in {(), self._lens}:
            self.close()
        if setup.precision == DEFAULT_INT16 and self.self_check.is_due(setup, outputs):
            self._approve_for_every_worker(setup, outputs)
        if not self._actors:
            self._workers_setup, self._lens = setup, outputs.lens
            self._start(setup)
        self._wait_for_one(task)

    def _start(self, setup: Setup) -> None:
        model, weights, held_out = self.model, self.weights(setup), self.self_check.held_out
        is_measured = self.config.self_check and not setup.precision.is_exact
        lenses = {(), self._lens} if is_measured else set()
        known = (lens for lens in lenses if held_out.can_measure(weights, lens))
        references = {lens: held_out.reference(lens) for lens in known}
        self._shipment = Shipment.pack(model.bundle, weights, references, is_local=self._is_local)
        self._share_out(setup.device)
        actor = ray.remote(Worker).options(
            num_cpus=self._n_cpus,
            num_gpus=self._n_gpus,
            max_restarts=_RETRIES,
            max_task_retries=_RETRIES,
            max_concurrency=_SHARDS_IN_FLIGHT,
            scheduling_strategy="SPREAD",
        )
        config = replace(self.config, revision=None, workers=None, ray_address=None)
        config = replace(config, device=str(setup.device), precision=setup.precision.name)
        # The driver has measured the CPU's default, and has logged its error.
        level = logging.DEBUG if setup.precision == DEFAULT_INT16 else logging.WARNING
        config = replace(config, threads=self._n_cpus)
        arguments: Any = self._shipment, config, __version__, level, Option.shows_flags
        self._actors = [actor.remote(*arguments) for _ in range(self._n_workers)]

    def _approve_for_every_worker(self, setup: Setup, outputs: Outputs) -> None:
        """The driver alone decides on the CPU's default, so that no two workers can differ."""
        with self._explained():
            causes = [] if self._is_local else ray.get(_on_each_node(kernels.why_unavailable))
        if cause := next(filter(None, causes), None):
            raise PrecisionError(f"int16 needs the compiled kernels, but on one node {cause}")
        network = self._open_network(setup)
        self.self_check.run(Runner(network, outputs, None))
        network.close_graphs()

    def _share_out(self, device: Device) -> None:
        """Give each worker a GPU, or else as many CPUs as let all of the workers fit."""
        nodes, self._n_gpus = _cpus_by_node(), int(device.gpu is not None)
        widths = range(max(nodes, default=0), 0, -1)
        fitting = next((n for n in widths if sum(c // n for c in nodes) >= self._n_workers), 1)
        self._n_cpus = 1 if self._n_gpus else self.config.threads or fitting
        if (n_places := self._n_places()) < self._n_workers:
            need = "a GPU" if self._n_gpus else f"{self._n_cpus} CPU(s)"
            raise (DeviceError if self._n_gpus and not n_places else FastclozeError)(
                f"{Option('workers', self._n_workers)} each need {need}, and there is room for "
                f"{n_places}.",
                f"Ask for fewer, or use another {Option('device')}.",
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
                    raise ResumableError(
                        f"The cluster lost a node, and {self._n_workers} workers no longer fit.",
                        f"Ask for fewer {Option('workers')}.",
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
                raise ResumableError(
                    f"Ray gave up on a worker: {first_line(error)}",
                    "Check its memory, and that fastcloze is installed on every node.",
                ) from error
            raise


def _n_cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def _on_each_node(function: Callable[[], Any]) -> list[Any]:
    """Start a function on every node that has CPUs for workers, without waiting for a free one."""
    strategy = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    nodes = [
        node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
    ]
    remote = ray.remote(function)
    return [
        remote.options(num_cpus=0, scheduling_strategy=strategy(node, soft=True)).remote()
        for node in nodes
    ]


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
    for index, of_shard in groupby(blocks(source, size, finished), lambda p: p.first_row // size):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, source.schema) as writer:
            for block in of_shard:
                writer.write_table(block.table)
        yield Assignment(*common, index * size, sink.getvalue().to_pybytes())
