"""The driver's side: start actors, keep each one fed, and gather their footers."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa
import ray

from fastcloze.engine.cluster.worker import Assignment, Shipment, Worker
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import RESUME, FastclozeError, each_notice_once, first_line, log, option
from fastcloze.runtime.device import DeviceError
from fastcloze.tables.read.blocks import blocks
from fastcloze.tables.read.source import Source
from fastcloze.tables.write.shards import ShardWriter
from fastcloze.version import __version__

_RETRIES = 3
_SHARDS_IN_FLIGHT = 2  # For each worker, so that one is encoded while another is on the device.
_POLL_SECONDS, _PATIENCE_SECONDS = 1, 60


def n_cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


class Fleet:
    def __init__(self, n_workers: int, shipment: Shipment, config: EngineConfig) -> None:
        self._n_workers, self._on_gpus = n_workers, config.device != "cpu"
        nodes = _cpus_by_node()
        widths = range(max(nodes, default=0), 0, -1)
        fitting = next((n for n in widths if sum(c // n for c in nodes) >= n_workers), 1)
        self._n_cpus = 1 if self._on_gpus else config.threads or fitting
        if (room := self._room()) < n_workers:
            need = "a GPU" if self._on_gpus else f"{self._n_cpus} CPU(s)"
            raise (DeviceError if self._on_gpus and not room else FastclozeError)(
                f"{option('workers', n_workers)} each need {need}, and there is room for {room}. "
                f"Ask for fewer, or use another {option('device')}."
            )
        actor: Any = ray.remote(Worker).options(
            num_cpus=self._n_cpus,
            num_gpus=int(self._on_gpus),
            max_restarts=_RETRIES,
            max_task_retries=_RETRIES,
            max_concurrency=_SHARDS_IN_FLIGHT,
            scheduling_strategy="SPREAD",
        )
        config = replace(config, threads=self._n_cpus)
        self._actors = [actor.remote(shipment, config, __version__) for _ in range(n_workers)]
        self._shipment = shipment  # A restarted actor needs its objects again.

    def close(self) -> None:
        actors, self._actors = self._actors, []
        for actor in actors if ray.is_initialized() else []:
            ray.kill(actor)

    def wait_for_one(self, task: Task) -> None:
        """Whatever is wrong with the device or the model shows before the output is touched."""
        with self._explained():
            self._next([actor.ready.remote(task).future() for actor in self._actors]).result()

    def fill(
        self, shards: ShardWriter, task: Task, source: Source, advance: Callable[[float], None]
    ) -> None:
        """A worker gets shards only once it is ready, so one that Ray cannot place holds none."""
        todo = _assignments(shards, task, source)
        running = {actor.ready.remote(task).future(): actor for actor in self._actors}
        with self._explained(), each_notice_once():
            while len(shards.finished) < max(-(-source.n_rows // shards.shard_rows), 1):
                actor = running.pop(done := self._next(list(running)))
                if result := done.result():
                    footer, notices = result
                    shards.finished[footer["first_row"] // shards.shard_rows] = footer
                    advance(footer["end_row"] - footer["first_row"])
                    for notice in notices:
                        log.warning(notice)
                for _ in range(1 if result else _SHARDS_IN_FLIGHT):
                    if job := next(todo, None):
                        running[actor.write.remote(job).future()] = actor

    def _next(self, futures: list[Future[Any]]) -> Future[Any]:
        since = time.monotonic()
        while not (done := wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done):
            if time.monotonic() - since > _PATIENCE_SECONDS:
                since = time.monotonic()
                if self._room() < self._n_workers:
                    raise FastclozeError(
                        f"The cluster has lost a node, and {self._n_workers} workers no longer "
                        f"fit. {RESUME} It may have fewer {option('workers')}."
                    )
                log.info("Waiting for the workers. `ray status` shows whether they have room.")
        return done.pop()

    def _room(self) -> int:
        return (
            n_cluster_gpus() if self._on_gpus else sum(n // self._n_cpus for n in _cpus_by_node())
        )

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

    @property
    def is_open(self) -> bool:
        return bool(self._actors) and bool(ray.is_initialized())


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
