"""One output file. It is built from shards in a folder beside it, so that it too can resume.

A CSV or TSV file has no room for a footer, so a *receipt* holds the run's footer and the file's
checksum. One copy lies among the shards until they are gone. Another stays in the cache, for a run
that is killed between removing the first copy and exiting.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa

from fastcloze import files
from fastcloze.errors import OUT, OVERWRITE, FastclozeError
from fastcloze.files import atomic, checksum
from fastcloze.lazy import pl
from fastcloze.options import Writing
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import (
    Footer,
    differences,
    model_partitions,
    read_footer,
    shard_name,
    shard_paths,
)
from fastcloze.tables.portable import with_portable_types
from fastcloze.tables.read.parquet import open_parquet
from fastcloze.tables.write.delimited import write_delimited
from fastcloze.tables.write.shards import ParquetFile, claim

_NOT_WRITTEN = {".json", ".jsonl", ".xlsx", ".gz", ".arrow", ".feather", ".txt", ".rds"}
RECEIPT = ".receipt.json"


def is_single_file(out: AnyPath) -> bool:
    if out.suffix.lower() in _NOT_WRITTEN and not out.is_dir():
        raise FastclozeError(
            f"fastcloze does not write {out.suffix} files. Give {OUT} a folder, or a "
            "name that ends in .parquet, .csv or .tsv."
        )
    return out.suffix.lower() in {".parquet", ".csv", ".tsv"}


def staging_folder(out: AnyPath) -> AnyPath:
    return out.with_name(f"{out.name}.shards")


def finished_already(out: AnyPath, run: Footer, writing: Writing) -> Footer | None:
    """The file's footer if it holds this very run. Any other file needs `overwrite`."""
    if out.is_dir():
        raise FastclozeError(f"{out} is a folder, but its name asks for one file. Choose another.")
    if writing.overwrite or not out.exists():
        return None
    staging = staging_folder(out)
    is_parquet = out.suffix.lower() == ".parquet"
    footer = read_footer(out) if is_parquet else _footer_by_receipt(out, writing.escape)
    if footer and not differences(footer, run):
        has_every_row = footer["end_row"] == run["input_rows"]
        if has_every_row and footer.get("input_columns") in {None, run.get("input_columns")}:
            return footer
    resume = ", or remove it to resume the unfinished run" if shard_paths(staging) else ""
    raise FastclozeError(f"{out} already exists. Add {OVERWRITE} to replace it{resume}.")


def total(footers: list[Footer], key: str) -> Counter[str]:
    return sum((Counter(footer[key]) for footer in footers), Counter())


def merge(out: AnyPath, shards: dict[int, Footer], writing: Writing) -> None:
    """Write the file and remove its shards. After a kill at any step, the next run goes on."""
    staging = staging_folder(out)
    paths = [staging / shard_name(index) for index in sorted(shards)]
    with emptied(out):
        write_file(out, row_groups(paths), merged_footer(list(shards.values())), writing)


def write_file(out: AnyPath, tables: Iterator[pa.Table], footer: Footer, writing: Writing) -> None:
    escape = writing.escape
    if out.suffix.lower() == ".parquet":
        return _write_parquet(out, tables, footer)

    def write_receipt(whole: Path) -> None:
        record = {"bytes": whole.stat().st_size, "checksum": checksum(whole), "escape": escape}
        text = json.dumps(record | {"footer": footer})
        with atomic(staging_folder(out) / RECEIPT) as temporary:
            temporary.write_text(text)
        files.keep_cached(_cached(out), text.encode())

    frames = (pl.DataFrame(with_portable_types(table)) for table in tables)
    write_delimited(out, frames, escape=escape, when_whole=write_receipt)


def remove_leftovers(out: AnyPath, run: Footer) -> None:
    """Remove what a killed run left beside its finished file. Another run's shards stay."""
    staging = staging_folder(out)
    footers = map(read_footer, shard_paths(staging))
    if staging.is_dir() and all(footer and not differences(footer, run) for footer in footers):
        with emptied(out):
            pass


@contextmanager
def emptied(out: AnyPath) -> Iterator[None]:
    """Keep other runs out of the folder of shards, and remove it if the block succeeds."""
    staging = staging_folder(out)
    with claim(staging):
        files.remove_temporary_files(out.parent, out.name)
        files.remove_temporary_files(staging)
        yield
        for folder in *model_partitions(staging).values(), staging:
            remove_shards(folder)
    (staging / RECEIPT).unlink(missing_ok=True)
    remove_shards(staging)


def remove_shards(folder: AnyPath) -> None:
    for path in shard_paths(folder):
        path.unlink()
    with suppress(OSError):  # It is in use, or the user has put something into it.
        folder.rmdir()


def merged_footer(footers: list[Footer]) -> Footer:
    n_rows = footers[0]["input_rows"]
    footer = footers[0] | {"first_row": 0, "end_row": n_rows, "shard_rows": max(n_rows, 1)}
    footer |= {key: dict(total(footers, key)) for key in ("statuses", "notes")}
    # These may differ between a run and its resumption.
    for key in "device", "self_check", "weights_checksum":
        footer[key] = ",".join(sorted({shard.get(key, "unknown") for shard in footers}))
    return footer


def _write_parquet(out: AnyPath, tables: Iterator[pa.Table], footer: Footer) -> None:
    first = next(tables)
    file = ParquetFile(out, schema := first.schema.remove_metadata())
    try:
        for table in chain([first], tables):
            # A model whose run an earlier release began may have a key as text.
            file.write(table if table.schema == schema else table.cast(schema))
    except BaseException as error:
        file.abandon(error)
        raise
    file.commit(footer)


def row_groups(paths: list[AnyPath]) -> Iterator[pa.Table]:
    for path in paths:
        with open_parquet(path) as file:
            yield from map(file.read_row_group, range(file.num_row_groups))


def _footer_by_receipt(out: AnyPath, escape: bool) -> Footer | None:
    """The footer of the run that wrote `out`, if the file is still as that run left it."""
    for path in staging_folder(out) / RECEIPT, _cached(out):
        try:
            with path.open("rb") as file:
                record = json.loads(file.read())
        except (OSError, ValueError):
            continue
        is_alike = record["escape"] == escape and record["bytes"] == out.stat().st_size
        if is_alike and record["checksum"] == checksum(out):
            return dict(record["footer"])
    return None


def _cached(out: AnyPath) -> Path:
    return files.cache_folder() / "receipts" / f"{files.text_checksum(str(out.resolve()))}.json"
