"""The executor that has Ray's workers compute the shards. It needs no GPU itself."""

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from fastcloze.engine.checks.accuracy import can_measure_lens
from fastcloze.engine.cluster.connect import connect, require_ray
from fastcloze.engine.executor import Executor
from fastcloze.engine.model import Model
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.pipeline import Advance
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import FastclozeError, option
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Device, Gpu, count_gpus, within_allotment
from fastcloze.tables.read.source import Source
from fastcloze.tables.write.shards import ShardWriter

if TYPE_CHECKING:
    from fastcloze.engine.cluster.fleet import Fleet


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
    require_ray()


class RayExecutor(Executor):
    """It keeps its workers from one run to the next."""

    # Ray has one connection in a process, and one executor's idle workers would keep out another's.
    _latest: ClassVar["RayExecutor | None"] = None

    def __init__(self, model: Model, *, shows_progress: bool = False) -> None:
        super().__init__(model, shows_progress=shows_progress)
        self._n_workers = int(model.config.workers or 1)
        self._fleet: Fleet | None = None
        self._lens: tuple[int, ...] = ()

    @property
    def place(self) -> str:
        return f"{self._n_workers} x {self.setup.device.kind}"

    def prepare(self, task: Task, source: Source) -> None:
        lens = task.outputs(self.model.encoder.sizes).lens  # The workers need its fp32 scores.
        if self._fleet and self._fleet.is_open and lens in {(), self._lens}:
            self._fleet.wait_for_one(task)
            return
        if RayExecutor._latest:
            RayExecutor._latest.close()
        RayExecutor._latest, self._lens = self, lens
        is_local = self._connect()
        first = self.setup if self._has_run else self.model.setup_on(self._first_device(is_local))
        self.with_fallback(first, partial(self._start, task=task, is_local=is_local))

    def fill(
        self, writer: ShardWriter, task: Task, source: Source, advance: Advance
    ) -> dict[str, float]:
        if self._fleet:
            self._fleet.fill(writer, task, source, advance)
        return {}

    def close(self) -> None:
        super().close()
        if self._fleet:
            self._fleet.close()

    def _connect(self) -> bool:
        config = self.model.config
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        n_cpus = max(within_allotment(cores or 1), self._n_workers * (config.threads or 1))
        n_gpus = 0 if config.ray_address or config.device == "cpu" else count_gpus()
        return connect(config.ray_address, n_cpus, n_gpus)

    def _first_device(self, is_local: bool) -> Device:
        from fastcloze.engine.cluster.fleet import n_cluster_gpus

        if self.model.config.device != "auto":
            return self.setup.device
        return Gpu() if n_cluster_gpus() else self.setup.device if is_local else Device()

    def _start(self, setup: Setup, task: Task, is_local: bool) -> None:
        from fastcloze.engine.cluster.fleet import Fleet
        from fastcloze.engine.cluster.worker import Shipment

        model = self.model
        is_measured = model.config.self_check and not setup.precision.is_exact
        weights, reference = model.weights_for(setup), {}
        if is_measured and model.has_exact_weights:
            lenses = {(), self._lens} if can_measure_lens(weights, has_fp32=True) else {()}
            reference = {lens: model.held_out.reference(lens) for lens in lenses}
        shipment = Shipment.pack(model.bundle, weights, reference, is_local=is_local)
        config = replace(
            model.config,
            revision=None,
            device=str(setup.device),
            precision=setup.precision.name,
            workers=None,
            ray_address=None,
        )
        self._fleet = Fleet(self._n_workers, shipment, config)
        self._fleet.wait_for_one(task)
