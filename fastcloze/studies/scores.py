"""A study's output: the scores of each of its models, and the main table that it makes of them."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.engine.model import Model
from fastcloze.engine.run import Job, Report, describe, run_jobs
from fastcloze.engine.several_models import Models
from fastcloze.engine.tasks.base import Task
from fastcloze.options import Writing
from fastcloze.paths import AnyPath, PathLike, as_path
from fastcloze.tables.footer import Footer, first_footer, scan_files
from fastcloze.tables.read.source import Source
from fastcloze.tables.write.output import Output, Run, Study


@contextmanager
def study_output(
    out: PathLike | None, source: Source, writing: Writing, study: Study
) -> Iterator[Output]:
    """Yield the study's output, or with no `out` a temporary one."""
    with ExitStack() as stack:
        if out is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fastcloze-"))
            out = Path(folder, "study" if study.files else "study.parquet")
        yield stack.enter_context(Output(as_path(out), source, writing, study))


@dataclass(frozen=True)
class Scores:
    folders: dict[str, AnyPath]  # By each model's name, as it was given.
    records: dict[str, Footer]  # What each model was.
    reports: list[Report]


def score(
    models: Models,
    tasks: Mapping[str, Task],
    source: Source,
    output: Output,
    announcement: str = "",
) -> Scores:
    """Run every task with each model. A task's name is its subfolder, or "" for none.

    The `announcement` is logged before each run, with its {model} and {task} filled in.
    """
    folders = {}

    def jobs_of(name: str, model: Model) -> list[Job]:
        folder = folders[name] = output.root / folder_name(model)
        return [
            Job(
                task,
                Run(folder / part if part else folder, describe(model, task, source)),
                announcement.format(model=name, task=part),
            )
            for part, task in tasks.items()
        ]

    results = run_jobs(models, jobs_of, source, output)
    records = {
        r.model: model_record(first_footer(r.job.shards.folder)) for r in results if r.job.shards
    }
    return Scores(folders, records, [result.report for result in results])


def folder_name(model: Model) -> str:
    """Name a model's scores by its weights, so that any name for that model finds them again."""
    stem = re.sub(r"[^\w.-]", "_", Path(model.bundle.model).name)[:60]
    return f"{stem}-{model.bundle.fingerprint[:8]}"


def model_record(footer: Footer) -> Footer:
    return {key: footer[key] for key in ("model", "revision", "model_fingerprint", "precision")}


def write_table(
    output: Output, rows: pl.LazyFrame | Iterator[pa.Table], record: Footer
) -> pl.LazyFrame:
    """Write the study's main table, with `record` in its metadata, and return a scan of it."""
    with output.main_table(record) as (temporary, metadata):
        if isinstance(rows, pl.LazyFrame):
            _write_parquet(rows, temporary, metadata)
        else:
            _write_tables(rows, temporary, metadata)
    return scan_files([output.result])


def _write_parquet(rows: pl.LazyFrame, path: Path, metadata: dict[str, str]) -> None:
    try:
        rows.sink_parquet(path, metadata=metadata)
        pq.read_metadata(path)  # This fails if the file's last bytes were lost.
    except (pl.exceptions.ComputeError, pa.ArrowInvalid):
        # polars can report a full disk as "Invalid thrift". Writing on brings out the true cause.
        with path.open("ab") as file:
            file.write(bytes(1 << 20))
        raise


def _write_tables(tables: Iterator[pa.Table], path: Path, metadata: dict[str, str]) -> None:
    first = next(tables)
    with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(table)
        writer.add_key_value_metadata(metadata)
