"""A folder of shards: keep other runs out, see what an earlier run left, and write the rest."""

import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from fastcloze.errors import OUT, OVERWRITE, RESUME, FastclozeError, log
from fastcloze.files import atomic, remove_temporary_files
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import (
    INCOMPLETE,
    KEY,
    Footer,
    differences,
    holds_another_run,
    read_footer,
    shard_name,
    shard_paths,
)
from fastcloze.tables.portable import without_null_vectors
from fastcloze.tables.read.schemas import without_unused_categories

_TEXT = "This fastcloze run is unfinished, and rows are missing. Run the same command to resume.\n"
_REPETITIVE = {"status", "note", "top_token", "n_pieces", "top_tokens.list.element"}


def count_values(column: pa.ChunkedArray) -> Counter[str]:
    pairs = column.drop_null().value_counts().to_pylist()
    return Counter({pair["values"]: pair["counts"] for pair in pairs})


class ParquetFile:
    """A file that takes its name only when it is whole and on the disk."""

    def __init__(self, path: AnyPath, schema: pa.Schema) -> None:
        self._stack = ExitStack()
        # Vectors neither repeat nor compress, and trying costs several times the write itself.
        plain = [field.name for field in schema if not pa.types.is_nested(field.type)]
        lists = [field.name for field in schema if pa.types.is_list(field.type)]
        categories = [field.name for field in schema if pa.types.is_dictionary(field.type)]
        self._writer = pq.ParquetWriter(
            self._stack.enter_context(atomic(path)),
            schema,
            use_dictionary=[*_REPETITIVE, *categories],
            compression=dict.fromkeys([*plain, *(f"{n}.list.element" for n in lists)], "snappy"),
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


class Shards:
    def __init__(self, folder: AnyPath, run: Footer, shard_rows: int, *, overwrite: bool) -> None:
        self.folder = folder
        self.shard_rows = int(shard_rows)
        self.finished: dict[int, Footer] = {}
        self.run = run
        self._overwrite = overwrite
        self._survey()  # Before anything is touched, so that a refusal leaves no trace.

    @property
    def finished_rows(self) -> int:
        return sum(footer["end_row"] - footer["first_row"] for footer in self.finished.values())

    @property
    def covers_every_row(self) -> bool:
        return bool(self.finished) and self.finished_rows == self.run["input_rows"]

    @property
    def is_complete(self) -> bool:
        return self.covers_every_row and not (self.folder / INCOMPLETE).exists()

    @contextmanager
    def writing(self) -> Iterator[ShardWriter]:
        with claim(self.folder):
            remove_temporary_files(self.folder)
            for path in self._survey():  # Again: another run may have ended meanwhile.
                if not self._overwrite:
                    log.warning(f"{path} is damaged, and will be computed again.")
                path.unlink()
            with ShardWriter(self.folder, self.run, self.shard_rows, self.finished) as writer:
                yield writer
            if not self.covers_every_row:
                raise FastclozeError(f"The input ended early. Check it, and run with {OVERWRITE}.")
            for index in self.finished:  # The workers of a run that was killed may outlive it.
                path = self.folder / shard_name(index)
                if not (footer := read_footer(path)) or differences(footer, self.run):
                    raise FastclozeError(f"{path} changed during the run. Remove it. {RESUME}")
            remove_temporary_files(self.folder)  # Of a worker that was killed.

    def _survey(self) -> list[AnyPath]:
        """Note the shards that can be kept, and return those that cannot."""
        if self.folder.is_file():
            raise FastclozeError(
                f"{self.folder} is a file. Give a folder, or a name that ends in .parquet, .csv "
                "or .tsv."
            )
        footers = {path: read_footer(path) for path in shard_paths(self.folder)}
        self._refuse_foreign(footers)
        unusable: list[AnyPath] = []
        self.finished = {}
        for path, footer in footers.items():
            if self._overwrite or footer is None:
                unusable.append(path)
                continue
            if faults := differences(footer, self.run):
                raise holds_another_run(self.folder, "; ".join(faults))
            index = footer["first_row"] // footer["shard_rows"]
            is_odd_size = self.finished and footer["shard_rows"] != self.shard_rows
            if is_odd_size or path.name != shard_name(index):
                raise FastclozeError(f"{path} is out of place. Remove it, or add {OVERWRITE}.")
            self.finished[index], self.shard_rows = footer, footer["shard_rows"]
        return unusable

    def _refuse_foreign(self, footers: dict[AnyPath, Footer | None]) -> None:
        is_ours = self._overwrite or any(footers.values()) or (self.folder / INCOMPLETE).exists()
        present: list[AnyPath] = [*self.folder.glob("[!.]*")]
        for path in sorted(present, key=str):
            if path.name != INCOMPLETE and footers.get(path, {}) == {}:
                raise FastclozeError(
                    f"{self.folder} holds {path.name}, which is not a fastcloze shard. Shards need "
                    f"a folder to themselves: move the file, or choose another {OUT}."
                )
            if not is_ours:
                raise FastclozeError(f"{path} is damaged. Add {OVERWRITE} to replace it.")


def mark_unfinished(folder: AnyPath) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with atomic(folder / INCOMPLETE) as temporary:
        temporary.write_text(_TEXT)


@contextmanager
def claim(folder: AnyPath) -> Iterator[None]:
    """Mark a folder as unfinished and lock it. The marker is removed only if the block succeeds."""
    folder.mkdir(parents=True, exist_ok=True)
    # S3 has no locks. Two runs of one command there write equal shards.
    with _locked(folder) if isinstance(folder, Path) else nullcontext():
        mark_unfinished(folder)
        yield
    (folder / INCOMPLETE).unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FastclozeError(
            f"Another fastcloze run is writing to {folder}. Wait for it, or use another "
            f"{OUT}. If none is running, remove {lock.lock_file}."
        ) from None
    except (NotImplementedError, OSError):
        pass  # Some cluster file systems have no locks. Shards are still written atomically.
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
