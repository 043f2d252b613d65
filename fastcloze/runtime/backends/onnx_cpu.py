"""ONNX Runtime on the CPU, and what its CUDA back end shares."""

import ctypes
import platform
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime as ort

from fastcloze import kernels
from fastcloze.models.body_variants import FirstTokens
from fastcloze.models.graph import Graph, serialized
from fastcloze.models.head import Distribution
from fastcloze.models.kernel_builder import PACKED
from fastcloze.models.packed_weights import pack_matrix
from fastcloze.runtime.backends import OutOfMemoryError, Setup

CAN_FLUSH = platform.system() == "Linux" and platform.machine() == "x86_64"

_C_MATH = ctypes.CDLL("libm.so.6") if CAN_FLUSH else None
_Environment = ctypes.c_uint32 * 8  # C's fenv_t, whose last field is the MXCSR register.
_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 0x8000, 0x0040
LOG_ONLY_FATAL = 4  # Errors reach us as exceptions, and some (out of memory) are handled.

_OUT_OF_MEMORY = re.compile(
    "Failed to allocate memory|is smaller than requested bytes|out of memory|ALLOC_FAILED|bad_alloc"
    "|resource allocation failed"  # From cuBLAS, whose handles are made in mid-run.
    # CudaCall writes its cause into one static buffer. So when two batches in flight both run out,
    # one may find it blank. Any other fault comes again with its cause, on the smaller batch.
    r"|onnxruntime::CudaCall.*\]\s*$"
)


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Treat numbers below 1e-38 as 0 in this thread, as ONNX Runtime can only in its own.

    Causal attention makes such a number for every token that it hides, and Intel's CPUs handle each
    one in microcode, which doubles the time of attention.
    """
    if _C_MATH is None:
        yield
        return
    _C_MATH.fegetenv(before := _Environment())
    _C_MATH.fesetenv(_Environment(*before[:-1], before[-1] | _FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO))
    try:
        yield
    finally:
        _C_MATH.fesetenv(before)


@contextmanager
def typed_out_of_memory() -> Iterator[None]:
    """ONNX Runtime tells a lack of memory from other faults only by the message."""
    try:
        yield
    except Exception as error:
        if _OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemoryError(str(error)) from error
        raise


def session_options(graph: Graph, threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = LOG_ONLY_FATAL
    if graph.is_hand_built:
        # It is written fused, and the graph that tests check is the one that runs.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # Batch shapes hardly ever repeat.
    options.intra_op_num_threads = threads
    # Each graph has its own threads, which must not spin while the next graph runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    folder = str(graph.weights.path.parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return options


def input_types(session: ort.InferenceSession) -> dict[str, str]:
    return {given.name: given.type for given in session.get_inputs()}


def typed_feed(types: Mapping[str, str], feed: Mapping[str, Any]) -> dict[str, Any]:
    """Pick a graph's inputs from a feed, as int64 where the graph takes that.

    On Windows, NumPy 1 makes int32 by default, and ONNX Runtime converts nothing.
    """
    inputs = {name: feed[name] for name in types}
    for name, value in inputs.items():
        if types[name] == "tensor(int64)" and isinstance(value, np.ndarray):
            inputs[name] = value.astype(np.int64, copy=False)
    return inputs


class Session:
    def __init__(
        self, graph: Graph, options: ort.SessionOptions, provider: Any, uses_kernels: bool = False
    ) -> None:
        if uses_kernels:
            kernels.register(options)
        self.session = ort.InferenceSession(
            serialized(graph, uses_kernels), options, providers=[provider], enable_fallback=False
        )
        self.input_types = input_types(self.session)
        self.output_names = [output.name for output in self.session.get_outputs()]
        self.run_options = ort.RunOptions()
        self.run_options.log_severity_level = LOG_ONLY_FATAL

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        needed = typed_feed(self.input_types, feed)
        with typed_out_of_memory():
            arrays = self.session.run(self.output_names, needed, self.run_options)
        return dict(zip(self.output_names, arrays, strict=True))


class _Flushing:
    """A session that takes denormal numbers for 0."""

    def __init__(
        self, graph: Graph, threads: int, skips_prepacking: bool, uses_kernels: bool
    ) -> None:
        options = session_options(graph, threads)
        options.add_session_config_entry("session.set_denormal_as_zero", str(int(CAN_FLUSH)))
        options.add_session_config_entry("session.disable_prepacking", str(int(skips_prepacking)))
        with denormals_flushed():  # The first session would otherwise change this thread for good.
            self._session = Session(graph, options, "CPUExecutionProvider", uses_kernels)
        self.packed_names = [name for name in self._session.input_types if name.startswith(PACKED)]
        self.packed: dict[str, np.ndarray] = {}

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        with denormals_flushed():
            return self._session.run({**feed, **self.packed})


class _RowByRow(_Flushing):
    """`Distribution` in NumPy, which is three times as fast on one thread, because a row stays in
    the cache for all of its passes. ONNX Runtime is better at finding several top tokens."""

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if feed["top_k"][0] > 1:
            return super().run(feed)
        log_probs = feed["log_probs"]
        n_above, entropy = np.empty((2, len(log_probs)), np.float32)
        top_ids = np.empty((len(log_probs), 1), np.int64)
        with denormals_flushed(), np.errstate(all="ignore"):
            for at, row in enumerate(log_probs):
                top_ids[at] = row.argmax()
                n_above[at] = np.count_nonzero(row > feed["thresholds"][at])
                entropy[at] = -(np.exp(row) * row).sum()
        top = np.take_along_axis(log_probs, top_ids, axis=1)
        return {"n_above": n_above, "entropy": entropy, "top_log_probs": top, "top_ids": top_ids}


class Backend:
    def __init__(self, setup: Setup) -> None:
        self._n_threads, self._skips_prepacking = setup.n_threads, setup.skips_prepacking
        self._uses_kernels = setup.uses_kernels
        self._packed: dict[str, np.ndarray] = {}  # They outlast the sessions, which all share them.

    def open(self, graph: Graph, concurrent_batches: int = 1) -> _Flushing:
        """Each run has the thread that calls it, and all runs share the remaining threads."""
        threads = self._n_threads - concurrent_batches + 1
        if isinstance(graph, FirstTokens):  # Its last bit, which int8 shows, depends on them.
            threads = 1
        kind = _RowByRow if isinstance(graph, Distribution) else _Flushing
        skips_prepacking = self._skips_prepacking or not graph.is_run_often
        session = kind(graph, threads, skips_prepacking, self._uses_kernels)
        self._pack(graph, [name for name in session.packed_names if name not in self._packed])
        session.packed = {name: self._packed[name] for name in session.packed_names}
        return session

    def _pack(self, graph: Graph, names: list[str]) -> None:
        def packed(name: str) -> np.ndarray:
            return pack_matrix(graph.architecture, graph.weights, name.removeprefix(PACKED))

        try:
            with ThreadPoolExecutor(self._n_threads, "fastcloze-pack") as pool:
                self._packed.update(zip(names, pool.map(packed, names), strict=True))
        except MemoryError as error:
            raise OutOfMemoryError(str(error)) from error
