"""The stimuli that every run of the study scores: its input, with the neutral context added."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import chain

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.errors import FastclozeError, Option, log
from fastcloze.files import atomic, text_checksum
from fastcloze.paths import AnyPath
from fastcloze.studies.common import storable
from fastcloze.tables.read.columns import find_column, fold
from fastcloze.tables.read.source import Source

_TRIPLE, _HAS_NEUTRAL = "\x01triple", "\x01neutral"
_REGROUP_ROWS = 200_000


@dataclass(frozen=True)
class StimulusColumns:
    target: str = "target"
    related: str = "related"
    unrelated: str = "unrelated"
    context: str = "context"

    def __post_init__(self) -> None:
        if len(set(map(fold, astuple(self)))) < 4:
            raise FastclozeError(
                f"{Option('target_column')}, {Option('related_column')}, "
                f"{Option('unrelated_column')} and {Option('context_column')} must name four "
                f"columns, not {', '.join(map(repr, astuple(self)))}."
            )

    @property
    def triple(self) -> list[str]:
        return [self.target, self.related, self.unrelated]

    def spelled(self, names: Sequence[str]) -> "StimulusColumns":
        """As a table with these columns spells them."""
        return StimulusColumns(*(find_column(names, name) or name for name in astuple(self)))

    def renamed(self, names: Mapping[str, str]) -> "StimulusColumns":
        return StimulusColumns(*(names[name] for name in astuple(self.spelled(list(names)))))

    def target_key(self) -> pl.Expr:
        """Trials of one target word are a cluster, whatever its case."""
        return _word(self.target).str.to_lowercase()

    def triple_key(self, *, keeps_case: bool = False) -> pl.Expr:
        """The same text for all rows of one triple, and null if a word is missing."""
        target = _word(self.target) if keeps_case else self.target_key()
        words = target, _word(self.related), _word(self.unrelated)
        return pl.concat_str(words, separator="\n").str.normalize()


def _word(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.String).str.strip_chars().replace("", None)


class StimulusFile:
    def __init__(self, source: Source, asked: StimulusColumns, neutral: str | None) -> None:
        """`neutral` is the context to add where a triple lacks it."""
        columns = asked.spelled(source.schema.names)
        own_names = [] if asked == StimulusColumns() else [vars(columns)]
        self.identity = text_checksum(source.fingerprint, neutral, *own_names)
        self.given, self.columns, self.neutral = source, columns, neutral
        self.input_rows: pl.Series | None = None  # Of each row, if repeated triples were left out.
        if columns.context in source.schema.names:
            if neutral and pa.types.is_null(source.schema.field(columns.context).type):
                raise FastclozeError(
                    f"The column {columns.context!r} is empty.",
                    "Fill it, or drop it to run only the neutral context.",
                )
            return
        if neutral is None:
            raise FastclozeError(
                f"The table has no column 'context', so {Option('add_neutral', False)} leaves "
                "nothing to score.",
                f"Drop it, or name the contexts with {Option('context_column')}.",
            )
        log.warning(
            "The table has no column 'context', so only the neutral context is run. If it has "
            f"contexts under another name, give that with {Option('context_column')}."
        )
        table, self.input_rows = distinct_triples(storable(source.read_all()), neutral, columns)
        self.given = replace(
            source, schema=table.schema, n_rows=len(table), tables=lambda: iter([table])
        )
        self.neutral = None

    @cached_property
    def stimuli(self) -> Source:
        """The rows to score: those that were given, and then the neutral ones that are added."""
        given, no_rows, added = self.given, storable(self.given.no_rows()), []
        if self.neutral:
            tables = map(storable, given.tables())
            added = [missing_neutral_rows(tables, no_rows, self.neutral, self.columns)]
            if count := len(added[0]):
                log.info(f"The neutral context is added where a triple lacks it: {count:,}.")

        def all_tables() -> Iterator[pa.Table]:
            return filter(len, map(storable, chain(given.tables(), added)))

        n_rows = given.n_rows + sum(map(len, added))
        return Source(no_rows.schema, n_rows, all_tables, lambda: self.identity, given.paths)

    def write(self, file: AnyPath) -> None:
        with atomic(file) as temporary, pq.ParquetWriter(temporary, self.stimuli.schema) as writer:
            for table in self.stimuli.tables():
                writer.write_table(table)


def is_neutral(context: pl.Expr, neutral: str) -> pl.Expr:
    """Whatever its case, spacing, markers, kind of blank and final full stop."""

    def plain(text: pl.Expr) -> pl.Expr:
        text = text.cast(pl.String).str.to_lowercase()
        text = text.str.replace_all(r"\[mask\]|<mask>|_{3,}", "_")
        return text.str.replace_all(r"\s|\[cls\]|\[sep\]|</?s>", "").str.strip_suffix(".")

    return (plain(context) == plain(pl.lit(neutral))).fill_null(False)


def _as(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(kind):
        column = column.cast(kind.value_type).dictionary_encode()
    return column.cast(kind)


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
