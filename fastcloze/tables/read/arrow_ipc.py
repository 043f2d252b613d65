"""Read Arrow's own files (also called Feather) and streams."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from fastcloze.tables.read.columns import WantedColumn
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.reader import Batches, Reader


def read_arrow(path: Path, options: ReadOptions, wanted: Sequence[WantedColumn]) -> Reader:
    with path.open("rb") as start:
        is_stream = start.read(6) != b"ARROW1"
    opener = pa.ipc.open_stream if is_stream else pa.ipc.open_file

    def batches() -> Batches:
        with pa.OSFile(str(path)) as file, opener(file) as reader:
            if is_stream:
                yield from reader
            else:
                yield from map(reader.get_batch, range(reader.num_record_batches))

    with pa.OSFile(str(path)) as file, opener(file) as reader:
        schema = reader.schema
    return Reader(schema, sum(map(len, batches())), batches)
