"""Choose how many input rows a shard holds."""

from contextlib import closing

import numpy as np
import pyarrow as pa

from fastcloze.engine.tasks.base import Task, result_bytes
from fastcloze.runtime.device import Device, Gpu
from fastcloze.tables.read.source import Source, blocks
from fastcloze.text.tokens import Encoder

_SHARD_RESULT_BYTES = 256 << 20
_SHORT_ROW_TOKENS = 16  # The CPU's usual shard size suits rows of this length.


def choose_shard_rows(task: Task, source: Source, encoder: Encoder, device: Device) -> int:
    """Return the device's usual size, or less where a row's results are large.

    Where many rows share a context, a shard gets more rows, so that it still fills its batches.
    """
    row_bytes = max(result_bytes(task.outputs(encoder.sizes), encoder.sizes), 1)
    fitting = max(_SHARD_RESULT_BYTES // row_bytes, 1)
    usual, most = min(device.shard_rows, fitting), min(Gpu.shard_rows, fitting)
    if not task.shares_contexts or usual >= min(most, source.n_rows):
        return usual
    with closing(blocks(source, most, limits=encoder.limits)) as read:
        sample = _rows_of_random_contexts(task, next(read).table, usual)
    output = next(task.slices_of_block(sample, encoder))
    n_tokens = sum(bucket.ids.size for bucket in output.bucket().buckets)
    sharing = _SHORT_ROW_TOKENS * len(output.rows) // n_tokens if n_tokens else 0
    return min(usual << (sharing.bit_length() - 1), most) if sharing >= 4 else usual


def _rows_of_random_contexts(task: Task, table: pa.Table, n_rows: int) -> pa.Table:
    coded = task.texts(table)["text"].to_arrow().dictionary_encode()
    order = np.random.default_rng(0).permutation(len(coded.dictionary))
    return table.take(np.argsort(order[coded.indices.to_numpy()], kind="stable")[:n_rows])
