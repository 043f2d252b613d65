"""Keep two processes apart, also on a cluster's disk that has no locks."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from fastcloze.errors import OUT, FastclozeError, log
from fastcloze.paths import AnyPath

_NO_LOCKS = {errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}


def has_locks(folder: Path) -> bool:
    """Try a lock in a folder. Any other fault there is left for the next write to report."""
    if os.name == "nt":
        return True
    import fcntl

    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in _NO_LOCKS
    return True


def lease(path: str | Path, **_: object) -> filelock.BaseFileLock:
    """Return a lock that is only a file. It lapses half a minute after its holder has died."""
    return filelock.SoftFileLease(f"{path}.lease")


@contextmanager
def cache_lock(entry: Path, work: str) -> Iterator[None]:
    """Hold a cache entry's lock for some work. On a shared disk, a lock may outlive its process."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        path = entry.with_name(f"{entry.name}.lock")
        lock = filelock.FileLock(path) if has_locks(entry.parent) else lease(path)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.warning(
            f"Waiting for another process that is {work}. If none is running, on this machine or "
            f"on another, remove {lock.lock_file}."
        )
        lock.acquire()
    except OSError as error:
        raise FastclozeError(
            f"Cannot write to the model cache {entry.parent}: {error.strerror}.",
            "Set FASTCLOZE_CACHE to a folder that you can write to.",
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def output_lock(folder: AnyPath) -> Iterator[None]:
    """Make the folder, and turn a second run away from it.

    S3 and some disks have no locks. Two runs of one command then write equal shards, each whole.
    """
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    if not (isinstance(folder, Path) and has_locks(folder)):
        yield
        return
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FastclozeError(
            f"Another fastcloze run is writing to {folder}.",
            f"Wait for it, or use another {OUT}. If none is running, remove {lock.lock_file}.",
        ) from None
    except OSError:
        pass  # Such as another user's lock file, which a killed run left in a shared folder.
    try:
        yield
    finally:
        with suppress(OSError):  # After the release, the file could be another run's lock.
            Path(lock.lock_file).unlink()
        lock.release()
