"""Integer matmuls for the CPU: a C library that ONNX Runtime loads as custom operators.

`linear.h`, `attention.h` and `softmax.h` say what they compute. This module loads the library, and
`packing.py` prepares its weights.
"""

import ctypes
import os
import threading
from functools import cache
from typing import Any

from fastcloze.errors import FastclozeError
from fastcloze.kernels import build

DOMAIN = "fastcloze"  # Of the operators, which `operators.c` lists.
ACTIVATIONS = [None, "relu", "silu", "gelu", "gelu_tanh"]  # In the order of `enum Activation`.

_BUILD = "Where there is a C compiler (gcc or clang), run `python -m fastcloze.kernels`."
_registering = threading.Lock()


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(build.SOURCES / build.library_name()))
    loaded.fastcloze_instruction_set.restype = ctypes.c_char_p
    loaded.fastcloze_matrix_bytes.restype = ctypes.c_int64
    return loaded


def instruction_set() -> str | None:
    """Name the code that runs on this CPU, such as "avx512_vnni". None means that none does."""
    return None if why_unavailable() else library().fastcloze_instruction_set().decode()


def why_unavailable() -> str | None:
    """Say why the kernels cannot run here, and how to mend that. None means that they can."""
    chosen, choices = os.environ.get("FASTCLOZE_INSTRUCTION_SET"), [*build.INSTRUCTION_SETS, "none"]
    if chosen and chosen not in choices:
        problem = f"FASTCLOZE_INSTRUCTION_SET cannot be {chosen!r}."
        raise FastclozeError(problem, f"Choose from {', '.join(choices)}.")
    if cause := build.unsupported_platform():
        return f"{cause}."
    if not (build.SOURCES / build.library_name()).is_file():
        failure = build.SOURCES / build.FAILURE
        if failure.is_file():
            return f"when fastcloze was installed, {failure.read_text('utf-8')}. {_BUILD}"
        return f"they have not been built from the present source. {_BUILD}"
    try:
        if library().fastcloze_instruction_set():
            return None
    except OSError as error:
        return f"their library does not load ({error}). {_BUILD}"
    if chosen:
        return (
            f"FASTCLOZE_INSTRUCTION_SET is {chosen!r}, which this CPU does not run or the build "
            "has left out. Unset it."
        )
    return "this CPU lacks AVX2."


def register(session_options: Any) -> None:
    with _registering:
        session_options.register_custom_ops_library(library()._name)
