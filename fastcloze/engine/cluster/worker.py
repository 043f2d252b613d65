"""What runs in each Ray actor: it is sent a model, and reads, scores and commits whole shards."""

import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import pyarrow as pa

from fastcloze.engine.executor import Executor
from fastcloze.engine.model import load_model
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import FastclozeError, Option, log
from fastcloze.files import atomic, cache_folder, checksum, text_checksum, writing_to_cache
from fastcloze.lazy import ray
from fastcloze.models.bundles.bundle import MANIFEST, Bundle
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.models.weights import Weights
from fastcloze.paths import AnyPath
from fastcloze.runtime.self_check.accuracy import References
from fastcloze.tables.footer import INCOMPLETE, Footer
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.input_file import ParquetRows
from fastcloze.tables.read.source import Block, Source, blocks
from fastcloze.tables.write.shards import ShardWriter
from fastcloze.version import __version__

_CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class Shipment:
    """A model in Ray's object store, since a worker may not share the driver's disk."""

    bundle_folder: Path
    weights_folder: Path
    files: dict[str, tuple[str, list[Any]]]  # Checksum and chunks, by name. None on one machine.
    references: References  # The fp32 scores, which a worker has no weights to compute.

    @classmethod
    def pack(
        cls, bundle: Bundle, weights: Weights, references: References, *, is_local: bool
    ) -> "Shipment":
        paths = [bundle.folder / name for name in (*bundle.checksums, MANIFEST)]
        paths += bundle.weight_files(weights)
        files = {} if is_local else {path.name: (checksum(path), _put(path)) for path in paths}
        return cls(bundle.folder, weights.path.parent, files, references)

    def unpack(self) -> tuple[Path, Path]:
        """The folders of the bundle and of the weights. A node keeps them in its model cache."""
        if not self.files:
            return self.bundle_folder, self.weights_folder
        key = text_checksum(*(expected for expected, _ in self.files.values()))
        folder = cache_folder() / f"shipped-{key}"
        folder.mkdir(parents=True, exist_ok=True)
        for name, (expected, chunks) in self.files.items():
            if not (path := folder / name).is_file() or checksum(path) != expected:
                with writing_to_cache(), atomic(path) as temporary, temporary.open("wb") as file:
                    file.writelines(map(ray.get, chunks))
        return folder, folder


def _put(path: Path) -> list[Any]:
    with path.open("rb") as file:
        return [ray.put(chunk) for chunk in iter(lambda: file.read(_CHUNK_BYTES), b"")]


@dataclass(frozen=True)
class Assignment:
    task: Task
    folder: AnyPath
    run: Footer
    shard_rows: int
    first_row: int
    rows: ParquetRows | bytes  # Where to read them, or the rows themselves as an Arrow stream.

    def blocks(self) -> Iterator[Block]:
        """Read the rows of this shard, as an input that ends where the shard does."""
        first, end = self.first_row, min(self.first_row + self.shard_rows, self.run["input_rows"])
        if isinstance(self.rows, ParquetRows):
            source = Source(self.rows.schema, end, partial(self.rows.tables, first, end), str)
        else:
            table = pa.ipc.open_stream(self.rows).read_all()
            source = Source(table.schema, end, lambda: iter([table]), str)
        with reading("the input"):
            yield from blocks(source, self.shard_rows, first_row=first)


class Worker:
    """The constructor cannot fail, so that every fault reaches the driver as an ordinary error."""

    def __init__(
        self, shipment: Shipment, config: EngineConfig, version: str, error_level: int, flags: bool
    ) -> None:
        Option.shows_flags = flags  # Its messages reach the driver's user.
        self._shipment, self._config, self._version = shipment, config, version
        self._error_level = error_level
        self._executor: Executor | None = None
        self._loading = threading.Lock()
        self._notices: SimpleQueue[logging.LogRecord] = SimpleQueue()
        log.handlers, log.propagate = [QueueHandler(self._notices)], False

    def ready(self, task: Task) -> None:
        self._load(task)

    def write(self, assignment: Assignment) -> tuple[Footer, list[str]]:
        """Doing it twice is harmless, so Ray may retry it."""
        executor, folder = self._load(assignment.task), assignment.folder
        if not (folder / INCOMPLETE).exists():
            raise FastclozeError(f"A worker cannot see {folder}.", "Use a shared disk, or S3.")
        run = assignment.run | executor.how_computed(assignment.task)
        with ShardWriter(folder, run, assignment.shard_rows, {}) as writer:
            executor.compute(assignment.blocks(), assignment.task, writer.write, lambda rows: None)
        (footer,) = writer.finished.values()
        with self._loading:
            notices = [self._notices.get() for _ in range(self._notices.qsize())]
        return footer, [notice.getMessage() for notice in notices]

    def _load(self, task: Task) -> Executor:
        if self._version != __version__:
            raise FastclozeError(
                f"A worker has fastcloze {__version__}, not {self._version}.",
                "Install one version.",
            )
        with self._loading:
            if self._executor is None:
                bundle, weights = self._shipment.unpack()
                precision = PRECISIONS[self._config.precision or EXACT.name]
                self._executor = Executor(
                    model := load_model(str(bundle), self._config),
                    self._config,
                    weights=[model.bundle.open_weights(weights, precision.weights)],
                    error_level=self._error_level,
                )
                self._executor.self_check.held_out.references |= self._shipment.references
            self._executor.runner(task.outputs(self._executor.model.encoder.sizes))
            return self._executor
