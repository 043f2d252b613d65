"""Refuse to run in a forked process that would hang.

A child inherits the thread pools of polars and ONNX Runtime without their threads, and then waits
for those threads for good. A child that is forked before any such pool exists is sound.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from fastcloze.errors import FastclozeError

_owner: int | None = None  # The process that started the pools.


def claim_thread_pools() -> None:
    """Call this before a model runs."""
    global _owner
    if _owner not in {None, os.getpid()}:
        raise FastclozeError(
            "This process was forked from one that had already run a model or used polars, and "
            "would hang.",
            'Start workers with multiprocessing.get_context("spawn"), to which an Engine can be '
            "sent. One Engine already uses every core.",
        )
    _owner = os.getpid()


def _look_for_polars() -> None:
    """The program may have used polars by itself. Linux then lists its pools' threads.

    An import alone starts others, such as polars-ooc-cleaner, which a child does without.
    """
    global _owner
    with suppress(OSError):
        names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
        if (
            _owner is None
            and "polars" in sys.modules
            and any(re.match(r"polars-\d|tokio", name) for name in names)
        ):
            _owner = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_look_for_polars)
