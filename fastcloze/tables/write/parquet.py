"""A parquet file that takes its name only when it is whole and on the disk."""

import json
from contextlib import ExitStack, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from fastcloze.files import atomic
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import KEY, Footer
from fastcloze.tables.portable import without_null_vectors
from fastcloze.tables.read.categories import without_unused_categories

_REPETITIVE = {"status", "note", "top_token", "n_pieces", "top_tokens.list.element"}


class ParquetFile:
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
