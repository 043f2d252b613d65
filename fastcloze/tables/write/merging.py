"""Merge the shards of one model, or of several, into one file."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import pyarrow as pa

from fastcloze.paths import AnyPath
from fastcloze.tables.footer import MODEL, Footer, shard_paths
from fastcloze.tables.read.parquet import open_parquet
from fastcloze.tables.write.shards import ParquetFile


def total(footers: Iterable[Footer], key: str) -> Counter[str]:
    """Add up the footers' `statuses` or `notes`."""
    return sum((Counter(footer[key]) for footer in footers), Counter())


def merged_footer(by_model: Mapping[str | None, list[Footer]]) -> Footer:
    """Return the file's footer. A table with no `model` column has one model, named None."""
    if None in by_model:
        return _footer_of_shards(by_model[None])
    return _footer_of_models({str(name): _footer_of_shards(f) for name, f in by_model.items()})


def _footer_of_shards(footers: list[Footer]) -> Footer:
    """Return the footer that a single shard with all of these shards' rows would have."""
    n_rows = footers[0]["input_rows"]
    merged = footers[0] | {"first_row": 0, "end_row": n_rows, "shard_rows": max(n_rows, 1)}
    for key in "device", "self_check", "weights_checksum":  # These may change when a run resumes.
        merged[key] = ",".join(sorted({shard.get(key, "unknown") for shard in footers}))
    return merged | _totals(footers)


def _footer_of_models(by_model: Mapping[str, Footer]) -> Footer:
    """Return a footer with what the models' footers share, and with each of them under `models`."""
    first, *others = footers = list(by_model.values())
    shared = {key: first[key] for key in first if all(f.get(key) == first[key] for f in others)}
    listed = {key: ",".join(str(f[key]) for f in footers) for key in ("model", "precision")}
    identity = ",".join(
        f"{name}={footer['model_fingerprint']}" for name, footer in by_model.items()
    )
    return shared | listed | _totals(footers) | {"model_fingerprint": identity, "models": by_model}


def _totals(footers: list[Footer]) -> Footer:
    return {key: dict(total(footers, key)) for key in ("statuses", "notes")}


def merged_rows(by_model: Mapping[str | None, AnyPath]) -> Iterator[pa.Table]:
    for model, folder in by_model.items():
        for path in shard_paths(folder):
            with open_parquet(path) as file:
                for table in map(file.read_row_group, range(file.num_row_groups)):
                    yield table if model is None else with_model_column(table, model)


def with_model_column(table: pa.Table, model: str) -> pa.Table:
    return table.append_column(MODEL, pa.repeat(model, len(table)))


def write_parquet(out: AnyPath, tables: Iterator[pa.Table], footer: Footer) -> None:
    first = next(tables)
    file = ParquetFile(out, schema := first.schema.remove_metadata())
    try:
        for table in chain([first], tables):
            file.write(table if table.schema == schema else table.cast(schema))
    except BaseException as error:
        file.abandon(error)
        raise
    file.commit(footer)
