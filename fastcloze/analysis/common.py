"""What every study does: load its models only when it needs them, and keep its output folder.

A study's tables and figures are remade on each run, but only over its own.
"""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.engine.api import ModelLike, executor_of
from fastcloze.engine.executor import Executor
from fastcloze.engine.job import Output, Report, run
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.several_models import in_turn
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import OUT, OVERWRITE, FastclozeError, log, option
from fastcloze.files import atomic, remove_temporary_files
from fastcloze.options import About, Writing, as_list, described_fields, with_fields
from fastcloze.paths import AnyPath, PathLike, as_path, is_same_file
from fastcloze.tables.footer import read_metadata, scan_files
from fastcloze.tables.portable import with_portable_types, without_null_vectors
from fastcloze.tables.read.columns import (
    WantedColumn,
    column_of,
    find_column,
    meaning_of_comma,
    number_column,
    require_columns,
)
from fastcloze.tables.read.source import Source
from fastcloze.version import __version__

T = TypeVar("T")
_KEY = "fastcloze_study"
MODEL_KEYS = "model", "revision", "model_fingerprint", "precision"  # As a shard's footer has them.


def with_keywords(study: Callable[..., T]) -> Callable[..., T]:
    """Give a study a keyword for each field of its dataclass parameters.

    In the docstring, the engine's keywords are put before `progress:`, and share its description.
    """

    def as_keyword(name: str, kind: Any, about: About, default: Any) -> Parameter:
        name = about.keyword or name
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)

    of_the_engine = ", ".join([*described_fields(EngineConfig), "progress:"])
    study.__doc__ = (study.__doc__ or "").replace("progress:", of_the_engine)
    return with_fields(study, as_keyword)


class Models:
    """A study's models, by their names. Two versions of one model get their fingerprints too."""

    def __init__(
        self, models: ModelLike | Sequence[ModelLike], config: EngineConfig, progress: bool
    ) -> None:
        executors = [executor_of(model, config, progress) for model in as_list(models)]
        bundles = [executor.model.bundle for executor in executors]
        if not bundles or len({bundle.fingerprint for bundle in bundles}) < len(bundles):
            raise FastclozeError("Give at least one model, and no model twice.")
        uses = Counter(bundle.model for bundle in bundles)
        self.names = [
            b.model if uses[b.model] == 1 else f"{b.model}@{b.fingerprint[:8]}" for b in bundles
        ]
        self._executors = dict(zip(self.names, executors, strict=True))
        self.reports: list[Report] = []

    def run(
        self,
        tasks: Mapping[str, Task],
        source: Source,
        out: AnyPath,
        writing: Writing,
        say: str = "",
    ) -> dict[str, AnyPath]:
        """Run every task with each model in turn, and give each model's folder in `out`.

        A task's name is its subfolder there, or "" for none. `say` is logged before each run.
        """
        folders = {}
        for model, executor in in_turn(self._executors.items()):
            bundle = executor.model.bundle
            stem = re.sub(r"[^\w.-]", "_", Path(bundle.model).name)[:60]
            folders[model] = folder = out / f"{stem}-{bundle.fingerprint[:8]}"
            for name, task in tasks.items():
                if say:
                    log.info(say.format(model=model, source=bundle.model, task=name))
                output = Output(folder / name if name else folder, writing)
                self.reports.append(run(executor, task, source, output)[1])
        return folders

    def records(self) -> dict[str, dict[str, Any]]:
        return {name: model_record(executor) for name, executor in self._executors.items()}


def find_columns(
    names: Sequence[str], wanted: Sequence[str], flag: str, where: str = "The table"
) -> list[str]:
    """Give the columns that an option names, once each and as the table spells them."""
    require_columns(where, names, [WantedColumn(name, option(flag)) for name in wanted])
    return list(dict.fromkeys(find_column(names, name) or "" for name in wanted))


def refuse_to_replace(file: AnyPath, source: Source) -> None:
    if any(is_same_file(file, given) for given in source.paths):
        raise FastclozeError(f"The results would replace {file}. Choose another {OUT}.")


