"""Run the real CUDA provider against stand-in libraries, and read what it asked of them."""

import re
import shutil
import sys
from collections import defaultdict
from importlib.metadata import distributions

import pytest

from tests.support.helpers import ROOT

_INSTALLED = {distribution.name.lower().replace("_", "-") for distribution in distributions()}

needs_dry_run = pytest.mark.skipif(
    sys.platform != "linux" or "onnxruntime-gpu" not in _INSTALLED or not shutil.which("gcc"),
    reason="the CUDA dry run needs Linux, onnxruntime-gpu and gcc",
)


def dry_run(*options):
    """What to put before a command."""
    return [sys.executable, ROOT / "tests/cuda/dry_run/run", *map(str, options), "--"]


def events(log, start=0):
    """Give the events that were logged after the first `start` bytes."""
    with log.open("rb") as file:
        file.seek(start)
        return [line.split(" ", 4)[4] for line in file.read().decode().splitlines()]


def unordered_work(log):
    """Return the lines at which a thread queued work on one stream while its work on another, such
    as a copy of the inputs, had not been waited for. Streams keep no order among themselves."""
    pending, faults = defaultdict(set), []  # The streams of each thread.
    for line in log.read_text().splitlines():
        _, _, thread, stream, event = line.split(" ", 4)
        if event in {"sync stream", "sync device"}:
            pending[thread] -= {stream} if event == "sync stream" else pending[thread]
        elif event.startswith(("kernel", "gemm", "copy", "memset")):
            if pending[thread] - {stream}:
                faults.append(line)
            pending[thread] = set() if re.match("copy d2h.*blocking=1", event) else {stream}
    return faults


def number(event, name):
    return int(re.search(rf"\b{name}=(\d+)", event)[1])


def is_attention(event):
    return event.startswith("kernel") and bool(
        re.search("flash_fwd(?!_splitkv_combine)|attention_kernel", event)
    )


def copied_back_bytes(log):
    return sum(number(event, "bytes") for event in log if event.startswith("copy d2h"))
