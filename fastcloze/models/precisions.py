"""The one table of precisions. The command line imports it, so it stays light."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Precision:
    name: str
    weights: str  # Which of a model's weight files it runs on.
    tolerance_bits: float  # How far the self-check lets one score be from fp32 on the CPU.
    max_mean_error_bits: float = 0  # A model whose mean error is larger is refused.
    max_error_bits: float = math.inf  # So is one whose largest error is.
    min_cosine: float = 0.999  # The self-check's limit for vectors.
    float_type: str = "float32"  # Of the weights, and of the values that pass between layers.
    backend: str | None = None  # A module of `runtime.backends`. By default, the device's own.
    is_for_gpus: bool = True
    uses_tf32: bool = False
    weight_bytes: int = 4  # Of each weight, in the memory of the device that runs it.
    is_calibrated: bool = False  # It needs the direct route, and fp32 weights to be measured by.
    fast_with: tuple[str, ...] = ()  # Any of these CPU flags makes it much faster than fp32.
    uses_kernels: bool = False  # Its matmuls run in `fastcloze.kernels`, where those are built.
    needs_kernels: bool = False  # It has no other way to run.
    weights_version: int = 1  # Raised when they are made in a new way, which outdates cached ones.
    fallback: str | None = None  # What a run falls to, if this precision was a default and fails.

    @property
    def is_exact(self) -> bool:
        return self == EXACT


EXACT = Precision("fp32", weights="fp32", tolerance_bits=0.01)

_HALF = Precision(
    "fp16",
    weights="fp16",
    tolerance_bits=0.25,
    max_mean_error_bits=0.05,
    float_type="float16",
    weight_bytes=2,
    fallback="tf32",
)

# A GPU rounds the inputs of its matmuls as fp16 does, but keeps the range of fp32.
_TENSOR_FLOAT = Precision(
    "tf32", "fp32", tolerance_bits=0.25, max_mean_error_bits=0.05, uses_tf32=True, fallback="fp32"
)

_BRAIN_FLOAT = Precision(
    "bf16",
    weights="fp32",
    tolerance_bits=1,
    max_mean_error_bits=0.15,
    min_cosine=0.995,
    backend="openvino_cpu",
    weight_bytes=2,
    is_for_gpus=False,
    fast_with=("avx512_bf16", "amx_bf16"),
)

# The matrices are quantized as they are loaded, so it needs no weights of its own.
_INT16 = Precision(
    "int16",
    weights="fp32",
    tolerance_bits=0.1,
    max_mean_error_bits=0.02,
    min_cosine=0.9999,
    is_for_gpus=False,
    weight_bytes=2,
    uses_kernels=True,
    needs_kernels=True,
)

# Nobody chose the CPU's default, so it is held to narrower limits, and is always measured.
DEFAULT_INT16 = replace(_INT16, max_mean_error_bits=0.005, max_error_bits=0.05, fallback="fp32")

_INT8 = Precision(
    "int8",
    weights="int8",
    tolerance_bits=2,
    max_mean_error_bits=0.25,
    min_cosine=0.97,
    is_for_gpus=False,
    fast_with=("avx512_vnni", "avx_vnni", "amx_int8"),
    weight_bytes=1,
    is_calibrated=True,
    uses_kernels=True,
    weights_version=2,
)

PRECISIONS = {
    each.name: each for each in (EXACT, _TENSOR_FLOAT, _HALF, _BRAIN_FLOAT, _INT16, _INT8)
}
