"""PyTorch, on the CPU or CUDA, for a model that no other route takes. It runs one batch at a time.

Each of its sessions does what the graph of that kind would, and the logits stay on the device.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fastcloze.errors import FastclozeError, Option, OptionError, first_line
from fastcloze.models.batch import Outputs
from fastcloze.models.graph import Body, Graph
from fastcloze.models.head import NextTokens
from fastcloze.runtime.backends import OutOfMemoryError, Setup, pytorch_model
from fastcloze.runtime.backends.pytorch_model import Split, Tensor
from fastcloze.runtime.device import DeviceError, cpu_flags

_ON_THE_DEVICE = {"features", "log_probs"}
_REDUCED_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 24}  # Logits. A CPU's then stay in its cache.
_OMP_PAUSE_SOFT = 1

Tensors = dict[str, Tensor]


@contextmanager
def _typed_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemoryError(str(error)) from error
        raise


@contextmanager
def _settings(setup: Setup) -> Iterator[None]:
    """These are the whole process's, so the caller gets its own back."""
    flags = torch.backends.cuda.matmul, torch.backends.cudnn
    n_threads, allowed = torch.get_num_threads(), [each.allow_tf32 for each in flags]
    torch.set_num_threads(setup.n_threads)
    for each in flags:
        each.allow_tf32 = setup.precision.uses_tf32
    try:
        with _typed_out_of_memory(), torch.no_grad():
            yield
    finally:
        torch.set_num_threads(n_threads)
        for each, was_allowed in zip(flags, allowed, strict=True):
            each.allow_tf32 = was_allowed


@dataclass(frozen=True)
class _Session:
    compute: Callable[[Tensors], Tensors]
    setup: Setup

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        with _settings(self.setup):
            device = str(self.setup.device)
            given = {
                name: value if name in _ON_THE_DEVICE else torch.tensor(value, device=device)
                for name, value in feed.items()
            }
            found = self.compute(given)
            return {n: x if n in _ON_THE_DEVICE else x.cpu().numpy() for n, x in found.items()}


class Backend:
    def __init__(self, setup: Setup, model: Split | None = None) -> None:
        gpu = setup.device.gpu
        if gpu is not None and gpu >= torch.cuda.device_count():
            raise DeviceError(
                f"This model runs in PyTorch, and PyTorch {torch.__version__} has no "
                f"{setup.device}.",
                f"Install one that is built for CUDA, or use {Option('device', 'cpu')}.",
            )
        self._setup, self._model = setup, model

    def __del__(self) -> None:
        self._model = None
        if torch and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def open(self, graph: Graph, concurrent_batches: int = 1) -> _Session:
        if isinstance(graph, NextTokens):
            return _Session(_next_tokens, self._setup)
        if isinstance(graph, Body):
            _require_possible(graph)
        model = self._model = self._model or self._loaded(graph)
        if isinstance(graph, Body):
            return _Session(partial(_body, model, graph.outputs), self._setup)
        return _Session(partial(_head, model, self._setup.device.breaks_ties), self._setup)

    def _loaded(self, graph: Graph) -> Split:
        config, folder = graph.architecture.config, graph.weights.path.parent
        how = config["objective"], config["runs_own_code"], self._setup.precision.float_type
        try:
            with _typed_out_of_memory(), pytorch_model.quiet():
                model = pytorch_model.load(folder, *how)[0].to(str(self._setup.device))
        except (FastclozeError, OutOfMemoryError):
            raise
        except Exception as error:
            raise DeviceError(
                f"transformers cannot load {folder} on {self._setup.device}: {first_line(error)}.",
                "If its version has changed, run `fastcloze export MODEL --overwrite`.",
            ) from error
        if self._setup.device.gpu is None and "sse4a" in cpu_flags():  # Only AMD's CPUs have it.
            _use_onednn(model)
        return Split(model, config["objective"], is_lean=config["is_lean"])


