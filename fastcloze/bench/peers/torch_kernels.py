"""Give a PyTorch model the fastest kernels that leave its numbers as they are."""

import timeit
from functools import cache, partial
from typing import Any

import torch
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_USUAL_TOKENS = 512  # Of a batch. oneDNN lays the weights out for that many.


def use_fastest_kernels(model: Any) -> Any:
    """Call this last: the model must not be moved or converted afterwards.

    PyTorch multiplies fp32 matrices with MKL, which on AMD's CPUs can have half the rate of the
    oneDNN that it also ships. GPT-2's GELU is written as eight passes, where one gives the same.
    """
    first = next(model.parameters())
    is_eligible = first.is_cpu and first.dtype == torch.float32
    wants_onednn = is_eligible and torch.backends.mkldnn.is_available() and _onednn_is_faster()
    for layer in model.modules():
        if isinstance(layer, NewGELUActivation):
            layer.forward = partial(torch.nn.functional.gelu, approximate="tanh")
        elif wants_onednn and isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            layer.forward = _onednn_matmul(weight, layer.bias)
    return model


def _onednn_matmul(weight: Any, bias: Any) -> Any:
    """These are the operators that `torch.compile` uses for frozen weights."""
    laid_out = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _USUAL_TOKENS)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, laid_out, bias, "none", [], "")


@cache
@torch.inference_mode()
def _onednn_is_faster() -> bool:
    layer, rows = torch.nn.Linear(768, 3072), torch.randn(_USUAL_TOKENS, 768)
    default, onednn = (
        min(timeit.repeat(partial(matmul, rows), number=1, repeat=5))
        for matmul in (layer, _onednn_matmul(layer.weight, layer.bias))
    )
    return onednn < default
