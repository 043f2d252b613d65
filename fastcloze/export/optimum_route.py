"""Export a masked or causal model through optimum, and validate the result against PyTorch."""

import inspect
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import transformers
from onnx_ir.passes.common import IdentityEliminationPass
from optimum.exporters.onnx import export, model_configs
from optimum.exporters.tasks import TasksManager
from tokenizers import Tokenizer

from fastcloze.errors import FastclozeError, first_line, log
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.files import checksum
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.architectures.traced import GRAPH, MAX_TRACED_TOKENS, Traced, stated_limit
from fastcloze.models.batch import Batch
from fastcloze.models.precisions import EXACT
from fastcloze.models.weights import NamedTensors, Weights, write_weights
from fastcloze.runtime.self_check.probes import LONG_SENTENCE, exact_model, probe

_OPSET = 18
_CHECKED_LENGTHS = 6, 16, 41, 131
_TOLERANCE_BITS, _TOLERANCE_OF_VECTORS = 0.005, 0.001
_INLINE_ELEMENTS = 256


def export_traced(
    checkpoint: Checkpoint, folder: Path, tokenizer: Tokenizer, mask: int | None, n_threads: int
) -> tuple[Traced, Weights]:
    tokens = np.array(tokenizer.encode(LONG_SENTENCE * 10).ids, np.int32)
    with _explained(checkpoint), tempfile.TemporaryDirectory(dir=folder) as scratch:
        model = _load(checkpoint)
        sizes = _measure(model, tokens, mask)
        if mask is None:
            _require_causal(checkpoint.name, model, tokens, sizes)
        task = "text-generation" if mask is None else "fill-mask"
        traced = _trace(model, sizes, task, Path(scratch) / "model.onnx")
        weights = write_weights(folder, EXACT.name, _take_weights(traced.graph))
        ir.save(traced, folder / GRAPH)
        config = checkpoint.config | {"sizes": asdict(sizes), "objective": checkpoint.objective}
        architecture = Traced(config | {"graph_checksum": checksum(folder / GRAPH)}, folder)
        # A fresh one: BigBird, for one, changes its attention for good on seeing a short row.
        del model
        _compare(checkpoint.name, _load(checkpoint), architecture, weights, tokens, mask, n_threads)
    return architecture, weights


@contextmanager
def _explained(checkpoint: Checkpoint) -> Iterator[None]:
    """The libraries' warnings are of no use here, since the comparison decides."""
    levels = transformers.logging.get_verbosity(), logging.getLogger("optimum").level
    transformers.logging.set_verbosity_error()
    logging.getLogger("optimum").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except FastclozeError:
        raise
    except Exception as error:
        raise FastclozeError(
            f"{checkpoint.name} ({checkpoint.stated_config['model_type']!r}) cannot be exported "
            f"through optimum: {type(error).__name__}: {first_line(error)}.",
            "Use another model.",
        ) from error
    finally:
        transformers.logging.set_verbosity(levels[0])
        logging.getLogger("optimum").setLevel(levels[1])


def count_weights(checkpoint: Checkpoint) -> int:
    """Build the model without any memory for its weights, and so without downloading them."""
    with _explained(checkpoint), torch.device("meta"):
        own_code = checkpoint.trust_remote_code
        model = _loader(checkpoint).from_config(_config(checkpoint), trust_remote_code=own_code)
    return sum(weight.numel() for weight in model.parameters())


def _loader(checkpoint: Checkpoint) -> Any:
    is_causal = checkpoint.objective == "causal"
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM


def _config(checkpoint: Checkpoint) -> Any:
    """transformers 4, which optimum needs, would ignore the rotary settings that 5 saves."""
    config = transformers.AutoConfig.from_pretrained(
        checkpoint.tokenizer_folder, trust_remote_code=checkpoint.trust_remote_code
    )
    config.output_hidden_states, stated = True, checkpoint.stated_config
    rotary = (stated.get("text_config") or stated).get("rope_parameters")
    if rotary and transformers.__version__ < "5":
        plain = {
            key: value for key, value in rotary.items() if (key, value) != ("rope_type", "default")
        }
        is_known = plain.keys() <= {"rope_theta", "partial_rotary_factor"}
        if not (is_known and all(hasattr(type(config)(), key) for key in plain)):
            raise FastclozeError(
                f"The config of {checkpoint.name} has rope_parameters, which optimum's "
                f"transformers {transformers.__version__} would ignore.",
                "Use a config saved by transformers 4.",
            )
        config.update(plain)
    return config


def _load(checkpoint: Checkpoint) -> Any:
    loader, config = _loader(checkpoint), _config(checkpoint)
    model, found = loader.from_pretrained(
        checkpoint.whole_folder(),
        trust_remote_code=checkpoint.trust_remote_code,
        attn_implementation="eager",
        config=config,
        output_loading_info=True,
    )
    if missing := sorted(found["missing_keys"]):
        raise FastclozeError(
            f"{checkpoint.name} has no trained {checkpoint.objective}-LM head, or lacks other "
            f"weights ({missing[0]}), so its predictions would be random.",
            f"Use one saved from {loader.__name__}.",
        )
    checkpoint.left_over = list(found["unexpected_keys"])
    checkpoint.loaded = {*model.state_dict(), *model.base_model.state_dict()}
    model.config.use_cache = False
    _end_with_the_final_norm(model)
    return model.float().eval()


