"""The provenance in each shard's footer, and reading a run by it. See docs/architecture.md."""

import json
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.errors import OUT, OVERWRITE, FastclozeError
from fastcloze.lazy import pl
from fastcloze.paths import AnyPath, PathLike, S3Path, as_path, for_arrow
from fastcloze.tables.portable import (
    as_stored,
    enum_of,
    has_extension_types,
    is_ordered_text,
    period_expressions,
)

Footer = dict[str, Any]

FORMAT_VERSION = 1
KEY = "fastcloze"
INCOMPLETE = "INCOMPLETE"
MODEL = "model"  # The column, and the key of the partitions, of a run with several models.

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


def shard_paths(folder: AnyPath) -> list[AnyPath]:
    paths = (p for p in folder.glob("part-*") if re.fullmatch(r"part-\d{6,}\.parquet", p.name))
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def partition_of(folder: AnyPath, model: str) -> AnyPath:
    """R's arrow, polars, pandas and DuckDB all decode the name, and give it as a column."""
    return folder / f"{MODEL}={quote(model, safe='')}"


def model_partitions(folder: AnyPath) -> dict[str, AnyPath]:
    paths: list[AnyPath] = [*folder.glob(f"{MODEL}=*")] if folder.is_dir() else []
    return {unquote(path.name.partition("=")[2]): path for path in sorted(paths, key=str)}


def _finished_partitions(folder: PathLike) -> dict[str, AnyPath]:
    """An unfinished run has none, and is left for `finished_shards` to refuse."""
    partitions = model_partitions(path := as_path(folder))
    if not partitions or (path / INCOMPLETE).exists():
        return {}
    if fault := disagreement([f for p in partitions.values() for f in first_footers(p)]):
        raise FastclozeError(f"{path} holds models whose runs differ in: {fault}. Keep them apart.")
    return partitions


def first_footers(folder: AnyPath) -> list[Footer]:
    """Give the footer of a folder's first sound shard, in a list that is empty if it has none."""
    return list(islice(filter(None, map(read_footer, shard_paths(folder))), 1))


def disagreement(runs: Sequence[Footer]) -> str:
    """Say what some models' runs differ in, apart from the model and its precision."""
    alike = [run | {"model_fingerprint": "", "precision": ""} for run in runs]
    return "; ".join(dict.fromkeys(fault for run in alike for fault in differences(alike[0], run)))


def read_metadata(path: AnyPath, key: str) -> str | None:
    """A parquet file's entry, empty if it has none. None if the file is absent or damaged."""
    name, file_system = for_arrow(path)
    try:
        metadata = pq.read_metadata(name, filesystem=file_system).metadata or {}
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, PermissionError) or "AWS Error" in str(error):
            raise
        return None
    return str(metadata.get(key.encode(), b"").decode(errors="replace"))


def read_footer(path: AnyPath) -> Footer | None:
    """None if the file is damaged, and an empty footer if another program wrote it."""
    if (text := read_metadata(path, KEY)) is None:
        return None
    try:
        footer: Footer = json.loads(text or "{}")
    except ValueError:
        return None
    if footer.get("format_version", 0) > FORMAT_VERSION:
        raise FastclozeError(f"{path} was written by a newer fastcloze. Upgrade this one.")
    return footer


def differences(stored: Footer, run: Footer) -> list[str]:
    faults = []
    for key, label in _IDENTITY.items():
        if stored[key] == run[key]:
            continue
        if key == "options" and stored["command"] == run["command"]:
            # An option that a later release adds is absent from old shards, and off by default.
            for name in stored[key] | run[key]:
                there, here = stored[key].get(name) or None, run[key].get(name) or None
                if there != here:
                    faults.append(f"{name} ({there} there, {here} here)")
        elif key in {"command", "precision"}:
            faults.append(f"{label} ({stored[key]} there, {run[key]} here)")
        else:
            faults.append(label)
    return faults


def holds_another_run(folder: AnyPath, faults: str) -> FastclozeError:
    return FastclozeError(
        f"{folder} holds a run that differs in: {faults}. Match it to resume, choose another "
        f"{OUT}, or add {OVERWRITE} to replace it."
    )


