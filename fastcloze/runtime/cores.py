"""Share the CPU's cores among batches that run at once.

A batch for each core is fastest, since no thread waits for another. But a small input has too few
batches for that, and each batch in flight takes memory. Times are estimates, and their unit is the
time that one core takes for one token.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from fastcloze.models.architectures.base import Sizes
from fastcloze.runtime.batching import sequences_per_batch

_TOKENS_PER_THREAD = 320  # A larger batch falls out of the cache.
_BYTES_PER_TOKEN = 4
_SCALING = 0.85  # A batch runs `threads ** _SCALING` times as fast as on one, as two cores show.
_BATCH_TIME = 24  # Every batch reads all the weights, however few tokens it has.
REOPENING_TIME = 250  # Another thread layout needs the graphs opened again.

Shapes = Sequence[tuple[int, ...]]  # The number of sequences and their length, for each bucket.


@dataclass(frozen=True)
class ThreadLayout:
    concurrent_batches: int
    batch_tokens: int
    time: float


def first_concurrency(n_rows: int, n_text_bytes: float, n_cores: int) -> int:
    """Guess the layout from the input's size, so that a model is seldom opened a second time."""
    is_ample = (
        n_rows >= 2 * n_cores and n_text_bytes >= _BYTES_PER_TOKEN * _TOKENS_PER_THREAD * n_cores
    )
    return n_cores if is_ample else 1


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
        if (
            concurrent_batches == 1
            or 2 * concurrent_batches * _batch_bytes(tokens, longest, sizes) <= free_bytes
        ):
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
