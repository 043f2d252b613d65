"""A back end opens graphs and runs them. Each is one module here, with a class named `Backend`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Protocol

from fastcloze import kernels
from fastcloze.errors import Option, OptionError, first_line
from fastcloze.models.graph import Graph
from fastcloze.models.precisions import Precision
from fastcloze.runtime.device import Device, count_cores


class OutOfMemoryError(Exception):
    """The batch did not fit on the device. A smaller one may."""


def cause_of(error: Exception) -> str:
    """Return a back end's complaint. That of a CUDA call comes after a long C++ signature."""
    found = re.search(r"(?:CUDA|CUBLAS|CUDNN) failure [^;\n]+", str(error))
    return found[0].strip() if found else first_line(error)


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
            raise OptionError(
                Option("precision", self.precision.name),
                f"needs the compiled kernels, but {cause} {Option('precision', 'fp32')} and "
                f"{Option('precision', 'int8')} run without them.",
            )


class Backend(Protocol):
    """It is made from a `Setup`, and serves one model."""

    def open(self, graph: Graph, concurrent_batches: int = 1) -> Session:
        """Open a graph that `concurrent_batches` threads will run at once, sharing its weights."""


def backend_for(setup: Setup, name: str | None = None) -> Backend:
    name = name or setup.precision.backend or setup.device.backend
    return import_module(f"{__name__}.{name}").Backend(setup)
