"""The provenance in each shard's footer, and reading a run by it. See docs/formats.md."""

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.errors import FastclozeError

if TYPE_CHECKING:
    import polars as pl

Footer = dict[str, Any]

FORMAT_VERSION = 1
KEY = "fastcloze"
INCOMPLETE = "INCOMPLETE"

# What two shards of one run must share, and what to call it when they do not.
_IDENTITY = {
    "command": "command",
    "input_fingerprint": "input",
    "model_fingerprint": "model",
    "precision": "precision",
    "options": "options",
}


def shard_name(index: int) -> str:
    return f"part-{index:06d}.parquet"


def shard_paths(folder: Path) -> list[Path]:
    found = (p for p in folder.glob("part-*") if re.fullmatch(r"part-\d{6,}\.parquet", p.name))
    return sorted(found, key=lambda path: (len(path.name), path.name))


def read_footer(path: Path) -> Footer | None:
    """None if the file is damaged, and an empty footer if another program wrote it."""
    try:
        metadata = pq.read_metadata(path).metadata or {}
        footer: Footer = json.loads(metadata.get(KEY.encode(), "{}"))
    except PermissionError:
        raise
    except (pa.ArrowException, OSError, ValueError):
        return None
    if footer.get("format_version", 0) > FORMAT_VERSION:
        raise FastclozeError(f"{path} was written by a newer fastcloze. Upgrade this one.")
    return footer


def differences(stored: Footer, run: Footer) -> list[str]:
    found = []
    for key, label in _IDENTITY.items():
        if stored[key] == run[key]:
            continue
        if key == "options" and stored["command"] == run["command"]:
            # An option that a later release adds is absent from old shards, and off by default.
            names = [n for n in stored[key] | run[key] if _option(stored, n) != _option(run, n)]
            found += [f"{n} ({_option(stored, n)} there, {_option(run, n)} here)" for n in names]
        elif key in {"command", "precision"}:
            found.append(f"{label} ({stored[key]} there, {run[key]} here)")
        else:
            found.append(label)
    return found


def _option(footer: Footer, name: str) -> object:
    return footer["options"].get(name) or None


def finished_shards(path: str | os.PathLike[str]) -> dict[Path, Footer]:
    """The shards of a run, once it is sure that they hold every row exactly once."""
    path = Path(path)
    cure = "Run the command that wrote it again, and it will resume."
    if (path / INCOMPLETE).exists():
        raise FastclozeError(f"{path} holds an unfinished run. {cure}")
    shards: dict[Path, Footer] = {}
    row = 0
    for shard in [path] if path.is_file() else shard_paths(path):
        footer = read_footer(shard)
        if footer is None:
            raise FastclozeError(f"{shard} is damaged. {cure}")
        if not footer or differences(next(iter(shards.values()), footer), footer):
            raise FastclozeError(f"{shard} is not from this fastcloze run. Move it elsewhere.")
        if footer["first_row"] != row:
            raise FastclozeError(f"{path} is incomplete: row {row:,} is not where due. {cure}")
        shards[shard], row = footer, footer["end_row"]
    if not shards:
        raise FastclozeError(f"{path} holds no fastcloze output. Give the --out of a run.")
    if row != next(iter(shards.values()))["input_rows"]:
        raise FastclozeError(f"{path} is incomplete: rows from {row:,} are missing. {cure}")
    return shards


def scan(folder: str | os.PathLike[str]) -> "pl.LazyFrame":
    """A finished run, in the input's order. Refuses an unfinished one."""
    import polars as pl

    return pl.scan_parquet(list(finished_shards(folder)), glob=False, hive_partitioning=False)


def provenance(folder: str | os.PathLike[str]) -> list[Footer]:
    """How each shard of a finished run was made."""
    return list(finished_shards(folder).values())
