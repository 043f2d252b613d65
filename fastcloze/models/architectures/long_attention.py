"""Attention for sequences of thousands of tokens, without a length-by-length tensor.

Each kind is a branch in the graph. The host chooses by the batch's length, so short rows get the
plain, unmasked kernel, which on CUDA is flash attention.
"""

import numpy as np

from fastcloze.models.architectures.base import Sizes
from fastcloze.models.builder import Builder, Value

_BLOCK_TOKENS = 64
_KEY_MULTIPLE = 8  # CUDA's fused kernel takes a mask only if its rows are aligned.
_LONG_TOKENS, _N_TILES = 1024, 16


def full(g: Builder, query: Value, key: Value, value: Value, sizes: Sizes) -> Value:
    """The CPU's kernel holds every score at once (3 GB at 8,192 tokens), so long rows are tiled."""

    def tiled(g: Builder) -> Value:
        tiles = g.ops("Split", _N_TILES, query, axis=1, num_outputs=_N_TILES)
        return g.op("Concat", *(g.attention(q, key, value, sizes.n_heads) for q in tiles), axis=1)

    return g.branch("is_long", tiled, lambda g: g.attention(query, key, value, sizes.n_heads))


def local(g: Builder, query: Value, key: Value, value: Value, sizes: Sizes) -> Value:
    """Each block of queries is a sequence of its own, with the keys within its reach."""
    queries = g.input("block_queries", np.int64, ["blocks", _BLOCK_TOKENS])
    keys = g.input("block_keys", np.int64, ["blocks", "keys"])
    mask = g.input("block_mask", bool, ["blocks", 1, _BLOCK_TOKENS, "keys"])
    back = g.input("block_token_indices", np.int64, ["block_batch", "block_length"])

    def in_blocks(g: Builder) -> Value:
        def take(x: Value, token_indices: Value) -> Value:
            return g.op("Gather", g.reshape(x, -1, sizes.hidden), token_indices)

        blocks = take(query, queries), take(key, keys), take(value, keys)
        return take(g.attention(*blocks, sizes.n_heads, mask), back)

    return g.branch(
        "is_beyond_reach", in_blocks, lambda g: g.attention(query, key, value, sizes.n_heads)
    )


def feed(n_sequences: int, length: int, reach: int) -> dict[str, np.ndarray]:
    flags = {"is_long": length > _LONG_TOKENS, "is_beyond_reach": length > reach + 1}
    if not flags["is_beyond_reach"]:
        n_sequences = length = 1  # The blocks are not read.
    starts = np.arange(0, length, _BLOCK_TOKENS)[:, None]
    queries = np.minimum(starts + np.arange(_BLOCK_TOKENS), length - 1)  # The last one repeats.
    n_keys = -(-min(_BLOCK_TOKENS + 2 * reach, length) // _KEY_MULTIPLE) * _KEY_MULTIPLE
    keys = np.maximum(starts - reach, 0) + np.arange(n_keys)
    mask = (np.abs(queries[:, :, None] - keys[:, None]) <= reach) & (keys[:, None] < length)
    sequence = np.arange(n_sequences)[:, None]
    firsts = length * sequence[:, None]
    return {name: np.array(value) for name, value in flags.items()} | {
        "block_queries": (firsts + queries).reshape(-1, _BLOCK_TOKENS),
        "block_keys": (firsts + np.minimum(keys, length - 1)).reshape(-1, n_keys),
        "block_mask": np.tile(mask[:, None], (n_sequences, 1, 1, 1)),
        "block_token_indices": queries.size * sequence + np.arange(length),
    }
