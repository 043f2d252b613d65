"""One folder of shards: see what is there, and write more. `output.py` decides when."""

import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.errors import OUT, OVERWRITE, FastclozeError, Option
from fastcloze.files import atomic
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import (
    INCOMPLETE,
    KEY,
    Footer,
    differences,
    model_partitions,
    read_footer,
    shard_name,
    shard_paths,
)
from fastcloze.tables.portable import without_null_vectors
from fastcloze.tables.read.schemas import has_lengths, without_unused_categories


def count_values(column: pa.ChunkedArray) -> Counter[str]:
    pairs = column.drop_null().value_counts().to_pylist()
    return Counter({pair["values"]: pair["counts"] for pair in pairs})


def _leaves(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """Yield the paths and types of parquet's columns for a field, but for a vector's."""
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(f"{name}.{field.name}", field.type)
    elif pa.types.is_map(kind):
        yield from _leaves(f"{name}.key_value.key", kind.key_type)
        yield from _leaves(f"{name}.key_value.value", kind.item_type)
    elif not pa.types.is_nested(kind):
        yield name, kind
    elif not (pa.types.is_fixed_size_list(kind) and pa.types.is_floating(kind.value_type)):
        yield from _leaves(f"{name}.list.element", kind.value_type)


class ParquetFile:
    """A file that takes its name only when it is whole and on the disk."""

    def __init__(self, path: AnyPath, schema: pa.Schema) -> None:
        self._stack = ExitStack()
        # Vectors neither repeat nor compress, and trying costs several times the write itself.
        leaves = [leaf for field in schema for leaf in _leaves(field.name, field.type)]
        texts = [name for name, kind in leaves if pa.types.is_dictionary(kind) or has_lengths(kind)]
        self._writer = pq.ParquetWriter(
            self._stack.enter_context(atomic(path)),
            schema,
            use_dictionary=["n_pieces", *texts],  # A repeated cell is stored once.
            compression={name: "snappy" for name, _ in leaves},
            write_statistics=["row", "status"],
            write_batch_size=16_384,
        )

    def write(self, table: pa.Table) -> None:
        self._writer.write_table(without_null_vectors(without_unused_categories(table)))

    def commit(self, footer: Footer) -> None:
        with self._stack:
            self._writer.add_key_value_metadata({KEY: json.dumps(footer)})
            self._writer.close()

    def abandon(self, error: BaseException) -> None:
        with suppress(OSError, pa.ArrowException):
            self._writer.close()
        self._stack.__exit__(type(error), error, None)


class ShardWriter:
    """Commits each shard as its last rows come, and notes its footer in `finished`."""

    def __init__(
        self, folder: AnyPath, run: Footer, shard_rows: int, finished: dict[int, Footer]
    ) -> None:
        self.folder, self.run, self.shard_rows, self.finished = folder, run, shard_rows, finished
        self._open: ParquetFile | None = None
        # The wait for the disk, or for an upload, overlaps with writing the next shard.
        self._committer = ThreadPoolExecutor(1, "fastcloze-commit")
        self._last_commit = self._committer.submit(lambda: None)
        self._statuses: Counter[str] = Counter()
        self._notes: Counter[str] = Counter()

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._open and error:
            self._open.abandon(error)
        self._committer.shutdown()
        if not error:
            self._last_commit.result()

    def write(self, table: pa.Table, ends_shard: bool) -> None:
        index = table["row"][0].as_py() // self.shard_rows if len(table) else 0
        if self._open is None:
            self._open = ParquetFile(self.folder / shard_name(index), table.schema)
            self._statuses, self._notes = Counter(), Counter()
        self._open.write(table)
        self._statuses += count_values(table["status"])
        self._notes += count_values(table["note"])
        if ends_shard:
            footer = self.run | {
                "shard_rows": self.shard_rows,
                "first_row": index * self.shard_rows,
                "end_row": min((index + 1) * self.shard_rows, self.run["input_rows"]),
                "statuses": dict(self._statuses),
                "notes": dict(self._notes),
            }
            self._last_commit.result()
            file, self._open = self._open, None
            self._last_commit = self._committer.submit(self._commit, file, index, footer)

    def _commit(self, file: ParquetFile, index: int, footer: Footer) -> None:
        file.commit(footer)
        self.finished[index] = footer


def count_rows(footers: list[Footer]) -> int:
    """Count the input rows that these shards cover."""
    return sum(footer["end_row"] - footer["first_row"] for footer in footers)


@dataclass(frozen=True)
class Survey:
    """The shards in a folder."""

    kept: dict[int, Footer]  # By the shard's number.
    unusable: list[AnyPath]  # These are damaged, or are to be overwritten.


def survey(folder: AnyPath, run: Footer, *, overwrite: bool) -> Survey:
    """Sort a folder's shards, and refuse one that holds another run or another program's files."""
    if folder.is_file():
        raise FastclozeError(
            f"{folder} is a file.", "Give a folder, or a name that ends in .parquet, .csv or .tsv."
        )
    footers = {path: read_footer(path) for path in shard_paths(folder)}
    is_ours = overwrite or any(footers.values()) or (folder / INCOMPLETE).exists()
    present: list[AnyPath] = [*folder.glob("[!.]*")]
    for path in sorted(present, key=str):
        if path.name != INCOMPLETE and footers.get(path, {}) == {}:
            raise FastclozeError(
                f"{folder} holds {path.name}, which is not a fastcloze shard.",
                f"Shards need a folder to themselves: move the file, or choose another {OUT}.",
            )
        if not is_ours:
            raise FastclozeError(f"{path} is damaged.", f"Add {OVERWRITE} to replace it.")
    shards = Survey({}, [])
    for path, footer in footers.items():
        if overwrite or footer is None:
            shards.unusable.append(path)
            continue
        if faults := differences(footer, run):
            raise FastclozeError(
                f"{folder} holds a run that differs in: {'; '.join(faults)}.",
                f"Match it to resume, choose another {OUT}, or add {OVERWRITE} to replace it.",
            )
        index = footer["first_row"] // footer["shard_rows"]
        first = next(iter(shards.kept.values()), footer)
        if footer["shard_rows"] != first["shard_rows"] or path.name != shard_name(index):
            raise FastclozeError(f"{path} is out of place.", f"Remove it, or add {OVERWRITE}.")
        shards.kept[index] = footer
    return shards


def other_partitions(root: AnyPath, named: set[AnyPath], *, overwrite: bool) -> list[AnyPath]:
    """Return the shards of the models that are not named, which only `overwrite` may remove."""
    if root.is_file():
        raise FastclozeError(f"{root} is a file.", f"Choose another {OUT}.")
    partitions = model_partitions(root)
    for path in root.glob("[!.]*"):
        if path.name != INCOMPLETE and path not in partitions.values():
            raise FastclozeError(
                f"{root} holds {path.name}, which is no part of a run of several models.",
                f"Choose another {OUT}.",
            )
    shards = []
    for name, folder in partitions.items():
        if folder in named:
            continue
        if shard_paths(folder) and not overwrite:
            raise FastclozeError(
                f"{root} also holds scores of {name}.",
                f"Name it in {Option('models')} to keep them, or remove {folder}.",
            )
        shards += survey(folder, {}, overwrite=True).unusable
    return shards


def remove_if_empty(folder: AnyPath) -> None:
    with suppress(OSError):
        folder.rmdir()
