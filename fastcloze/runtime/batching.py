"""Cut buckets into batches that fit the device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fastcloze.models.batch import Batch, NextTokenMasks

MAX_SEQUENCES = 65_535  # CUDA's limit on a grid dimension that attention uses for the batch.
MAX_ELEMENTS = 2**31 - 1  # CUDA kernels index with 32 bits.


@dataclass(frozen=True)
class Schedule:
    """The sequences to run, each distinct one once, in buckets of one length."""

    buckets: list[Batch]
    order: np.ndarray  # For each requested readout, its place among those of all the buckets.
    most_next: int | None = None  # It needs no more next tokens than this, of `Outputs.n_next`.

    def with_classes(self, classes: np.ndarray, masks: NextTokenMasks | None = None) -> "Schedule":
        buckets = [replace(each, token_classes=classes, next_masks=masks) for each in self.buckets]
        return replace(self, buckets=buckets)


@dataclass(frozen=True)
class Limits:
    tokens: int  # In a batch.
    head_rows: int  # In a slice of the head, which holds several [rows, vocabulary] tensors.

    def halved(self, failed: Batch) -> "Limits":
        """Limits under which no batch asks for as much memory as the failed one."""
        tokens = min(self.tokens, max(failed.ids.size // 2, 1))
        n_rows = min(len(np.unique(failed.token_index)), self.head_rows)
        return Limits(tokens, max(n_rows // 2, 1))


def sequences_per_batch(n_sequences: int, length: int, max_tokens: int) -> int:
    """A bucket's batches are made even, because a few sequences left over would run slowly."""
    n_batches = -(-n_sequences // min(max(max_tokens // length, 1), MAX_SEQUENCES))
    return -(-n_sequences // n_batches)


def batches(bucket: Batch, limits: Limits) -> Iterator[tuple[int, Batch]]:
    """Consecutive batches, each with the index of its first readout."""
    n_sequences, length = bucket.ids.shape
    per_batch = sequences_per_batch(n_sequences, length, limits.tokens)
    start = 0
    while start < len(bucket):
        end_index = (bucket.token_index[start] // length + per_batch) * length
        stop = int(np.searchsorted(bucket.token_index, end_index))
        # Pooling pads every readout to the widest, so one wide span must not have many neighbours.
        widest = int(bucket.width[start:stop].max())
        if widest > 1:
            stop = min(stop, start + max(4 * limits.tokens // widest, 1))
        yield start, bucket.slice(start, stop)
        start = stop
