"""The hardware: what it is, how fast it multiplies matrices, and how much memory a run takes."""

import os
import platform
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from fastcloze import kernels
from fastcloze.engine.executor import Executor
from fastcloze.models.builder import Builder
from fastcloze.models.graph import Graph, GraphOutputs
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.models.weights import write_weights
from fastcloze.runtime.backends import Setup, backend_for
from fastcloze.runtime.device import Device, cpu_flags

_PACKAGES = ["fastcloze", "onnxruntime-gpu", "onnxruntime", "tokenizers", "pyarrow", "numpy"]


def describe(device: Device, packages: Iterable[str] = ()) -> dict[str, Any]:
    cpu = platform.processor()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {"python": platform.python_version()}
    for package in [*_PACKAGES, *packages]:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "system": platform.platform(),
        "cpu": cpu,
        "cpu_flags": sorted(cpu_flags() & {f for p in PRECISIONS.values() for f in p.fast_with}),
        "kernels": kernels.instruction_set(),
        "cores": psutil.cpu_count(logical=False),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": _ask_gpu(device, "name,driver_version,memory.total"),
        "versions": versions,
    }


def is_fast_here(precision: str) -> bool:
    return bool(cpu_flags() & set(PRECISIONS[precision].fast_with))


def gpu_memory_bytes(device: Device) -> int | None:
    """In use on the whole card. ONNX Runtime keeps what it takes, so after a run it is the peak."""
    used = re.match(r"\d+", _ask_gpu(device, "memory.used") or "")
    return int(used[0]) << 20 if used else None


def _ask_gpu(device: Device, fields: str) -> str | None:
    if device.gpu is None:
        return None
    with suppress(OSError, IndexError, subprocess.SubprocessError):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        card = visible.split(",")[device.gpu] if visible else device.gpu
        query = ["nvidia-smi", f"--id={card}", f"--query-gpu={fields}", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=30).strip()
    return None


@dataclass(frozen=True)
class _Matmuls(Graph):
    """A chain of large square matmuls, which reads one row back."""

    holds_the_model = False
    count: int

    def write(self, g: Builder) -> GraphOutputs:
        x = g.lookup("square.weight", g.input("rows", np.int64, ["rows"]))
        for _ in range(self.count):
            x = g.linear(x, "square")
        return {"row": (g.upcast(g.op("Gather", x, g.constant([0]))), np.float32)}


def matmul_timer(executor: Executor, scratch: Path, seconds: float) -> Callable[[], float]:
    """Each call times large square matmuls on the device for that long, and gives FLOP/s."""
    device = executor.setup.device
    # On the CPU every precision is compared with matmuls in fp32.
    size, n_matmuls = (2048, 1) if device.is_reference else (8192, 8)
    precision = EXACT if device.is_reference else PRECISIONS[executor.setup.precision.name]
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32) / size**0.5
    tensors = [("square.weight", matrix.astype(precision.float_type))]
    weights = write_weights(scratch, precision.weights, tensors)
    backend = backend_for(Setup(device, precision, executor.config.threads))
    session = backend.open(_Matmuls(executor.model.bundle.architecture, weights, n_matmuls))

    feed = {"rows": np.arange(size)}
    session.run(feed)

    def rate() -> float:
        started, n_calls = time.perf_counter(), 0
        while not n_calls or time.perf_counter() - started < seconds:
            session.run(feed)
            n_calls += 1
        return 2 * n_calls * n_matmuls * size**3 / (time.perf_counter() - started)

    return rate


@contextmanager
def memory_samples() -> Iterator[list[int]]:
    """This process's resident bytes, sampled during the block."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()
