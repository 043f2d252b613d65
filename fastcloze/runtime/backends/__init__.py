"""A back end opens graphs and runs them. Each is one module here, with a class named `Backend`."""

import ctypes
import platform
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Protocol

from fastcloze import kernels
from fastcloze.errors import FastclozeError, option
from fastcloze.models.graph import Body, Graph
from fastcloze.models.precisions import Precision
from fastcloze.runtime.cgroups import free_memory
from fastcloze.runtime.device import Device, count_cores


class OutOfMemoryError(Exception):
    """The batch did not fit on the device. A smaller one may."""


class Session(Protocol):
    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Give the graph's outputs, or raise OutOfMemoryError. Several threads may call at once.

        `feed` may hold more than the graph takes. Outputs are NumPy arrays, except that those in
        `Graph.kept_on_device` may be anything that this back end accepts in a feed.
        """


@dataclass(frozen=True)
class Setup:
    """Where and how a model is to run."""

    device: Device
    precision: Precision
    threads: int | None = None
    tunings: frozenset[str] = frozenset()  # Of `options.GPU_TUNINGS`.
    # For a model that runs so little that its weights are best left mapped from their file.
    skips_prepacking: bool = False

    @cached_property
    def n_threads(self) -> int:
        return self.threads or count_cores()

    @property
    def uses_kernels(self) -> bool:
        """Whether the matmuls run in our own kernels. Without those, int8 takes ONNX Runtime's."""
        if not self.precision.uses_kernels:
            return False
        self.require_kernels()
        return kernels.why_unavailable() is None

    def require_kernels(self) -> None:
        if self.precision.needs_kernels and (cause := kernels.why_unavailable()):
            raise FastclozeError(
                f"{option('precision', self.precision.name)} needs the compiled kernels, but "
                f"{cause} {option('precision', 'fp32')} and {option('precision', 'int8')} run "
                "without them."
            )


class Backend(Protocol):
    """It is made from a `Setup`, and serves one model."""

    def open(self, graph: Graph, concurrent_batches: int = 1) -> Session:
        """Open a graph that `concurrent_batches` threads will run at once, sharing its weights."""


def backend_for(setup: Setup) -> Backend:
    module = import_module(f"{__name__}.{setup.precision.backend or setup.device.backend}")
    return module.Backend(setup)


class Sessions:
    """A model's graphs, each opened when it is first needed, and then kept open."""

    def __init__(self, backend: Backend, max_open_bodies: int) -> None:
        self._backend, self._max_open_bodies = backend, max_open_bodies
        self._opening = threading.Lock()
        self.by_graph: dict[Graph, Session] = {}  # The least recently used comes first.
        self.concurrent_batches = 1  # The batches that the open graphs expect at once.

    def open(self, graph: Graph) -> Session:
        """Give the graph's session, which may be open already."""
        with self._opening:
            if graph not in self.by_graph and type(graph) is Body:
                self._close_old_bodies(graph.weights.n_bytes)
            was_open = self.by_graph.pop(graph, None)
            self.by_graph[graph] = was_open or self._backend.open(graph, self.concurrent_batches)
            return self.by_graph[graph]

    def close(self) -> None:
        with self._opening:
            self.by_graph.clear()
        # glibc would keep the freed weights, so each reopening would add a copy of the model.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL("libc.so.6").malloc_trim(0)

    def _close_old_bodies(self, weight_bytes: int) -> None:
        has_free_memory = free_memory() > 3 * weight_bytes
        n_kept = self._max_open_bodies - 1 if has_free_memory else 0
        bodies = [graph for graph in self.by_graph if type(graph) is Body]
        for graph in bodies[::-1][n_kept:]:
            del self.by_graph[graph]
