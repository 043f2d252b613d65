"""The cache's place, checksums, and writes that either happen whole or not at all."""

import errno
import hashlib
import os
import re
import tempfile
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from fastcloze.errors import FastclozeError, Option, ResumableError, first_line
from fastcloze.paths import AnyPath, S3Path

TEMPORARY_SUFFIX = ".fastcloze-tmp"
Stamp = tuple[int, int]

_MOST_CACHED = 1000  # Small files of one kind.
_NO_SPACE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# How file systems, among them some network mounts, say that they cannot sync a folder.
_CANNOT_SYNC_FOLDERS = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EBADF}


def cache_folder() -> Path:
    if moved := os.environ.get("FASTCLOZE_CACHE"):
        return Path(os.path.expanduser(moved)).resolve()  # noqa: PTH111 (pathlib's can raise)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastcloze"


def keep_cached(path: Path, content: bytes) -> None:
    """Store a small file, and drop the oldest of its kind. A read-only cache costs only time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if len(kept := list(path.parent.iterdir())) >= _MOST_CACHED:
            min(kept, key=lambda old: old.stat().st_mtime).unlink()
        with atomic(path) as temporary:
            temporary.write_bytes(content)


def cached(kind: str, key: object, compute: Callable[[], bytes]) -> bytes:
    """A file begins with the checksum of its key and content, so nothing else can pass for it."""
    path = cache_folder() / kind / text_checksum(key)
    with suppress(OSError):
        seal, _, content = path.read_bytes().partition(b"\n")
        if seal == text_checksum(path.name, content).encode():
            return content
    content = compute()
    keep_cached(path, text_checksum(path.name, content).encode() + b"\n" + content)
    return content


def checksum(path: AnyPath) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def stamp(path: AnyPath) -> Stamp | None:
    """Return a file's size and the time of its last change, or None if it is absent."""
    stat = path.stat() if path.is_file() else None
    return None if stat is None else (stat.st_size, stat.st_mtime_ns)


def text_checksum(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")


def remove_temporary_files(folder: AnyPath, name: str = "") -> None:
    """Remove what killed runs left in a folder while they wrote the file `name`, or any file."""
    of_name = rf"\.{re.escape(name) or '.+'}\.[0-9a-f]{{8}}{re.escape(TEMPORARY_SUFFIX)}"
    if isinstance(folder, Path):  # An upload's temporary file is never on S3.
        for path in folder.glob(f".*{TEMPORARY_SUFFIX}"):
            if re.fullmatch(of_name, path.name):
                with suppress(OSError):  # Another user's, in a shared folder.
                    path.unlink()


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's list of names, have reached the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in _CANNOT_SYNC_FOLDERS and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: AnyPath) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` if the block succeeds."""
    if isinstance(path, S3Path):
        with tempfile.TemporaryDirectory(prefix="fastcloze-") as folder:
            yield Path(folder) / path.name
            path.upload(Path(folder) / path.name)
        return
    temporary = temporary_name(path).absolute()  # See `for_arrow`.
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def system_cause(error: BaseException) -> str | None:
    """What the system or S3 said against a read or a write. None for any other kind of error."""
    if number := _error_number(error):
        return os.strerror(number)
    return first_line(error) if isinstance(error, OSError) else None


def system_problem(error: BaseException, out: AnyPath) -> str | None:
    """Blame the output for a system error, unless the error names a file that lies elsewhere."""
    if not (cause := system_cause(error)):
        return None
    named = getattr(error, "filename", None)
    if isinstance(named, str) and out.name not in named and Path(named).is_file():
        return f"Cannot use {named}: {cause}."
    return f"Cannot write to {out}: {cause}."


def _error_number(error: BaseException) -> int | None:
    """polars and tokenizers raise errors of their own, with the system's number in the text."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    match = re.search(r"\(os error (\d+)\)|\[Errno (\d+)\]", str(error))
    return int(match[1] or match[2]) if match else None


@contextmanager
def explained(out: AnyPath | None) -> Iterator[None]:
    """Turn any failure of a block that writes to `out` into a message with its cause."""
    try:
        yield
    except FastclozeError:
        raise
    except Exception as error:
        if out and (problem := system_problem(error, out)):
            raise ResumableError(problem, "Mend that first.") from error
        if isinstance(error, MemoryError):
            hint = f"Lower {Option('shard_rows')} or {Option('max_batch_tokens')}."
            raise ResumableError("Out of memory.", hint) from error
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise ResumableError(
            f"The run failed with {type(error).__name__}: {first_line(error)} (in "
            f"{Path(place.filename).name}, line {place.lineno}).",
            "Please report this.",
        ) from error


@contextmanager
def writing_to_cache() -> Iterator[None]:
    """Blame the cache if the disk fills up in the block. Other errors may be those of a read."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FastclozeError) or _error_number(error) not in _NO_SPACE:
            raise
        raise FastclozeError(
            f"Cannot write to the model cache {cache_folder()}: {system_cause(error)}.",
            "Make room there, or set FASTCLOZE_CACHE to a folder on another disk.",
        ) from error
