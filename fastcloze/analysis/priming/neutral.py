"""Recognise the neutral context, and make rows with it for the triples that have none."""

from collections.abc import Iterable

import polars as pl
import pyarrow as pa

from fastcloze.analysis.priming.scenarios import TRIPLE
from fastcloze.engine.read.columns import find_column

_IS_NEUTRAL = "\x01neutral"
_REGROUP_ROWS = 200_000


def is_neutral(context: pl.Expr, neutral: str) -> pl.Expr:
    """Whatever its case, spacing, markers, kind of blank and final full stop."""

    def plain(text: pl.Expr) -> pl.Expr:
        text = text.cast(pl.String).str.to_lowercase()
        text = text.str.replace_all(r"\[mask\]|<mask>|_{3,}", "_")
        return text.str.replace_all(r"\s|\[cls\]|\[sep\]|</?s>", "").str.strip_suffix(".")

    return (plain(context) == plain(pl.lit(neutral))).fill_null(False)


def missing_neutral_rows(tables: Iterable[pa.Table], schema: pa.Schema, neutral: str) -> pa.Table:
    """A row keeps the columns that describe triples: those that vary within none."""
    context = find_column(schema.names, "context") or ""
    keys = [found for name in [*TRIPLE, "relation"] if (found := find_column(schema.names, name))]
    kept = [name for name in schema.names if name not in {*keys, context}]
    held = [pl.DataFrame(schema.empty_table()).with_columns(pl.lit(False).alias(_IS_NEUTRAL))]

    def regroup() -> None:
        rows = pl.concat([frame[[*keys, *kept, _IS_NEUTRAL]] for frame in held])
        n_triples = rows[keys].n_unique()
        kept[:] = [name for name in kept if rows[[*keys, name]].n_unique() == n_triples]
        firsts = (pl.nth(rows.get_column_index(name)).first() for name in kept)
        triples = rows.group_by(pl.nth(range(len(keys))), maintain_order=True)
        held[:] = [triples.agg(*firsts, pl.col(_IS_NEUTRAL).any())]

    for frame in map(pl.DataFrame, tables):
        held.append(frame.with_columns(is_neutral(pl.col(context), neutral).alias(_IS_NEUTRAL)))
        if sum(map(len, held[1:])) > max(len(held[0]), _REGROUP_ROWS):
            regroup()
    regroup()
    is_whole = (pl.col(name).cast(pl.String).str.strip_chars() != "" for name in keys[:3])
    lacking = held[0].filter(~pl.col(_IS_NEUTRAL), *is_whole).to_arrow()
    columns = {name: lacking[name] for name in [*keys, *kept]} | {
        context: pa.repeat(neutral, len(lacking))
    }
    arrays = [columns.get(f.name, pa.nulls(len(lacking), f.type)).cast(f.type) for f in schema]
    return pa.table(arrays, schema=schema)
