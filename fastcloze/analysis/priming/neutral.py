"""Recognise the neutral context, and make rows with it for the triples that have none."""

from collections.abc import Iterable

import polars as pl
import pyarrow as pa

from fastcloze.analysis.priming.columns import StimulusColumns
from fastcloze.errors import log
from fastcloze.tables.read.columns import find_column

_TRIPLE, _HAS_NEUTRAL = "\x01triple", "\x01neutral"
_REGROUP_ROWS = 200_000


def is_neutral(context: pl.Expr, neutral: str) -> pl.Expr:
    """Whatever its case, spacing, markers, kind of blank and final full stop."""

    def plain(text: pl.Expr) -> pl.Expr:
        text = text.cast(pl.String).str.to_lowercase()
        text = text.str.replace_all(r"\[mask\]|<mask>|_{3,}", "_")
        return text.str.replace_all(r"\s|\[cls\]|\[sep\]|</?s>", "").str.strip_suffix(".")

    return (plain(context) == plain(pl.lit(neutral))).fill_null(False)


def missing_neutral_rows(
    tables: Iterable[pa.Table], no_rows: pa.Table, neutral: str, columns: StimulusColumns
) -> pa.Table:
    """A row keeps the columns that are seen to describe triples: those that vary within none."""
    schema = no_rows.schema
    context, relation = columns.context, find_column(schema.names, "relation")
    working = {_TRIPLE: columns.triple_key(), _HAS_NEUTRAL: is_neutral(pl.col(context), neutral)}
    always = list(dict.fromkeys([*columns.triple, *filter(None, [relation])]))
    steady = [name for name in schema.names if name not in {*always, context}]
    held = [pl.DataFrame(no_rows).with_columns(**working)]

    def regroup() -> None:
        rows = pl.concat([frame[[*always, *steady, *working]] for frame in held])
        n_triples = rows[_TRIPLE].n_unique()
        steady[:] = [name for name in steady if rows[[_TRIPLE, name]].n_unique() == n_triples]
        triples = rows[[*always, *steady, *working]].group_by(_TRIPLE, maintain_order=True)
        firsts = pl.exclude(_HAS_NEUTRAL).drop_nulls().first()
        held[:] = [triples.agg(firsts, pl.col(_HAS_NEUTRAL).any())]

    n_rows = 0
    for frame in map(pl.DataFrame, tables):
        held.append(frame.with_columns(**working).drop_nulls(_TRIPLE))
        n_rows += len(held[-1])
        if sum(map(len, held[1:])) > max(len(held[0]), _REGROUP_ROWS):
            regroup()
    regroup()
    # With one row for each triple, a sentence's id would look as steady as a word's frequency.
    kept = [*always, *steady] if n_rows > len(held[0]) else always
    lacking = held[0].filter(~pl.col(_HAS_NEUTRAL))[kept].to_arrow()
    filled = dict(zip(kept, lacking.columns, strict=True))
    filled[context] = pa.repeat(neutral, len(lacking))
    arrays = [_as(filled.get(field.name, pa.nulls(len(lacking))), field.type) for field in schema]
    return pa.table(arrays, schema=schema)


def distinct_triples(
    table: pa.Table, neutral: str, columns: StimulusColumns
) -> tuple[pa.Table, pl.Series]:
    """Of a table with no contexts: each triple once in the neutral context, and its first row."""
    frame, row = pl.DataFrame(table), pl.col("row")
    key = columns.triple_key(keeps_case=True)  # To a cased model, "Bill" is not "bill".
    keys = frame.select(key=key).with_columns(row=pl.int_range(pl.len()))
    first = pl.when(pl.col("key").is_null()).then(row).otherwise(row.min().over("key"))
    first_of = keys.select(first).to_series()
    rows = first_of.unique(maintain_order=True)
    distinct, varying = table.take(rows.to_arrow()), []
    for at, name in enumerate(table.column_names if len(rows) < len(table) else []):
        differs = first_of.filter(frame[name].ne_missing(frame[name][first_of]))
        if len(differs) and name not in columns.triple:
            steady = rows.replace(differs.unique(), None)
            distinct = distinct.set_column(at, table.field(at), table[at].take(steady.to_arrow()))
            varying.append(repr(name))
    if len(rows) < len(table):
        log.info(f"The {len(table):,} rows hold {len(rows):,} triples, and each counts once.")
    if varying:
        log.warning(
            f"The rows of some triples differ in {', '.join(varying)}, which the trials then leave "
            "empty. To keep every row, give each a context."
        )
    return distinct.append_column(columns.context, pa.repeat(neutral, len(rows))), rows


def _as(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(kind):
        column = column.cast(kind.value_type).dictionary_encode()
    return column.cast(kind)
