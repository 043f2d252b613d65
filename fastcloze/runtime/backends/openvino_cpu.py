"""OpenVINO on the CPU, which runs a model's layers in bf16.

Pooling, the head and its reductions are a small part of the work, and rounding them would go
straight into the results. They run on ONNX Runtime, in fp32.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import psutil

import fastcloze.runtime.backends.onnx_cpu as onnx_cpu
from fastcloze.errors import FastclozeError, option
from fastcloze.models.graph import Body, Graph
from fastcloze.models.precisions import EXACT
from fastcloze.models.split_body import LayerStates, Pooling
from fastcloze.runtime.backends import OutOfMemoryError, Session, Setup
from fastcloze.runtime.backends.openvino_graphs import read_graph
from fastcloze.runtime.device import faster_precision

_TYPE = "bf16"  # As OpenVINO names it. The tests ask for f32 on a CPU that lacks it.

_OUT_OF_MEMORY = re.compile("Failed to allocate (?:[0-9]|memory)|ould not allocate|bad_alloc")
_PLACE = re.compile(r"Exception from \S+")


def import_openvino() -> ModuleType:
    """The one way to import OpenVINO, because a plain import sends usage data.

    It does so through `openvino_telemetry`, and takes a stub that does nothing when that module
    cannot be imported. An entry of None in `sys.modules` makes Python refuse the import.
    """
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise FastclozeError(
            f"{option('precision', 'bf16')} needs OpenVINO. In the fastcloze checkout, run: "
            'pip install ".[openvino]"'
        ) from error
    return openvino


def has_bf16() -> bool:
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _lack_of_bf16() -> FastclozeError:
    name = faster_precision()
    is_other = name and name != "bf16"
    why = "which this CPU runs quickly" if is_other else "the default"
    return FastclozeError(
        "This CPU has no bf16 instructions that OpenVINO can use, such as AVX-512 BF16 or AMX. "
        f"Use {option('precision', name if is_other else EXACT.name)}, {why}."
    )


@contextmanager
def _plain_errors() -> Iterator[None]:
    """OpenVINO tells a lack of memory from other faults mostly by the message."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemoryError(str(error)) from error
        # Users are shown the first line, and OpenVINO's names only a place in its source.
        raise RuntimeError(" ".join(_PLACE.sub("", str(error)).split())) from error


class LayersSession:
    def __init__(self, graph: Graph, setup: Setup, concurrent_batches: int = 1) -> None:
        openvino = import_openvino()
        settings = {
            "INFERENCE_PRECISION_HINT": _TYPE,
            "NUM_STREAMS": str(concurrent_batches),
            "INFERENCE_NUM_THREADS": setup.n_threads,
            # Otherwise a stated number of threads is cut down to that of the physical cores.
            "ENABLE_HYPER_THREADING": setup.n_threads > (psutil.cpu_count(logical=False) or 0),
            "ENABLE_CPU_PINNING": False,  # Several processes would all choose the same cores.
        }
        with _plain_errors():
            core = openvino.Core()
            self.compiled = core.compile_model(read_graph(openvino, core, graph), "CPU", settings)
        # Where it cannot follow the hint, OpenVINO runs in fp32 and says nothing.
        if self.compiled.get_property("INFERENCE_PRECISION_HINT").to_string() != _TYPE:
            raise _lack_of_bf16()
        self._input_names = [given.any_name for given in self.compiled.inputs]
        self._output_names = [output.any_name for output in self.compiled.outputs]

    def run(self, feed: Mapping[str, Any]) -> dict[str, np.ndarray]:
        needed = {name: feed[name] for name in self._input_names}
        with _plain_errors():
            # A request serves one thread. The working memory stays with the compiled model.
            arrays = self.compiled.create_infer_request().infer(needed).values()
        return dict(zip(self._output_names, arrays, strict=True))


class _Pooled:
    """The layers, and then the pooling of their states into vectors."""

    def __init__(self, layers: Session, pooling: Session) -> None:
        self._layers, self._pooling = layers, pooling

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        states = self._layers.run(feed)
        features = {name: states[name] for name in Body.kept_on_device if name in states}
        return features | self._pooling.run({**feed, **states})


class Backend:
    def __init__(self, setup: Setup) -> None:
        if not has_bf16():
            raise _lack_of_bf16()
        self._setup, self._exact = setup, onnx_cpu.Backend(setup)

    def open(self, graph: Graph, concurrent_batches: int = 1) -> Session:
        if not isinstance(graph, Body):
            return self._exact.open(graph, concurrent_batches)
        parts = graph.architecture, graph.weights, graph.outputs
        layers = LayersSession(LayerStates(*parts), self._setup, concurrent_batches)
        if not graph.outputs.layers:
            return layers
        return _Pooled(layers, self._exact.open(Pooling(*parts), concurrent_batches))
