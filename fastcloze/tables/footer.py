"""The provenance in each shard's footer, and reading a run by it. See docs/architecture.md."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.errors import OUT, FastclozeError
from fastcloze.files import text_checksum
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
RULES = 6  # Raise this when some rows get other scores, notes or columns. Runs then never mix.
KEY = "fastcloze"  # In the metadata of a shard.
STUDY_KEY = "fastcloze_study"  # In that of a study's table.
INCOMPLETE = "INCOMPLETE"
ANY: Any = ...  # In a run's identity, this agrees with whatever a shard has.
MODEL = "model"  # The column, and the key of the partitions, of a run with several models.

# What two shards of one run must share, and what to call it when they do not.
_IDENTITY = {
    "command": "command",
    "input_fingerprint": "input",
    "model_fingerprint": "model",
    "precision": "precision",
    "options": "options",
    "input_columns": "the input's partition keys or index",
    "input_numbers": "the columns that are read as numbers",
    "start_token": "start token",
}
_MAX_NAME_BYTES = 255  # Of a file or a folder, on most file systems.


def shard_name(index: int) -> str:
    return f"part-{index:06d}.parquet"


def shard_paths(folder: AnyPath) -> list[AnyPath]:
    paths = (p for p in folder.glob("part-*") if re.fullmatch(r"part-\d{6,}\.parquet", p.name))
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def partition_of(folder: AnyPath, model: str) -> AnyPath:
    """Return a model's folder. R's arrow, polars, pandas and DuckDB decode its name as a column.

    Escaping triples the bytes of a letter such as ж, so a long name keeps its letters. One that is
    still too long loses its beginning, and `label_of` then differs from the model's name.
    """
    unescaped = "".join(quote(c, safe="") if c.isascii() else c for c in model)
    for value in quote(model, safe=""), unescaped:
        if len(f"{MODEL}={value}".encode()) <= _MAX_NAME_BYTES:
            return folder / f"{MODEL}={value}"
    return partition_of(folder, f"{text_checksum(model)[:8]}...{model[-50:]}")


def label_of(partition: AnyPath) -> str:
    return unquote(partition.name.partition("=")[2])


def model_partitions(folder: AnyPath) -> dict[str, AnyPath]:
    paths: list[AnyPath] = [*folder.glob(f"{MODEL}=*")] if folder.is_dir() else []
    return {label_of(path): path for path in sorted(paths, key=str)}


def _finished_partitions(folder: PathLike) -> dict[str, AnyPath]:
    """Return each model's folder. An unfinished run has none, and `finished_shards` refuses it."""
    partitions = model_partitions(path := as_path(folder))
    if (path / INCOMPLETE).exists():
        return {}
    firsts = {label: first_footer(partition) for label, partition in partitions.items()}
    runs = [run for run in firsts.values() if run]
    any_model = dict.fromkeys(["model_fingerprint", "precision", "start_token"], ANY)
    if faults := {fault for run in runs for fault in differences(runs[0], run | any_model)}:
        raise FastclozeError(
            f"{path} holds models whose runs differ in: {'; '.join(sorted(faults))}.",
            "Keep them apart.",
        )
    return {firsts[label].get("model_name", label): p for label, p in partitions.items()}


def first_footer(folder: AnyPath) -> Footer:
    """Return the footer of a folder's first sound shard, or an empty one if it has none."""
    return next(filter(None, map(read_footer, shard_paths(folder))), {})


def read_metadata(path: AnyPath, key: str) -> str | None:
    """Return an entry of a parquet file's metadata: empty if unset, None if unreadable."""
    name, file_system = for_arrow(path)
    try:
        metadata = pq.read_metadata(name, filesystem=file_system).metadata or {}
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, PermissionError) or "AWS Error" in str(error):
            raise
        return None
    return str(metadata.get(key.encode(), b"").decode(errors="replace"))


def read_footer(path: AnyPath) -> Footer | None:
    """Return a shard's footer: None if it is damaged, and empty for another program's file."""
    if (text := read_metadata(path, KEY)) is None:
        return None
    try:
        footer: Footer = json.loads(text or "{}")
    except ValueError:
        return None
    if footer.get("format_version", 0) > FORMAT_VERSION:
        raise FastclozeError(f"{path} was written by a newer fastcloze.", "Upgrade this one.")
    return footer


def differences(stored: Footer, run: Footer) -> list[str]:
    """Name each way in which a stored shard is not of this run."""
    faults = []
    for key, label in _IDENTITY.items():
        there, here = stored.get(key), run.get(key)
        # The footers of other rules record fewer things.
        is_unrecorded = stored.get("rules") != run.get("rules") and not (
            key in stored and key in run
        )
        if there == here or here is ANY or is_unrecorded:
            continue
        if key == "options" and stored["command"] == run["command"]:
            for name in stored[key] | run[key]:  # A shard that lacks an option ran with it off.
                there, here = stored[key].get(name) or None, run[key].get(name) or None
                if there != here:
                    if name == "prefix":  # Its last space would not show.
                        there, here = repr(there), repr(here)
                    faults.append(f"{name} ({there} there, {here} here)")
        elif key in {"command", "precision", "start_token"}:
            faults.append(f"{label} ({there} there, {here} here)")
        else:
            faults.append(label)
    return faults


def finished_shards(path: PathLike) -> dict[AnyPath, Footer]:
    """Return a run's shards and footers, or refuse a run that lacks or repeats a row."""
    path = as_path(path)
    hint = "Run the command that wrote it again, and it will resume."
    if path.suffix.lower() in {".csv", ".tsv"} and path.is_file():
        raise FastclozeError(
            f"{path} is a text file, which has no record of how it was made.",
            f"Read it with polars.read_csv, or give {OUT} a folder or a .parquet file to have "
            "that record.",
        )
    if not path.is_file() and (path / INCOMPLETE).exists():
        raise FastclozeError(f"{path} holds an unfinished run.", hint)
    shards: dict[AnyPath, Footer] = {}
    row = 0
    for shard in [path] if path.is_file() else shard_paths(path):
        footer = read_footer(shard)
        if footer is None:
            raise FastclozeError(f"{shard} is damaged.", hint)
        if not footer or differences(next(iter(shards.values()), footer), footer):
            raise FastclozeError(f"{shard} is not from this fastcloze run.", "Move it elsewhere.")
        if footer["first_row"] != row:
            raise FastclozeError(f"{path} is incomplete: row {row:,} is not where due.", hint)
        shards[shard], row = footer, footer["end_row"]
    if not shards:
        raise FastclozeError(f"{path} holds no fastcloze output.", f"Give the {OUT} of a run.")
    if row != next(iter(shards.values()))["input_rows"]:
        raise FastclozeError(f"{path} is incomplete: rows from {row:,} are missing.", hint)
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
        # Stored folders exist in which one model has a JSON key as text, and another as integers.
        return pl.concat(frames, how="vertical_relaxed")
    shards = finished_shards(folder)
    frame = scan_files(list(shards))
    return frame.with_columns(_null_vectors(shards, frame.collect_schema()))


def _null_vectors(shards: dict[AnyPath, Footer], schema: "pl.Schema") -> list["pl.Expr"]:
    """Return expressions that turn a vector stored as a list of nulls back into a null."""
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
