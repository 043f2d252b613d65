"""The GPU's fused head: a graph makes the logits, and our own kernel reduces them where they lie.

ONNX Runtime waits for its stream before a run returns. So the kernel is launched on the logits'
address through the driver, with no custom operator.
"""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any, Protocol

import numpy as np
import onnxruntime as ort

from fastcloze.kernels import cuda
from fastcloze.kernels.cuda import KernelError, Request
from fastcloze.models.head import FusedHead
from fastcloze.runtime.backends import Session
from fastcloze.runtime.device import nvidia_driver

_MAJOR, _MINOR = 75, 76  # The driver's CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_ numbers.
_THREADS_OWN_STREAM = c_void_p(2)  # CU_STREAM_PER_THREAD, so that two batches overlap.


class Kernel(Protocol):
    def run(self, request: Request, n_rows: int, results: np.ndarray) -> None:
        """Reduce the rows, and fill `results` with the bytes from `request.log_prob` on."""


class FusedSession:
    """It takes the feed of a `KernelHead`, and gives the outputs that were asked for."""

    def __init__(self, graph: FusedHead, session: Session, kernel: Kernel) -> None:
        self._model, self._session, self._kernel = graph.architecture, session, kernel

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        buffer, output_names = _buffer(feed)
        as_bytes = buffer.reshape(1).view(np.uint8)
        on_device = self._session.run({**feed, "buffer": as_bytes})
        logits, start = on_device["bare_logits"], on_device["buffer_copy"].data_ptr()
        offsets = {name: field[1] for name, field in (buffer.dtype.fields or {}).items()}
        request = Request(
            logits=logits.data_ptr(),
            bias=on_device["bias"].data_ptr() if "bias" in on_device else None,
            n_tokens=self._model.sizes.vocabulary,
            row_width=self._model.n_logits,
            n_powers=len(feed["powers"]),
            cap=self._model.logit_cap or 0,
            **{name: start + offset for name, offset in offsets.items()},
        )
        self._kernel.run(request, len(feed["rows"]), as_bytes[offsets["log_prob"] :])
        return {name: buffer[name] for name in output_names} | {"bare_logits": logits}


def _buffer(feed: Mapping[str, Any]) -> tuple[np.ndarray, list[str]]:
    """Return one record with the kernel's small inputs and room for its outputs, and the outputs'
    names. One copy takes it to the device, and one brings the outputs back."""
    n_rows, n_targets = len(feed["rows"]), len(feed["targets"])
    inputs = {name: feed[name].astype(np.int32) for name in ("first_targets", "targets")}
    outputs = {"log_prob": np.full(n_targets, np.nan, np.float32)}
    if len(classes := feed["token_classes"]):  # They come first, where they are aligned.
        inputs = {"classes": classes.astype(np.float32, copy=False)} | inputs
        outputs["class_probs"] = np.full((n_rows, 2), np.nan, np.float32)
    if len(powers := feed["powers"]):
        inputs["powers"] = powers
        outputs["tempered"] = np.full((n_targets, len(powers)), np.nan, np.float32)
    if feed["is_ranked"][0]:
        shapes = {"n_above": (n_targets,), "entropy": (n_rows,), "top_log_probs": (n_rows, 1)}
        outputs |= {name: np.full(shape, np.nan, np.float32) for name, shape in shapes.items()}
        outputs["top_ids"] = np.zeros((n_rows, 1), np.int32)
    parts = inputs | outputs
    layout = np.dtype([(name, part.dtype, part.shape) for name, part in parts.items()], align=True)
    return np.array(tuple(parts.values()), layout), list(outputs)


class _OnGpu:
    """The kernel in a GPU's primary context, which is the one that ONNX Runtime uses."""

    def __init__(self, gpu: int, dtype: str) -> None:
        if not ort.cuda_version:
            raise KernelError("this build of ONNX Runtime does not name its version of CUDA")
        self._driver = nvidia_driver()
        device, major, minor = c_int(), c_int(), c_int()
        self._context, module, self._function = c_void_p(), c_void_p(), c_void_p()
        self._call("cuDeviceGet", byref(device), gpu)
        self._call("cuDeviceGetAttribute", byref(major), _MAJOR, device)
        self._call("cuDeviceGetAttribute", byref(minor), _MINOR, device)
        code = cuda.cubin(10 * major.value + minor.value, int(ort.cuda_version.split(".")[0]))
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        with self._in_context():
            self._call("cuModuleLoadData", byref(module), code)
            name = f"fused_head_{dtype}".encode()
            self._call("cuModuleGetFunction", byref(self._function), module, name)

    def run(self, request: Request, n_rows: int, results: np.ndarray) -> None:
        shape, stream = (n_rows, 1, 1, cuda.THREADS, 1, 1), _THREADS_OWN_STREAM
        arguments = (c_void_p * 1)(ctypes.addressof(request))
        copied = c_void_p(results.ctypes.data), c_uint64(request.log_prob), c_size_t(results.nbytes)
        with self._in_context():
            self._call("cuLaunchKernel", self._function, *shape, 0, stream, arguments, None)
            self._call("cuMemcpyDtoHAsync_v2", *copied, stream)
            self._call("cuStreamSynchronize", stream)

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        assert self._driver
        if status := self._driver[name](*arguments):
            self._driver.cuGetErrorString(status, byref(text := c_char_p()))
            raise KernelError(f"CUDA failure {status} in {name}: {(text.value or b'').decode()}")


@cache
def kernel_on(gpu: int, dtype: str) -> Kernel:
    """Load the kernel for logits of a NumPy type. It stays loaded, and holds no workspace."""
    return _OnGpu(gpu, dtype)
