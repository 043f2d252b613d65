"""Treat numbers below 1e-38 as 0 while a model runs.

Causal attention makes such a number for every token that it hides, and Intel's CPUs handle each one
in microcode, which doubles the time of attention. ONNX Runtime can switch this off only in its own
threads, and not in those that call it.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

CAN_FLUSH = platform.system() == "Linux" and platform.machine() == "x86_64"

_C_MATH = ctypes.CDLL("libm.so.6") if CAN_FLUSH else None
_Environment = ctypes.c_uint32 * 8  # C's fenv_t, whose last field is the MXCSR register.
_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 0x8000, 0x0040


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """This applies to the calling thread, which gets its own setting back afterwards."""
    if _C_MATH is None:
        yield
        return
    _C_MATH.fegetenv(before := _Environment())
    _C_MATH.fesetenv(_Environment(*before[:-1], before[-1] | _FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO))
    try:
        yield
    finally:
        _C_MATH.fesetenv(before)
