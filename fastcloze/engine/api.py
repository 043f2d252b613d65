"""The engine as Python users meet it."""

import os
from pathlib import Path

import polars as pl

from fastcloze.choices import MultiPiece
from fastcloze.engine.core import Core, Report
from fastcloze.engine.read.options import ReadOptions
from fastcloze.engine.read.source import Data, open_source
from fastcloze.engine.tasks.base import Task
from fastcloze.engine.tasks.score import Score
from fastcloze.engine.write.footer import scan
from fastcloze.errors import FastclozeError, log

Out = str | os.PathLike[str] | None


class Engine(Core):
    """A masked language model on a device.

    `model` is a hub name, a checkpoint folder or a bundle, and the options are the command line's.

    Each method takes `data`: a polars, pandas or Arrow table, a dict of columns, or one or more
    paths. It returns a polars DataFrame. With `out`, a folder or a .parquet file, it streams
    there, resumes what is there already, and returns `fastcloze.scan(out)`.
    """

    def score(
        self,
        data: Data,
        *,
        context_column: str = "context",
        target_column: str = "target",
        multi_piece: MultiPiece = "l2r",
        top_k: int | None = None,
        surprisal_only: bool = False,
        read: ReadOptions | None = None,
        out: Out = None,
        shard_rows: int | None = None,
        overwrite: bool = False,
    ) -> pl.DataFrame | pl.LazyFrame:
        """The surprisal of each row's target in its context's blank."""
        task = Score(
            context_column=context_column,
            target_column=target_column,
            multi_piece=multi_piece,
            top_k=top_k,
            surprisal_only=surprisal_only,
        )
        return self._frame(task, data, read, out, shard_rows, overwrite)

    def _frame(
        self,
        task: Task,
        data: Data,
        read: ReadOptions | None,
        out: Out,
        shard_rows: int | None,
        overwrite: bool,
    ) -> pl.DataFrame | pl.LazyFrame:
        source = open_source(data, task.columns(), read)
        if out is None:
            table, report = self.collect(task, source)
            _warn_of_nulls(report)
            return pl.DataFrame(table)
        if Path(out).suffix.lower() in {".csv", ".tsv"}:
            raise FastclozeError("out= takes a folder or a .parquet file. For CSV, use write_csv.")
        _warn_of_nulls(
            self.write(task, source, Path(out), shard_rows=shard_rows, overwrite=overwrite)
        )
        return scan(out)


def _warn_of_nulls(report: Report) -> None:
    if failed := [f"{n:,} {status}" for status, n in report.statuses.items() if status != "ok"]:
        log.warning(f"Rows with null results (see the status column): {', '.join(failed)}.")
