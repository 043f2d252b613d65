"""The memory and the CPU time that this process may use, under Linux's cgroups v1 and v2.

Slurm and containers set their limits there. A limit on any group above the process's own binds it
too, and one that passes a memory limit is killed, with no error that could be caught.
"""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

PROC = Path("/proc/self")

# A group's limit, its usage, and the prefix of the statistics that cover the groups below it too.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),  # v2
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # v1
]
_NO_LIMIT = 1 << 62  # Where v2 writes "max", v1 has a number above this.


def total_memory() -> int:
    """Return the bytes of memory that the machine has, or the tightest limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    """Return the bytes that can still be taken, on the machine and under every limit."""
    left = (max(limit - used, 0) for limit, used in _memory_limits())
    return min([psutil.virtual_memory().available, *left])


def cpu_quota() -> int | None:
    """Return the tightest CPU quota in cores, rounded up, or None if there is none."""
    quotas = []
    for group in _groups(PROC, "cpu"):
        stated = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(stated) == 2 and stated[0].isdigit():  # Otherwise it is "max" or -1.
            quotas.append(math.ceil(int(stated[0]) / int(stated[1])))
    return min(quotas, default=None)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each limit and the bytes in use under it, less the page cache, which is reclaimable.

    Active pages count as reclaimable too: a model's files are read twice, which makes them active.
    """
    for group in _groups(PROC, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if 0 < (limit := _number(group / limit_file)) < _NO_LIMIT:
                words = _words(group / "memory.stat")
                stats = dict(zip(words[::2], words[1::2], strict=True))
                cached = sum(int(stats.get(f"{prefix}{s}_file", 0)) for s in ("active", "inactive"))
                yield limit, max(_number(group / usage_file) - cached, 0)


@cache
def _groups(proc: Path, controller: str) -> list[Path]:
    """List the folders of the process's group and of all the visible groups above it."""
    own: dict[str, PurePosixPath] = {}  # By controller. That of v2 has no name.
    for line in _text(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    groups = []
    for line in _text(proc / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        is_v1 = kind == "cgroup" and controller in options.split(",")
        if (is_v1 or kind == "cgroup2") and (group := own.get(controller if is_v1 else "")):
            # A container may have only its own part of the tree mounted.
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            groups += [mount_point / level for level in (below, *below.parents)]
    return groups


def _number(file: Path) -> int:
    """Return the number in a file, or 0 if it has none."""
    text = _text(file).strip()
    return int(text) if text.isdigit() else 0


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    """Return a file's text, or none if this system lacks the file or hides it."""
    try:
        return file.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""
