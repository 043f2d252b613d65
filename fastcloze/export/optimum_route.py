"""Export a masked or causal model through optimum, and validate the result against PyTorch."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass
from optimum.exporters.onnx import export, model_configs
from optimum.exporters.tasks import TasksManager
from tokenizers import Tokenizer

from fastcloze.errors import log
from fastcloze.export import with_pytorch
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.export.with_pytorch import CHECKED_LENGTHS
from fastcloze.files import checksum
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.architectures.traced import GRAPH, MAX_TRACED_TOKENS, Traced, stated_limit
from fastcloze.models.precisions import EXACT
from fastcloze.models.weights import NamedTensors, Weights, write_weights
from fastcloze.runtime.backends.pytorch_model import input_names
from fastcloze.runtime.self_check.probes import exact_model

_OPSET = 18
_INLINE_ELEMENTS = 256


def export_traced(
    checkpoint: Checkpoint, folder: Path, tokenizer: Tokenizer, mask: int | None, n_threads: int
) -> tuple[Traced, Weights]:
    tokens = with_pytorch.sample_tokens(tokenizer)
    with _explained(checkpoint), tempfile.TemporaryDirectory(dir=folder) as scratch:
        model = _load(checkpoint)
        limit = stated_limit(model.config.to_dict(), mask is None)
        sizes = with_pytorch.measure(model, tokens, mask, limit, MAX_TRACED_TOKENS)
        if not sizes.n_layers:
            raise ValueError("its hidden states are not one vector of one size for each token")
        if mask is None:
            with_pytorch.require_causal(checkpoint.name, model, tokens, sizes)
        task = "text-generation" if mask is None else "fill-mask"
        traced = _trace(model, sizes, task, Path(scratch) / "model.onnx")
        weights = write_weights(folder, EXACT.name, _take_weights(traced.graph))
        ir.save(traced, folder / GRAPH)
        config = checkpoint.config | {"sizes": asdict(sizes), "objective": checkpoint.objective}
        architecture = Traced(config | {"graph_checksum": checksum(folder / GRAPH)}, folder)
        del model  # Short rows may have changed it.
        # Tracing fixes whatever depended on the sample's length, so other lengths must be tried.
        lengths = {min(n, sizes.max_tokens) for n in (*CHECKED_LENGTHS, MAX_TRACED_TOKENS)}
        run = exact_model(architecture, weights, n_threads)
        error = with_pytorch.compare(checkpoint.name, _load(checkpoint), run, tokens, mask, lengths)
    log.info(f"The export is within {error:.5f} bit of PyTorch, up to {max(lengths):,} tokens.")
    return architecture, weights


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    logger = logging.getLogger("optimum")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with with_pytorch.explained(checkpoint, "cannot be exported through optimum"):
            yield
    finally:
        logger.setLevel(level)


def _load(checkpoint: Checkpoint) -> Any:
    model = with_pytorch.load(checkpoint, is_eager=True)
    model.config.output_hidden_states, model.config.use_cache = True, False
    return model


def _trace(model: Any, sizes: Sizes, task: str, path: Path) -> ir.Model:
    try:
        known = TasksManager.get_exporter_config_constructor(
            "onnx", model, task=task, library_name="transformers"
        )
        base = known.func
    except (KeyError, ValueError):  # Not in optimum's list: try ids and an attention mask.
        base = model_configs.DistilBertOnnxConfig
    names = ["logits", *(f"hidden_states.{layer}" for layer in range(sizes.n_layers + 1))]
    axes = {0: "batch_size", 1: "sequence_length"}
    ends = {
        "inputs": dict.fromkeys(input_names(model), axes),
        "outputs": dict.fromkeys(names, axes),
    }
    config = type("WithLayers", (base,), ends)(model.config, task=task)
    export(model, config, path, opset=_OPSET, disable_dynamic_axes_fix=True)
    traced = ir.load(path)
    IdentityEliminationPass()(traced)
    for node in ir.traversal.RecursiveGraphIterator(traced.graph):
        for value in node.outputs:  # The head's shapes will change.
            value.shape = None
    return traced


def _take_weights(graph: ir.Graph) -> NamedTensors:
    """Large tensors leave the graph, and become inputs named after their place in the bundle."""
    for number, value in enumerate(list(graph.initializers.values())):
        array = np.array(ir.convenience.get_const_tensor(value))
        if array.dtype != np.float32 or array.size < _INLINE_ELEMENTS:
            value.const_value = ir.tensor(array, name=value.name)
            continue
        is_matrix = all((use.node.op_type, use.idx) == ("MatMul", 1) for use in value.uses())
        del graph.initializers[value.name or ""]
        value.name, value.const_value = f"{'matrix' if is_matrix else 'fp32'}.{number}", None
        graph.inputs.append(value)
        yield value.name, array
