"""Local paths and s3:// addresses behind one interface: the part of `Path` that fastcloze uses.

`S3Path` only forwards to `pyarrow.fs`. universal-pathlib cannot stand in for it: it reaches S3
through s3fs, which pins botocore against the boto3 of cluster images, and it takes another client
only if that is registered for the whole process.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

from fastcloze.errors import OUT, FastclozeError, Option


@dataclass(frozen=True)
class S3Path:
    key: str  # Begins with the bucket's name.

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> S3Path:
        return S3Path(self.key.rpartition("/")[0])

    @property
    def file_system(self) -> Any:
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return _file_system(self.key.partition("/")[0], endpoint, region)

    def with_name(self, name: str) -> S3Path:
        return self.parent / name

    def resolve(self) -> S3Path:
        return self

    def stat(self) -> Any:
        info = self.file_system.get_file_info(self.key)
        return SimpleNamespace(st_size=info.size, st_mtime_ns=info.mtime_ns)

    def exists(self) -> bool:
        return self._kind() != "NotFound"

    def is_file(self) -> bool:
        return self._kind() == "File"

    def is_dir(self) -> bool:
        return self._kind() == "Directory"

    def glob(self, pattern: str) -> Iterator[S3Path]:
        from pyarrow.fs import FileSelector

        first, _, rest = pattern.partition("/")
        selector = FileSelector(self.key, allow_not_found=True, recursive=first == "**")
        for info in self.file_system.get_file_info(selector):
            if first == "**":
                if PurePosixPath(info.path).match(rest or "*"):
                    yield S3Path(info.path)
            elif fnmatchcase(info.base_name, first) and not (rest and info.is_file):
                yield from S3Path(info.path).glob(rest) if rest else [S3Path(info.path)]

    def open(self, mode: str = "rb", buffering: int = -1) -> Any:
        return self.file_system.open_input_file(self.key)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def upload(self, local: Path) -> None:
        """Upload a local file. The object appears only when the upload is finished."""
        with local.open("rb") as source:
            stream = self.file_system.open_output_stream(self.key, compression=None)
            try:
                shutil.copyfileobj(source, stream, 8 << 20)
            except BaseException:
                with suppress(OSError):  # pyarrow cannot abandon an upload, only finish it.
                    stream.close()
                    self.unlink()
                raise
            stream.close()

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            self.file_system.delete_file(self.key)

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing: a folder on S3 is only the beginning of its objects' keys."""

    def rmdir(self) -> None:
        if not any(self.glob("*")):
            self.file_system.delete_dir(self.key)

    def _kind(self) -> str:
        return str(self.file_system.get_file_info(self.key).type.name)


AnyPath = Path | S3Path
PathLike = str | os.PathLike[str] | S3Path


@cache
def _file_system(bucket: str, endpoint: str | None, region: str | None) -> Any:
    from pyarrow import fs

    region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
    file_system = fs.S3FileSystem(endpoint_override=endpoint, region=region)
    try:
        file_system.get_file_info(bucket)
    except OSError as error:
        # S3 names a bucket's own region when it is asked in another, and pyarrow passes that on
        # only as text. Any other error will come again, where a message can name the file.
        if elsewhere := re.search(r"bucket is located in '([\w-]+)'", str(error)):
            return fs.S3FileSystem(endpoint_override=endpoint, region=elsewhere[1])
    return file_system


def as_path(given: PathLike) -> AnyPath:
    """Turn a name into a path. `s3:/bucket` counts too, since `Path` drops the second slash."""
    if isinstance(given, S3Path):
        return given
    if os.fspath(given) == "-":
        raise FastclozeError(
            "fastcloze cannot use - for standard input or output, because it reads and writes "
            "whole files.",
            f"Give a file's name. Without {OUT}, a small result is printed.",
        )
    address = re.fullmatch(r"([a-z][a-z0-9]+):[/\\]+(.*)", os.fspath(given))
    if not address or (address[1] != "s3" and Path(f"{address[1]}:").exists()):
        return Path(given)
    if address[1] != "s3" or not address[2]:
        raise FastclozeError(f"Cannot use the address {given}.", "Give a path, or s3://BUCKET/KEY.")
    return S3Path(address[2].replace("\\", "/").rstrip("/"))


def local_path(given: PathLike, what: str | Option) -> Path:
    """Turn a name into a path where S3 cannot be used. `what` names the option for the message."""
    path = as_path(given)
    if isinstance(path, S3Path):
        raise FastclozeError(
            f"{what} cannot be on S3, as {path} is.",
            "Give a local path, and copy the files with a tool such as `aws s3 cp`.",
        )
    return path


def is_same_file(a: AnyPath, b: AnyPath) -> bool:
    if isinstance(a, Path) and isinstance(b, Path):
        return a.exists() and b.exists() and a.samefile(b)
    return a == b


def is_inside(path: AnyPath, folder: AnyPath) -> bool:
    return Path(str(path.resolve())).is_relative_to(str(folder.resolve()))


def natural_order(path: object) -> list[str]:
    """Return a sort key that compares numbers by their value, so that list2 comes before list10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)]


def for_arrow(path: AnyPath) -> tuple[str, Any]:
    """Return a name and a file system, as pyarrow's readers take them."""
    if isinstance(path, S3Path):
        return path.key, path.file_system
    return str(path.absolute()), None  # A library might take ~lab/ for a home, or run:1/ for a URI.


def as_glob(pattern: str) -> str:
    """Escape the folders that exist as they are written, as in `Study [2026]/*.csv`."""
    cuts = (match.start() for match in reversed([*re.finditer(r"[/\\]", pattern)]))
    cut = next((cut for cut in cuts if os.path.isdir(pattern[:cut])), 0)  # noqa: PTH112
    return glob.escape(pattern[:cut]) + pattern[cut:]
