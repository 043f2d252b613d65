"""The files that inputs name, as files, folders or patterns, and their partition keys."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from fastcloze.errors import FastclozeError, log
from fastcloze.paths import AnyPath, S3Path, as_glob, natural_order
from fastcloze.tables.footer import INCOMPLETE, finished_shards, read_footer, shard_paths
from fastcloze.tables.read.formats import is_named_as_table
from fastcloze.tables.read.input_file import Keys

_PARTITION = re.compile(r"([^=]+)=(.*)")  # The name of a folder, such as cond=a.
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # Not 007, whose spelling would be lost.
_WILDCARD = re.compile(r"[*?[]")


def list_files(inputs: Sequence[AnyPath]) -> list[AnyPath]:
    files = [file for given in inputs for file in _files_of(given)]
    seen: set[AnyPath] = set()
    for file in files:
        if (whole := file.resolve()) in seen:
            raise FastclozeError(
                f"{file} is given twice, which would double its rows.", "Give it once."
            )
        seen.add(whole)
    return files


def _files_of(given: AnyPath) -> list[AnyPath]:
    if given.is_file():
        return [given]
    if given.is_dir():
        files, passed_over = _folder_contents(given)
        if others := sorted("/".join(_parts(path)[len(_parts(given)) :]) for path in passed_over):
            log.warning(
                f"{given}: not read, as subfolders or not named as tables: "
                f"{', '.join(others[:10])}{', ...' if len(others) > 10 else ''}. A pattern such "
                "as 'DIR/**/*.csv' reaches them."
            )
    elif given.exists():
        raise FastclozeError(f"{given} is a pipe.", "Save it as a file: it is read more than once.")
    elif _WILDCARD.search(str(given)):
        files = [path for path in _matches(given) if not path.is_dir()]
    else:
        raise FastclozeError(f"{given} does not exist.", "Check the path.")
    if not files:
        raise FastclozeError(f"{given} holds or matches no table.", "Check the path.")
    for folder in {path.parent for path in files}:
        if (folder / INCOMPLETE).exists():
            raise FastclozeError(f"{folder} holds an unfinished run.", "Finish it first.")
    return sorted(files, key=natural_order)


def _folder_contents(folder: AnyPath) -> tuple[list[AnyPath], list[AnyPath]]:
    """Return a folder's tables, and the entries that are passed over.

    A folder with no table of its own gives those of its partitions, such as cond=a.
    """
    entries: list[AnyPath] = [path for path in folder.glob("*") if not _is_hidden(path.name)]
    files = [path for path in entries if is_named_as_table(path) and not path.is_dir()]
    # Beside other tables, these are often archived copies.
    files = [path for path in files if path.suffix.lower() not in {".zst", ".bz2", ".lz4"}] or files
    if any(map(read_footer, shard_paths(folder)[:1])):
        finished_shards(folder)  # The folder holds our own output: refuse it if a shard is lost.
    partitions = [p for p in entries if _PARTITION.fullmatch(p.name) and p.is_dir() and not files]
    others = list(set(entries) - {*files, *partitions})
    for inner_files, inner_others in map(_folder_contents, partitions):
        files += inner_files
        others += inner_others
    return files, others


def _matches(pattern: AnyPath) -> list[AnyPath]:
    parts = _parts(pattern)
    first = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
    top: AnyPath = S3Path("/".join(parts[:first]))
    if isinstance(pattern, Path):
        top = next(folder for folder in pattern.parents if folder.is_dir() or not folder.name)
        first = len(top.parts)
    try:
        matches: list[AnyPath] = [*top.glob("/".join(parts[first:]))]
    except ValueError as error:
        raise FastclozeError(f"{pattern}: {error}.", "Write it as in 'DIR/**/*.csv'.") from None
    return [path for path in matches if not any(map(_is_hidden, _parts(path)[first:]))]


def would_list(given: AnyPath, file: AnyPath) -> bool:
    """Whether a file that is yet to be written would join this input the next time."""
    if given.is_dir():
        folder = file.resolve().parent
        while folder != given.resolve() and _PARTITION.fullmatch(folder.name):
            folder = folder.parent
        return folder == given.resolve() and is_named_as_table(file)
    if given.exists() or not is_named_as_table(file):
        return False
    pattern, name = as_glob(str(given.resolve())), str(file.resolve())
    return fnmatch(name, pattern.replace("**/", "*")) and (
        "**" in pattern or len(_parts(given.resolve())) == len(_parts(file.resolve()))
    )


def _parts(path: AnyPath) -> Sequence[str]:
    return path.key.split("/") if isinstance(path, S3Path) else path.parts


def _is_hidden(name: str) -> bool:
    """Dot files are hidden, and so are the lock files of open workbooks and Spark's markers."""
    is_marker = name in {"_SUCCESS", "_metadata", "_common_metadata"}
    return is_marker or (name.startswith((".", "~$")) and name != "..")


def partition_keys(paths: Sequence[AnyPath]) -> list[Keys]:
    """Return each file's keys. A key is text, unless it is a whole number for every file."""
    folders = [_parts(path.parent) for path in paths]
    # Folders that all the files share count only if they lead straight to those that differ.
    top = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))))
    while top and _PARTITION.fullmatch(folders[0][top - 1]):
        top -= 1
    by_file = [
        {
            unquote(match[1]): None if match[2] == _NO_VALUE else unquote(match[2])
            for match in map(_PARTITION.fullmatch, parts[top:])
            if match
        }
        for parts in folders
    ]
    text_keys = {
        name
        for keys in by_file
        for name, value in keys.items()
        if value is not None and not _WHOLE_NUMBER.fullmatch(value)
    }
    return [
        {
            name: pa.scalar(value, pa.string()).cast("string" if name in text_keys else "int64")
            for name, value in keys.items()
        }
        for keys in by_file
    ]