def _end_with_the_final_norm(model: Any) -> None:
    """Make the top layer `last_hidden_state`, as in transformers 5 and on the direct route.

    That is done on the whole model's output, since optimum collects the layers anew for that.
    """
    last: list[Any] = [None]

    def replace_top(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, dict) and output.get("hidden_states") and last[-1] is not None:
            output["hidden_states"] = *output["hidden_states"][:-1], last[-1]

    def note_top(module: Any, inputs: Any, output: Any) -> None:
        last[:] = [getattr(output, "last_hidden_state", None)]

    model.base_model.register_forward_hook(note_top)
    model.register_forward_hook(replace_top)


def _input_names(model: Any) -> list[str]:
    """Token types are left to the model: to XLM, zeros are not the same as none."""
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    return ["input_ids", *["attention_mask"] * takes_mask]


def _run(model: Any, ids: np.ndarray) -> Any:
    tensor = torch.from_numpy(ids).long()
    return model(**dict(zip(_input_names(model), [tensor, torch.ones_like(tensor)], strict=False)))


def _probe(tokens: np.ndarray, length: int, mask: int | None) -> Batch:
    if mask is not None:
        return probe(tokens, length, mask)
    ids = np.stack([np.resize(tokens, length), np.resize(tokens[1:], length)])
    token_index = np.array([0, length // 2, 2 * length - 2])
    return Batch(ids, token_index, np.ones_like(token_index), ids.flat[token_index + 1])


def _require_causal(name: str, model: Any, tokens: np.ndarray, sizes: Sizes) -> None:
    """Check that what follows a token, be it other tokens or nothing, leaves its scores alone."""
    ids = _probe(tokens, min(_CHECKED_LENGTHS[1], sizes.max_tokens), None).ids
    half = ids.shape[1] // 2
    ids[1, :half] = ids[0, :half]
    whole, cut = (
        _run(model, some).logits[:, :half].log_softmax(-1) for some in (ids, ids[:, :half])
    )
    if not (error_bits := float((whole - cut).abs().max()) / math.log(2)) <= _TOLERANCE_BITS:
        raise FastclozeError(
            f"{name} is not causal, though its config says so: later tokens move a token's scores "
            f"by {error_bits:.2g} bits. A model that sees its target gives no surprisal."
        )


def _measure(model: Any, tokens: np.ndarray, mask: int | None) -> Sizes:
    """From what the model does, since configs name their sizes in many ways."""
    output = _run(model, _probe(tokens, 8, mask).ids)
    hidden = output.hidden_states[-1].shape[-1]
    if {tuple(state.shape) for state in output.hidden_states} != {(2, 8, hidden)}:
        raise ValueError("its hidden states are not one vector of one size for each token")
    stated = stated_limit(model.config.to_dict(), mask is None)
    # RoBERTa's kin count positions from just above the padding id.
    tables = (m for name, m in model.named_modules() if name.endswith(".position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return Sizes(
        n_layers=len(output.hidden_states) - 1,
        hidden=hidden,
        n_heads=getattr(model.config, "num_attention_heads", 1),
        intermediate=getattr(model.config, "intermediate_size", None) or 4 * hidden,
        vocabulary=output.logits.shape[-1],
        max_tokens=min(stated - (0 if padding is None else padding + 1), MAX_TRACED_TOKENS),
    )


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
        "inputs": dict.fromkeys(_input_names(model), axes),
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


def _compare(
    name: str,
    model: Any,
    architecture: Traced,
    weights: Weights,
    tokens: np.ndarray,
    mask: int | None,
    n_threads: int,
) -> None:
    """Tracing fixes whatever depended on the sample's length, so other lengths must be tried."""
    sizes = architecture.sizes
    run, largest = exact_model(architecture, weights, n_threads), 0.0
    lengths = {min(n, sizes.max_tokens) for n in (*_CHECKED_LENGTHS, MAX_TRACED_TOKENS)}
    for length in sorted(lengths, reverse=True):
        batch = _probe(tokens, length, mask)
        batch = replace(batch, width=np.ones_like(batch.width))
        if length > _CHECKED_LENGTHS[-1]:
            batch = batch.slice(0, 1 if mask is not None else 2)
        found, output = run(batch), _run(model, batch.ids)
        log_probs = output.logits.flatten(0, 1)[batch.token_index].double().log_softmax(-1).numpy()
        expected = [log_probs[np.arange(len(batch)), batch.target], log_probs.max(axis=1)]
        ours = [found["log_prob"], found["top_log_probs"][:, 0]]
        error_bits = float(np.abs(np.subtract(ours, expected)).max()) / math.log(2)
        states = np.array(
            [state.flatten(0, 1)[batch.token_index] for state in output.hidden_states]
        )
        gaps = np.array([found[f"layer_{n}"] for n in range(len(states))]) - states
        error = (np.linalg.norm(gaps, axis=2) / (np.linalg.norm(states, axis=2) + 1e-6)).max()
        if not (error_bits <= _TOLERANCE_BITS and error <= _TOLERANCE_OF_VECTORS):
            raise FastclozeError(
                f"The export of {name} does not match PyTorch at {length} tokens: scores differ "
                f"by {error_bits:.2g} bits and vectors by {error:.2%}.",
                "Use another model.",
            )
        largest = max(largest, error_bits)
    log.info(f"The export is within {largest:.5f} bit of PyTorch, up to {max(lengths):,} tokens.")
