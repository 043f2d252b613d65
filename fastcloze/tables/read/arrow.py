"""Read Arrow's own files, which are also called Feather, and its streams."""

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
        with pa.OSFile(str(path)) as file, opener(file) as ipc:
            yield from ipc if is_stream else map(ipc.get_batch, range(ipc.num_record_batches))

    with pa.OSFile(str(path)) as file, opener(file) as ipc:
        return Reader(ipc.schema, sum(map(len, batches())), batches)
