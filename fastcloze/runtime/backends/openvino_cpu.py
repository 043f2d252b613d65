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
import onnx
import onnx_ir as ir
import psutil

import fastcloze.runtime.backends.onnx_cpu as onnx_cpu
from fastcloze.errors import FastclozeError, Option, OptionError
from fastcloze.models.body_variants import LayerStates, Pooling
from fastcloze.models.graph import Body, Graph, serialized
from fastcloze.runtime.backends import OutOfMemoryError, Session, Setup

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
        raise OptionError(
            Option("precision", "bf16"),
            "needs OpenVINO.",
            'In the fastcloze checkout, run: pip install ".[openvino]"',
        ) from error
    return openvino


def has_bf16() -> bool:
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _lack_of_bf16() -> FastclozeError:
    return FastclozeError(
        "This CPU has no bf16 instructions that OpenVINO can use, such as AVX-512 BF16 or AMX.",
        f"Leave out {Option('precision')}, and the run takes this CPU's default.",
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


def read_graph(openvino: ModuleType, core: Any, graph: Graph) -> Any:
    """The graph as an OpenVINO model.

    Given a graph in memory, OpenVINO looks for its weights in the working directory. So they are
    declared as inputs, and each is then replaced by a constant that maps the weights' file.
    """
    written = ir.from_proto(onnx.load_model_from_string(serialized(graph)))
    _state_the_sizes_of_splits(written)
    stored = set(written.graph.initializers) & set(graph.weights.slots)
    for name in sorted(stored):
        value = written.graph.initializers.pop(name)
        value.const_value = None
        written.graph.inputs.append(value)
    model = core.read_model(ir.to_proto(written).SerializeToString())
    # Copy-on-write, because OpenVINO shares only the memory of arrays that can be written.
    file = np.memmap(graph.weights.path, mode="c")
    for parameter in model.get_parameters():
        if (name := parameter.get_friendly_name()) in stored:
            slot = graph.weights.slots[name]
            array = np.ndarray(slot.shape, slot.dtype, file, slot.offset)
            constant = openvino.op.Constant(array, shared_memory=True)
            parameter.output(0).replace(constant.output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model


def _state_the_sizes_of_splits(written: ir.Model) -> None:
    """ONNX lets the last part of a Split be shorter, but OpenVINO wants equal parts or sizes."""
    for number, node in enumerate(list(written.graph.all_nodes())):
        if node.graph is None or node.op_type != "Split" or "num_outputs" not in node.attributes:
            continue
        count, axis = node.attributes.pop("num_outputs").as_int(), node.attributes.get_int("axis")
        tape = ir.tape.Tape()
        index, n_parts, all_but_last, rest = (
            tape.op("Constant", [], {"value": ir.tensor(np.array([n], np.int64))})
            for n in (axis or 0, count, count - 1, -1)
        )
        length = tape.op("Gather", [tape.op("Shape", node.inputs[:1]), index])
        size = tape.op("Div", [tape.op("Add", [length, all_but_last]), n_parts])  # Rounded up.
        sizes = tape.op("Concat", [tape.op("Tile", [size, all_but_last]), rest], {"axis": 0})
        for step, added in enumerate(tape.nodes):
            added.outputs[0].name = f"split_{number}_{step}"
        node.graph.insert_before(node, tape.nodes)
        node.resize_inputs(2)
        node.replace_input_with(1, sizes)
