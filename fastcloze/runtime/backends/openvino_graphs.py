"""Hand one of our ONNX graphs to OpenVINO, in the form that it reads correctly."""

from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fastcloze.models.graph import Graph
from fastcloze.models.graph_cache import serialized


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
