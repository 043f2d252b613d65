"""Cut buckets into batches that fit the device, and share the CPU's cores among them.

A batch for each core is fastest, since no thread waits for another. But a small input has too few
batches for that, and each batch in flight takes memory. Times are estimates, and their unit is the
time that one core takes for one token.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Batch, NextTokenMasks

MAX_SEQUENCES = 65_535  # CUDA's limit on a grid dimension that attention uses for the batch.
MAX_ELEMENTS = 2**31 - 1  # CUDA kernels index with 32 bits.
_TOKENS_PER_THREAD = 320  # A larger batch falls out of the cache.
_BYTES_PER_TOKEN = 4
_SCALING = 0.85  # A batch runs `threads ** _SCALING` times as fast as on one, as two cores show.
_BATCH_TIME = 24  # Every batch reads all the weights, however few tokens it has.
REOPENING_TIME = 250  # Another thread layout needs the graphs opened again.

Shapes = Sequence[tuple[int, ...]]  # The number of sequences and their length, for each bucket.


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


@dataclass(frozen=True)
class ThreadLayout:
    concurrent_batches: int
    batch_tokens: int
    time: float


def first_concurrency(n_rows: int, n_text_bytes: float, n_cores: int) -> int:
    """Guess the layout from the input's size, so that a model is seldom opened a second time."""
    has_text = n_text_bytes >= _BYTES_PER_TOKEN * _TOKENS_PER_THREAD * n_cores
    return n_cores if has_text and n_rows >= 2 * n_cores else 1


def thread_layouts(
    shapes: Shapes, n_cores: int, sizes: Sizes, free_bytes: int, max_tokens: int, *, is_asked: bool
) -> list[ThreadLayout]:
    """List the layouts that fit in half of the free memory. One batch at a time always does.

    Batches are kept small enough for the cache, unless the user `is_asked` for `max_tokens`.
    """
    n_tokens = sum(count * length for count, length in shapes)
    longest = max(length for _, length in shapes)
    found = []
    for concurrent_batches in sorted({n_cores >> shift for shift in range(n_cores.bit_length())}):
        threads = n_cores / concurrent_batches
        tokens = max_tokens if is_asked else min(max_tokens, int(_TOKENS_PER_THREAD * threads))
        tokens = min(tokens, -(-n_tokens // concurrent_batches))
        n_bytes = concurrent_batches * _batch_bytes(tokens, longest, sizes)
        if concurrent_batches == 1 or 2 * n_bytes <= free_bytes:
            time = _busiest_run(shapes, tokens, concurrent_batches) / threads**_SCALING
            found.append(ThreadLayout(concurrent_batches, tokens, time))
    return found


def _busiest_run(shapes: Shapes, max_tokens: int, concurrent_batches: int) -> int:
    """The time of the run that ends last, when each takes the largest batch that is left."""
    times = []
    for count, length in shapes:
        each = sequences_per_batch(count, length, max_tokens)
        times += [min(each, count - done) * length + _BATCH_TIME for done in range(0, count, each)]
    runs = [0] * concurrent_batches
    for time in sorted(times, reverse=True):
        heapq.heapreplace(runs, runs[0] + time)
    return max(runs)


def _batch_bytes(tokens: int, longest: int, sizes: Sizes) -> int:
    """Estimate a batch's memory: the layers' values, attention's scores and a slice of the head."""
    floats_per_token = 4 * sizes.intermediate + 8 * sizes.hidden + 2 * sizes.n_heads * longest
    return 4 * max(tokens, longest) * floats_per_token + (128 << 20)
