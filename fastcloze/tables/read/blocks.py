"""Cut the stream of rows at shard boundaries, and within a shard where it would fill memory."""

from collections.abc import Container, Generator
from dataclasses import dataclass

import pyarrow as pa

from fastcloze.errors import FastclozeError
from fastcloze.options import USUAL_LIMITS, SizeLimits
from fastcloze.tables.read.categories import decoded_bytes, without_unused_categories
from fastcloze.tables.read.source import Source


@dataclass(frozen=True)
class Block:
    """Consecutive input rows of one shard."""

    first_row: int
    table: pa.Table
    ends_shard: bool


def blocks(
    source: Source,
    shard_rows: int,
    finished: Container[int] = (),
    *,
    first_row: int = 0,
    limits: SizeLimits = USUAL_LIMITS,
) -> Generator[Block, None, None]:
    """Yield the source's rows in blocks, leaving out the shards whose numbers are in `finished`.

    A worker's source starts in the middle of the input, and `first_row` says at which row.
    """
    if not source.n_rows:
        yield Block(0, source.no_rows(), True)
    held: list[pa.Table] = []
    row, held_bytes = first_row, 0
    for table in source.tables():
        row_bytes = decoded_bytes(table) // max(len(table), 1) + 1
        while len(table):
            shard = row // shard_rows
            shard_end = min((shard + 1) * shard_rows, source.n_rows)
            count = min(
                len(table), shard_end - row, (limits.block_bytes - held_bytes) // row_bytes + 1
            )
            if count <= 0:
                raise FastclozeError("The input has more rows than it had. Run it again.")
            taken, table, row = table.slice(0, count), table.slice(count), row + count
            if shard in finished:
                continue
            held.append(without_unused_categories(taken))
            held_bytes += count * row_bytes
            if row == shard_end or held_bytes >= limits.block_bytes:
                whole = pa.concat_tables(held)
                yield Block(row - len(whole), whole, row == shard_end)
                held, held_bytes = [], 0
