"""The INCOMPLETE marker, which is also the lock that keeps a second run out of a folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastcloze.engine.write.footer import INCOMPLETE
from fastcloze.errors import FastclozeError
from fastcloze.files import sync

_TEXT = "This fastcloze run is unfinished, and rows are missing. Run the same command to resume.\n"


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """The marker is removed only if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / INCOMPLETE
    with marker.open("a") as file:
        if not _lock(file.fileno()) or not os.fstat(file.fileno()).st_nlink:
            raise FastclozeError(
                f"Another fastcloze run is writing to {folder}. Wait for it, or use another --out."
            )
        if not file.tell():
            file.write(_TEXT)
            file.flush()
        sync(folder)
        yield
        if sys.platform == "win32":
            file.close()
        marker.unlink()
    sync(folder)


def _lock(descriptor: int) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # Some cluster file systems have no locks. Shards are still written atomically.
    return True
