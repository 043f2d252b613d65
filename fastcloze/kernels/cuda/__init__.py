"""The GPU's kernel, `head.cu`. NVRTC compiles it on first use, so the user needs no compiler."""

import ctypes
import os
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from fastcloze.files import cached, checksum

SOURCE, HEADER = (Path(__file__).with_name(name) for name in ("head.cu", "head.h"))
THREADS = 256  # As in head.h.


class KernelError(Exception):
    """The kernel cannot be compiled, loaded or launched. The message is a clause with the cause."""


class Request(ctypes.Structure):
    """The kernel's argument, which head.h describes."""

    _fields_ = [
        *((name, c_void_p) for name in ("logits", "bias", "classes", "first_targets", "targets")),
        *((name, c_void_p) for name in ("powers", "log_prob", "class_probs", "tempered")),
        *((name, c_void_p) for name in ("n_above", "entropy", "top_log_probs", "top_ids")),
        ("n_tokens", c_int),
        ("row_width", c_int),
        ("n_powers", c_int),
        ("cap", c_float),
    ]


def cubin(sm: int, cuda_major: int) -> bytes:
    """Return the kernel's code for a compute capability, such as 90, from the cache if it is there.

    Unlike PTX, a cubin also loads with a driver that is some minor versions older than NVRTC.
    """
    key = checksum(SOURCE), checksum(HEADER), sm, cuda_major
    return cached("cuda", key, partial(compiled, sm, cuda_major))


def compiled(sm: int, cuda_major: int) -> bytes:
    nvrtc, program, size = _nvrtc(cuda_major), c_void_p(), c_size_t()
    header = [(c_char_p * 1)(part) for part in (HEADER.read_bytes(), HEADER.name.encode())]
    nvrtc.nvrtcCreateProgram(byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 1, *header)
    options = [f"--gpu-architecture=sm_{sm}".encode(), b"--std=c++17"]
    try:
        if status := nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * 2)(*options)):
            nvrtc.nvrtcGetProgramLogSize(program, byref(size))
            nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value + 1))
            complaint = log.value.decode(errors="replace").strip().partition("\n")[0]
            raise KernelError(f"NVRTC failed for sm {sm} ({complaint or f'status {status}'})")
        nvrtc.nvrtcGetCUBINSize(program, byref(size))
        nvrtc.nvrtcGetCUBIN(program, code := ctypes.create_string_buffer(size.value))
        return code.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _nvrtc(cuda_major: int) -> ctypes.CDLL:
    """Load NVRTC from NVIDIA's wheel, which the `cuda` extras bring, or else from the system."""
    name = f"nvrtc64_{cuda_major}0_0.dll" if os.name == "nt" else f"libnvrtc.so.{cuda_major}"
    wheels = find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or []
    path = next((path for folder in folders for path in Path(folder).rglob(name)), None)
    try:
        # NVRTC asks for this library by its bare name, and so finds it only if it is loaded.
        for builtins in path.parent.glob("*nvrtc-builtins*") if path else ():
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path or name))
    except OSError as error:
        raise KernelError(f"NVRTC does not load ({error})") from error
