"""Build the GPU's kernel for the host, and let the CPU's back end stand in for CUDA's with it."""

import ctypes
import shutil
import subprocess
import sys
import threading
from unittest import mock

import onnxruntime as ort
import pytest

from fastcloze.kernels import cuda
from fastcloze.models.head import FusedHead
from fastcloze.runtime.backends import onnx_cpu
from fastcloze.runtime.backends.fused_head import FusedSession
from tests.support.helpers import ROOT

needs_cxx = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)


def build(path, threads, *flags):
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
    command = ["g++", "-O1", "-g", "-std=c++17", "-pthread", "-fno-strict-aliasing", *warnings]
    source = ["-I", cuda.SOURCE.parent, ROOT / "tests/kernels/cuda_on_host.cpp"]
    subprocess.run([*command, *flags, f"-DTHREADS={threads}", *source, "-o", path], check=True)
    return path


class _OnHost:
    _one_block = threading.Lock()

    def __init__(self, library, is_half):
        self._library, self._is_half = library, is_half

    def run(self, request, n_rows, results):
        with self._one_block:
            self._library.launch(ctypes.byref(request), n_rows, self._is_half)
        ctypes.memmove(results.ctypes.data, request.log_prob, results.nbytes)


class _WithAddresses:
    """A CPU session whose outputs are of the kind that a GPU's leaves on the device."""

    def __init__(self, session):
        self._session = session

    def run(self, feed):
        found = self._session.run(feed)
        return {name: ort.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in found.items()}


def host_as_a_gpu(library):
    """Return a patch that gives the CPU a GPU's heads, with the kernel from this library."""
    loaded, plain_open = ctypes.CDLL(str(library)), onnx_cpu.Backend.open

    def open_as_cuda(backend, graph, concurrent_batches=1):
        if type(graph).__name__ == "Distribution":  # The CPU's own is in NumPy.
            return onnx_cpu._Flushing(graph, 1, False, False)
        session = plain_open(backend, graph, concurrent_batches)
        if not isinstance(graph, FusedHead):
            return session
        is_half = graph.architecture.logit_type(graph.weights).itemsize == 2
        return FusedSession(graph, _WithAddresses(session), _OnHost(loaded, is_half))

    return mock.patch.object(onnx_cpu.Backend, "open", open_as_cuda)
