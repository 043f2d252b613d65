"""The study's own copy of its input, which has the neutral context and which every run reads."""

from dataclasses import dataclass, replace
from itertools import chain

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.analysis.common import storable
from fastcloze.analysis.priming.columns import StimulusColumns
from fastcloze.analysis.priming.neutral import distinct_triples, missing_neutral_rows
from fastcloze.errors import FastclozeError, log, option
from fastcloze.files import atomic, text_checksum
from fastcloze.paths import AnyPath, is_same_file
from fastcloze.tables.footer import read_metadata
from fastcloze.tables.read.source import Source, open_source

_MADE_FROM = "fastcloze_stimuli"


@dataclass(frozen=True)
class StimulusFile:
    given: Source
    columns: StimulusColumns  # As the input spells them.
    neutral: str | None  # The context to add where a triple lacks it.
    identity: str
    input_rows: pl.Series | None = None  # Of each given row, where repeated triples were left out.

    @classmethod
    def of(cls, source: Source, asked: StimulusColumns, neutral: str | None) -> "StimulusFile":
        columns = asked.spelled(source.schema.names)
        own_names = [] if asked == StimulusColumns() else [vars(columns)]
        identity = text_checksum(source.fingerprint, neutral, *own_names)
        if columns.context in source.schema.names:
            if neutral and pa.types.is_null(source.schema.field(columns.context).type):
                raise FastclozeError(
                    f"The column {columns.context!r} is empty. Fill it, or drop it to run only the "
                    "neutral context."
                )
            return cls(source, columns, neutral, identity)
        if neutral is None:
            raise FastclozeError(
                f"The table has no column 'context', so {option('add_neutral', False)} leaves "
                f"nothing to score. Drop it, or name the contexts with {option('context_column')}."
            )
        log.warning(
            "The table has no column 'context', so only the neutral context is run. If it has "
            f"contexts under another name, give that with {option('context_column')}."
        )
        table, rows = distinct_triples(storable(source.read_all()), neutral, columns)
        distinct = replace(
            source, schema=table.schema, n_rows=len(table), tables=lambda: iter([table])
        )
        return cls(distinct, columns, None, identity, rows)

    def stored(self, file: AnyPath, *, overwrite: bool) -> Source:
        source, stored = self.given, read_metadata(file, _MADE_FROM)
        if any(is_same_file(file, given) for given in source.paths):
            raise FastclozeError(
                f"The results would replace {file}. Choose another {option('out')}."
            )
        if stored not in {None, self.identity} and not overwrite:
            raise FastclozeError(
                f"{file.parent} holds the scores of another input, other columns or another "
                f"neutral context. Choose another {option('out')}, or add "
                f"{option('overwrite', True)} to replace them."
            )
        # The scores hold none of the user's columns, so the file may gain those that it once lost.
        if stored != self.identity or source.columns_fingerprint:
            self._write(file)
        opened = open_source(file)
        return replace(opened, identify=lambda: self.identity, columns_fingerprint=None)

    def _write(self, file: AnyPath) -> None:
        no_rows, added = storable(self.given.no_rows()), []
        if self.neutral:
            tables = map(storable, self.given.tables())
            added = [missing_neutral_rows(tables, no_rows, self.neutral, self.columns)]
        if added and len(added[0]):
            log.info(f"The neutral context is added where a triple lacks it: {len(added[0]):,}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic(file) as temporary, pq.ParquetWriter(temporary, no_rows.schema) as writer:
            for table in filter(len, chain(self.given.tables(), added)):
                writer.write_table(storable(table))
            writer.add_key_value_metadata({_MADE_FROM: self.identity})
