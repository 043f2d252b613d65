"""Keep a second run out of an output folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastcloze.errors import OUT, FastclozeError
from fastcloze.paths import AnyPath


@contextmanager
def locked(folder: AnyPath) -> Iterator[None]:
    """Make the folder, and hold its lock."""
    if not isinstance(folder, Path):  # S3 has no locks. Two runs of one command write equal shards.
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FastclozeError(
            f"Another fastcloze run is writing to {folder}.",
            f"Wait for it, or use another {OUT}. If none is running, remove {lock.lock_file}.",
        ) from None
    except (NotImplementedError, OSError):
        pass  # Some cluster file systems have no locks. Shards are still written atomically.
    try:
        yield
    finally:
        with suppress(OSError):  # After the release, the file could be another run's lock.
            Path(lock.lock_file).unlink()
        lock.release()