def release_threads() -> None:
    """End the calling thread's idle OpenMP threads, which come back when it next needs them.

    While there are more of them than cores, GNU's OpenMP sleeps after every operator, which can
    halve the speed of the thread that runs the model.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _use_onednn(model: Any) -> None:
    """PyTorch multiplies fp32 matrices with MKL, which on AMD's CPUs has half of oneDNN's rate."""

    def linear(weight: Tensor, bias: Tensor, rows: Tensor) -> Tensor:
        if rows.ndim < 2 or not rows.numel():  # An expert may get no rows.
            return torch.nn.functional.linear(rows, weight, bias)
        return torch.nn.functional.linear(rows.to_mkldnn(), weight, bias).to_dense()

    for layer in model.modules() if torch.backends.mkldnn.is_available() else ():
        if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32:
            layer.forward = partial(linear, layer.weight, layer.bias)


def _require_possible(body: Body) -> None:
    if body.outputs.lens:
        problem = "needs the direct route, and this model runs in PyTorch."
        raise OptionError(Option("lens"), problem, "Drop it.")
    if body.outputs.layers and not body.architecture.sizes.n_layers:
        raise FastclozeError("This model's hidden states are not one vector for each token.")


def _body(model: Split, outputs: Outputs, feed: Tensors) -> Tensors:
    rows = feed["token_indices"]
    features, states = model.layers(
        feed["input_ids"].long(), rows, with_states=bool(outputs.layers)
    )
    picked = [states[layer].flatten(0, 1)[rows].float() for layer in outputs.layers]
    if outputs.combine == "concat":
        picked = [torch.cat(picked, dim=1)]
    elif outputs.combine:
        picked = [sum(picked) / (len(picked) if outputs.combine == "mean" else 1)]
    pooled = ((feed["shares"] @ state[feed["pieces"]])[:, 0] for state in picked)
    found = dict(zip(outputs.vector_widths(1), pooled, strict=True))
    return found | {"features": features} if outputs.log_prob else found


def _head(model: Split, breaks_ties: bool, feed: Tensors) -> Tensors:
    """It takes the feed of a `KernelHead`."""
    logits, firsts = model.head(feed["features"][feed["rows"]]).float(), feed["first_targets"]
    size, parts = max(_REDUCED_AT_ONCE[logits.device.type] // logits.shape[1], 1), []
    for at in range(0, len(logits), size):
        some, edges = logits[at : at + size], firsts[at : at + size + 1]
        some.copy_(some.log_softmax(dim=1))
        row, targets = torch.repeat_interleave(edges.diff()), feed["targets"][edges[0] : edges[-1]]
        parts.append(found := _reduced(some, row, targets.long(), feed))
        if feed["is_ranked"]:
            ranked = zip(row.split(size), targets.long().split(size), strict=True)
            found["n_above"] = torch.cat([_n_above(some, *each, breaks_ties) for each in ranked])
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return joined | {"log_probs": logits}


def _reduced(log_probs: Tensor, row: Tensor, targets: Tensor, feed: Tensors) -> Tensors:
    found = {"log_prob": log_probs[row, targets]}
    if len(powers := feed["powers"]):
        by_power = [(log_probs * power).log_softmax(dim=1)[row, targets] for power in powers]
        found["tempered"] = torch.stack(by_power, dim=1)
    if len(classes := feed["token_classes"]):
        found["class_probs"] = log_probs.exp() @ classes.T
    if feed["is_ranked"]:
        found["top_log_probs"], found["top_ids"] = log_probs.max(dim=1, keepdim=True)
        found["entropy"] = -log_probs.exp().mul_(log_probs).nansum(dim=1)  # 0 times -inf is 0.
    return found


def _n_above(log_probs: Tensor, row: Tensor, targets: Tensor, breaks_ties: bool) -> Tensor:
    others, own = log_probs.index_select(0, row), log_probs[row, targets][:, None]
    if breaks_ties:
        ids = torch.arange(others.shape[1], device=others.device)
        return ((others > own) | (others == own) & (ids < targets[:, None])).sum(dim=1).int()
    return others.gt_(own).sum(dim=1).int()


def _next_tokens(feed: Tensors) -> Tensors:
    allowed = feed["log_probs"][feed["target_rows"]] + feed["masks"][feed["mask"]]
    top, ids = allowed.topk(int(feed["n_next"]))
    return {"next_log_probs": top, "next_ids": ids}