def finished_shards(path: PathLike) -> dict[AnyPath, Footer]:
    """The shards of a run, once it is sure that they hold every row exactly once."""
    path = as_path(path)
    hint = "Run the command that wrote it again, and it will resume."
    if path.suffix.lower() in {".csv", ".tsv"} and path.is_file():
        raise FastclozeError(
            f"{path} is a text file, which has no record of how it was made. Read it with "
            f"polars.read_csv, or give {OUT} a folder or a .parquet file to have that record."
        )
    if not path.is_file() and (path / INCOMPLETE).exists():
        raise FastclozeError(f"{path} holds an unfinished run. {hint}")
    shards: dict[AnyPath, Footer] = {}
    row = 0
    for shard in [path] if path.is_file() else shard_paths(path):
        footer = read_footer(shard)
        if footer is None:
            raise FastclozeError(f"{shard} is damaged. {hint}")
        if not footer or differences(next(iter(shards.values()), footer), footer):
            raise FastclozeError(f"{shard} is not from this fastcloze run. Move it elsewhere.")
        if footer["first_row"] != row:
            raise FastclozeError(f"{path} is incomplete: row {row:,} is not where due. {hint}")
        shards[shard], row = footer, footer["end_row"]
    if not shards:
        raise FastclozeError(f"{path} holds no fastcloze output. Give the {OUT} of a run.")
    if row != next(iter(shards.values()))["input_rows"]:
        raise FastclozeError(f"{path} is incomplete: rows from {row:,} are missing. {hint}")
    return shards


def scan(folder: PathLike) -> "pl.LazyFrame":
    """Open a finished run, in the input's order. An unfinished one is refused.

    Parameters:
        folder: The `out` of a run: a folder of shards or a .parquet file, here or on S3.

    Returns:
        A polars LazyFrame with the columns that the run wrote.

    Example:
        >>> _ = fastcloze.Engine().score("examples/cloze.csv", out="scores")
        >>> fastcloze.scan("scores").filter(status="ok").collect().height
        9
    """
    if partitions := _finished_partitions(folder):
        frames = [
            scan(path).with_columns(pl.lit(name).alias(MODEL)) for name, path in partitions.items()
        ]
        # A model whose run an earlier release began may have a key as text.
        return pl.concat(frames, how="vertical_relaxed")
    shards = finished_shards(folder)
    frame = scan_files(list(shards))
    return frame.with_columns(_null_vectors(shards, frame.collect_schema()))


def _null_vectors(shards: dict[AnyPath, Footer], schema: "pl.Schema") -> list["pl.Expr"]:
    """Expressions that turn a vector that is stored as a list of nulls back into a null."""
    has_unscored_rows = any(footer["statuses"].keys() - {"ok"} for footer in shards.values())
    expressions: list[pl.Expr] = []
    for index, kind in enumerate(schema.dtypes()):
        if kind != pl.Array:
            continue
        vector = pl.nth(index)
        if index < schema.names().index("status"):  # The user's, in which any part may be null.
            n_values = vector.arr.to_list().list.drop_nulls().list.len()
            expressions.append(pl.when(n_values > 0).then(vector))
        elif has_unscored_rows:
            expressions.append(pl.when(pl.col("status") == "ok").then(vector))
    return expressions


def scan_files(paths: Sequence[AnyPath]) -> "pl.LazyFrame":
    names = [for_arrow(path)[0] for path in paths]
    file_system = for_arrow(paths[0])[1]
    schema = pq.read_schema(names[0], filesystem=file_system)
    if isinstance(paths[0], S3Path) or has_extension_types(schema):
        from pyarrow.dataset import dataset

        frame = pl.scan_pyarrow_dataset(dataset(names, as_stored(schema), filesystem=file_system))
    else:
        frame = pl.scan_parquet(names, glob=False, hive_partitioning=False)
    enums = []
    for index, field in enumerate(schema):
        if is_ordered_text(field.type) and frame.collect_schema()[field.name] != pl.Enum:
            parts = (_read_column(path, field.name) for path in paths)
            enums.append(pl.nth(index).cast(pl.String).cast(enum_of(parts)))
    return frame.with_columns(*period_expressions(schema), *enums)


def _read_column(path: AnyPath, name: str) -> pa.ChunkedArray:
    location, file_system = for_arrow(path)
    with pq.ParquetFile(location, filesystem=file_system) as file:
        return file.read([name], use_threads=False)[name]


def provenance(folder: PathLike) -> list[Footer]:
    """Say how each shard of a finished run was made.

    Parameters:
        folder: The `out` of a run.

    Returns:
        A dict for each shard, with the keys in docs/architecture.md, such as `model`, `revision`,
        `precision`, `device` and `options`.

    Example:
        >>> _ = fastcloze.Engine().score("examples/cloze.csv", out="scores")
        >>> fastcloze.provenance("scores")[0]["model"]
        'google-bert/bert-base-uncased'
    """
    folders = _finished_partitions(folder).values() or [as_path(folder)]
    return [footer for path in folders for footer in finished_shards(path).values()]
