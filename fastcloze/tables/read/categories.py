"""Keep a categorical column as small as the rows that it holds.

Every slice of such a column carries all of its categories. Where there are about as many categories
as rows, each block and each row group would cost as much as the whole input.
"""

import pyarrow as pa
import pyarrow.compute as pc

# A list of categories up to this size is kept whole, so that a factor keeps its unused levels.
_SMALL_BYTES = 16 << 10


def without_unused_categories(table: pa.Table) -> pa.Table:
    """Cut long lists of categories down to those in use. An ordered list is needed whole."""
    for at, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) and not field.type.ordered:
            chunks = list(map(_trimmed, table.column(at).chunks))
            table = table.set_column(at, field, pa.chunked_array(chunks, field.type))
    return table


def _trimmed(chunk: pa.DictionaryArray) -> pa.DictionaryArray:
    if chunk.dictionary.nbytes <= _SMALL_BYTES:
        return chunk
    used = pc.unique(chunk.indices).drop_null().sort()
    indices = pc.index_in(chunk.indices, used).cast(chunk.type.index_type)
    return pa.DictionaryArray.from_arrays(indices, chunk.dictionary.take(used))


def decoded_bytes(table: pa.Table) -> int:
    """The size that the table would have if each categorical cell held its own text."""
    return sum(_decoded_bytes(chunk) for column in table.columns for chunk in column.chunks)


def _decoded_bytes(chunk: pa.Array) -> int:
    if not pa.types.is_dictionary(chunk.type):
        return int(chunk.nbytes)
    if not has_lengths(chunk.dictionary.type):
        return 8 * len(chunk)
    lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
    return int(chunk.indices.nbytes + pc.sum(lengths, min_count=0).as_py())


def has_lengths(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