class StudyFolder:
    """A study's output folder, which refuses to replace the results of another input or study.

    `patterns` match all that the study may write, with its main parquet table first. `method` names
    the study, and is stored in that table.
    """

    def __init__(
        self, path: AnyPath, patterns: Sequence[str], source: Source, method: str, overwrite: bool
    ) -> None:
        self.path = path
        self.scores = path / "scores"
        self._patterns = patterns
        self._identity = {"method": method, "input_fingerprint": source.fingerprint}
        if path.is_file() or path.suffix.lower() in {".csv", ".tsv", ".parquet"}:
            raise FastclozeError(
                f"{option('out', path)} names a file, but a study writes a folder."
            )
        present = self._files()
        for old in present:
            refuse_to_replace(old, source)
        if present and not overwrite and not self._holds_this_study():
            raise FastclozeError(
                f"{present[0]} is from another input, method or program. Choose another "
                f"{OUT}, or add {OVERWRITE} to replace it."
            )

    def write_table(
        self, rows: pl.LazyFrame | Iterator[pa.Table], provenance: dict[str, Any]
    ) -> pl.LazyFrame:
        """Write the main table and give a scan of it. What an earlier one led to is removed."""
        path = self.path / self._patterns[0]
        self.path.mkdir(parents=True, exist_ok=True)
        record = {"fastcloze_version": __version__} | self._identity | provenance
        metadata = {_KEY: json.dumps(record, default=str)}
        with atomic(path) as temporary:
            if isinstance(rows, pl.LazyFrame):
                write_parquet(rows, temporary, metadata)
            else:
                write_tables(rows, temporary, metadata)
        if outdated := [old for old in self._files() if old != path]:
            log.info(f"The tables and figures of the earlier run in {self.path} are replaced.")
        for old in outdated:
            old.unlink()
        for folder in {self.scores, *((self.path / name).parent for name in self._patterns)}:
            remove_temporary_files(folder)
        return scan_files([path])

    def _files(self) -> list[AnyPath]:
        return [path for pattern in self._patterns for path in self.path.glob(pattern)]

    def _holds_this_study(self) -> bool:
        stored = json.loads(read_metadata(self.path / self._patterns[0], _KEY) or "{}")
        return self._identity.items() <= stored.items()


@contextmanager
def given_or_temporary(out: PathLike | None) -> Iterator[AnyPath]:
    if out is not None:
        yield as_path(out)
        return
    with tempfile.TemporaryDirectory(prefix="fastcloze-") as folder:
        yield Path(folder)


def write_parquet(rows: pl.LazyFrame, path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        rows.sink_parquet(path, metadata=metadata)
        pl.read_parquet_schema(path)  # This fails if the file's last bytes were lost.
    except pl.exceptions.ComputeError:
        # polars can report a full disk as "Invalid thrift". Writing on brings out the true cause.
        with path.open("ab") as file:
            file.write(bytes(1 << 20))
        raise


def write_tables(tables: Iterator[pa.Table], path: Path, metadata: dict[str, str]) -> None:
    first = next(tables)
    with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(table)
        writer.add_key_value_metadata(metadata)


def storable(given: pa.Table) -> pa.Table:
    """The user's columns in forms that polars can hold, and that any program reads from parquet."""
    return without_null_vectors(with_portable_types(given))


def model_record(executor: Executor) -> dict[str, Any]:
    bundle = executor.model.bundle
    values = bundle.model, bundle.revision, bundle.fingerprint, executor.setup.precision.name
    return dict(zip(MODEL_KEYS, values, strict=True))


def human_ratings(
    tables: Callable[[], Iterable[pa.Table]], name: str, unit: str
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Yield each table with its ratings, NaN for an empty cell. A message calls a row a `unit`."""
    comma, done = meaning_of_comma(tables(), name), 0
    for table in tables():
        column = column_of(table, name)
        # R saves a column that is all NA as logical.
        if pa.types.is_boolean(column.type) and column.null_count < len(column):
            raise FastclozeError(f"{name} holds true and false. Convert it to numbers.")
        values, is_filled = number_column(table, name, comma)
        if len(bad := np.flatnonzero(is_filled & ~np.isfinite(values))):
            raise FastclozeError(
                f"{name} of {unit} {done + bad[0] + 1:,} is {column[bad[0]].as_py()!r}. Write a "
                "number, or leave it empty."
            )
        yield table, values
        done += len(table)
