"""The devices, each with its own defaults."""

import ctypes
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import ClassVar

import psutil

from fastcloze.errors import FastclozeError, Option, OptionError
from fastcloze.runtime.cgroups import cpu_quota


class DeviceError(FastclozeError):
    """The device cannot be used. With `--device auto`, the run then moves to the CPU."""


@dataclass(frozen=True)
class Device:
    """The CPU."""

    gpu: int | None = None

    kind = "cpu"
    backend = "onnx_cpu"
    precision = "int16"
    max_batch_tokens = 2048
    max_head_logits = 1 << 23  # The head runs in slices of rows that make no more than this.
    max_compared_targets = 64  # Of one row. Sorting it costs about as much as ranking so many.
    shard_rows = 4096
    batches_in_flight: ClassVar[int | None] = None  # The CPU's is chosen for the work at hand.
    is_reference = True  # A bundle's stored results were computed on such a device.
    has_fused_head = False  # Whether its back end opens a `FusedHead`.
    breaks_ties = False  # By token id, in ranks. Only fp16 logits tie often enough to bias them.
    self_check_rounds = 1
    hints: ClassVar[tuple[str | Option, ...]] = ()  # What to try if the self-check fails here.
    # Models that stay open with different outputs. On the CPU each has its own copy of the weights.
    max_open_bodies = 3

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Gpu(Device):
    gpu: int = 0

    kind = "cuda"
    backend = "onnx_cuda"
    precision = "fp16"
    max_batch_tokens = 32_768
    max_head_logits = 1 << 27
    max_compared_targets = 256  # An estimate: ONNX Runtime sorts one row at a time.
    shard_rows = 131_072
    batches_in_flight = 2  # Two threads get a stream each, so copies overlap kernels.
    is_reference = False
    has_fused_head = True
    breaks_ties = True
    self_check_rounds = 25  # A fault in the order of two streams shows only now and then.
    hints = "another driver or onnxruntime-gpu version", Option("device", "cpu")
    max_open_bodies = 1  # Opening one is quick, since the weights stay, but each holds a workspace.

    def __str__(self) -> str:
        return f"cuda:{self.gpu}"


def parse_device(name: str) -> Device:
    """`auto` gives the first device to try."""
    if name == "auto":
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in {"", "-1"}
        return Device() if is_hidden or nvidia_driver() is None else Gpu()
    if match := re.fullmatch(r"cuda(?::(\d+))?", name):
        return Gpu(int(match[1] or 0))
    if name != "cpu":
        raise OptionError(
            Option("device"), f"cannot be {name!r}.", "Choose auto, cpu, cuda or cuda:N."
        )
    return Device()


def count_cores() -> int:
    """Count the cores that a scheduler gave this process, or else the machine's physical cores."""
    if hasattr(os, "sched_getaffinity") and len(cores := os.sched_getaffinity(0)) != os.cpu_count():
        return within_allotment(len(cores))
    return within_allotment(psutil.cpu_count(logical=False) or 1)


def within_allotment(n_cores: int) -> int:
    """Cut a count of cores down to a cgroup's CPU quota, and to what Slurm gave this task."""
    by_slurm = os.environ.get("SLURM_CPUS_PER_TASK", "")
    limits = cpu_quota(), int(by_slurm) if by_slurm.isdecimal() else None
    return min([n_cores, *filter(None, limits)])


@cache
def cpu_flags() -> frozenset[str]:
    """The CPU's instruction sets, as Linux names them. Elsewhere they are not known."""
    info = Path("/proc/cpuinfo")
    found = info.is_file() and re.search(r"^(?:flags|Features)\s*:(.*)", info.read_text(), re.M)
    return frozenset(found[1].split() if found else ())


def count_gpus() -> int:
    """The number of GPUs that CUDA_VISIBLE_DEVICES shows."""
    driver, count = nvidia_driver(), ctypes.c_int(0)
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


def nvidia_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
