"""Attention from left to right, in plain sequences or in packed prefix trees.

A batch of trees has `positions` and `ends` for each token. Token i attends to token j exactly if
j <= i < ends[j]. A plain batch needs no mask, so on CUDA it can take flash attention.
"""

from collections.abc import Sequence

import numpy as np

from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Batch
from fastcloze.models.builder import Builder, Value

# What is added to a hidden token's score. Pythia's scores outgrow fp16, so it attends in fp32.
# CUDA's kernel scales the sum, which would overflow if this were fp32's least number.
_HIDDEN_FP16, _HIDDEN_FP32 = -65_000.0, -1e30
_LONG_TOKENS, _N_TILES = 2048, 16


def positions(g: Builder) -> Value:
    return g.input("position_ids", np.int64, ["batch", "length"])


def feed(batch: Batch) -> dict[str, np.ndarray]:
    n_sequences, length = batch.ids.shape
    cells, is_tree, is_long = np.arange(length), "ends" in batch.per_token, length > _LONG_TOKENS
    places = batch.per_token["positions"] if is_tree else np.tile(cells, (n_sequences, 1))
    # Padding too must see a token, or its softmax would be NaN.
    ends = (
        np.maximum(batch.per_token["ends"], cells + 1) if is_tree else np.full((1, length), length)
    )
    found = {"position_ids": places.astype(np.int64)}
    found |= {"is_tree": np.array(is_tree), "is_long": np.array(is_long)}
    for name, is_read in {"tree": is_tree or not is_long, "long": is_long}.items():
        given = ends if is_read else np.full((1, _N_TILES), _N_TILES)  # A small one stands in.
        found[f"{name}_cells"] = np.arange(given.shape[1], dtype=np.int32)
        found[f"{name}_ends"] = given[:, None, None].astype(np.int32)
    return found


def _cells_and_ends(g: Builder, name: str) -> tuple[Value, Value]:
    cells = g.input(f"{name}_cells", np.int32, [f"{name}_length"])
    return cells, g.input(f"{name}_ends", np.int32, [f"{name}_batch", 1, 1, f"{name}_length"])


def _is_seen(g: Builder, queries: Value, keys: Value, ends: Value) -> Value:
    queries = g.reshape(queries, -1, 1)
    return g.op("And", g.op("LessOrEqual", keys, queries), g.op("Less", queries, ends))


def _tiles(g: Builder, x: Value, axis: int) -> Sequence[Value]:
    return g.ops("Split", _N_TILES, x, axis=axis, num_outputs=_N_TILES)


def _tiles_so_far(g: Builder, x: Value, axis: int) -> list[Value]:
    """The first tile, the first two together, and so on."""
    tiles = _tiles(g, x, axis)
    return [tiles[0], *(g.op("Concat", *tiles[:n], axis=axis) for n in range(2, _N_TILES)), x]


class CausalAttention:
    """It is made once for a graph, with the masks, and is called once for each layer."""

    def __init__(self, g: Builder, sizes: Sizes, n_key_heads: int, in_fp32: bool) -> None:
        self._g, self._sizes, self._n_key_heads = g, sizes, n_key_heads
        self._in_fp32 = in_fp32 or not g.is_half
        # CUDA fuses attention with grouped keys only in fp16.
        self._repeats_keys = self._in_fp32 and n_key_heads < sizes.n_heads
        self._hidden = _HIDDEN_FP32 if self._in_fp32 else _HIDDEN_FP16
        cells, ends = _cells_and_ends(g, "tree")
        dtype = np.float32 if self._in_fp32 else np.float16
        added = g.constant(0, dtype), g.constant(self._hidden, dtype)
        self._mask = g.op("Where", _is_seen(g, cells, cells, ends), *added)
        self._tile_masks = []
        if not g.is_half and sizes.max_tokens > _LONG_TOKENS:
            cells, ends = _cells_and_ends(g, "long")
            parts = _tiles(g, cells, 0), _tiles_so_far(g, cells, 0), _tiles_so_far(g, ends, 3)
            self._tile_masks = [_is_seen(g, *tile) for tile in zip(*parts, strict=True)]

    def __call__(self, query: Value, key: Value, value: Value) -> Value:
        g, n_heads = self._g, self._sizes.n_heads
        heads = {"q_num_heads": n_heads, "kv_num_heads": self._n_key_heads}
        if self._repeats_keys:
            key, value, heads["kv_num_heads"] = self._repeated(key), self._repeated(value), n_heads

        def masked(g: Builder, query: Value, key: Value, value: Value, mask: Value) -> Value:
            if g.rounds_inputs:
                return self._in_any_order(g, query, key, value, mask)
            return g.op("Attention", query, key, value, mask, **heads)

        def whole(g: Builder) -> Value:
            if g.rounds_inputs:
                return masked(g, query, key, value, self._mask)
            return g.branch(
                g.input("is_tree", bool, []),
                lambda g: masked(g, query, key, value, self._mask),
                lambda g: g.op("Attention", query, key, value, is_causal=1, **heads),
            )

        def tiled(g: Builder) -> Value:
            """The CPU's kernel holds every score at once, which is gigabytes for a long row."""
            parts = _tiles(g, query, 1), _tiles_so_far(g, key, 1), _tiles_so_far(g, value, 1)
            tiles = zip(*parts, self._tile_masks, strict=True)
            return g.op("Concat", *(masked(g, *tile) for tile in tiles), axis=1)

        if self._tile_masks:
            return g.branch(g.input("is_long", bool, []), tiled, whole)
        return g.narrow(whole(g)) if self._in_fp32 else whole(g)

    def _in_any_order(
        self, g: Builder, query: Value, key: Value, value: Value, mask: Value
    ) -> Value:
        """Attention whose result does not depend on where in a tree its tokens stand.

        That place decides the order of the sums, and so their last bit. int8's rounding would let
        that bit grow to a tenth of a bit in a score. So the sums over tokens are made in float64.
        """
        n_heads, last = self._sizes.n_heads, g.constant([-1])
        query, key, value = (
            g.op("Transpose", g.reshape(x, 0, 0, n_heads, -1), perm=[0, 2, 1, 3])
            for x in (query, key, value)
        )
        scale = (self._sizes.hidden // n_heads) ** -0.5
        scores = g.fused("FusedMatMul", query, key, transB=1, alpha=scale)
        if mask is self._mask:
            scores = g.op("Add", scores, mask)
        else:  # A tile's mask is true or false, to spare memory.
            scores = g.op("Where", mask, scores, g.constant(self._hidden, np.float32))
        weights = g.op("Exp", g.op("Sub", scores, g.op("ReduceMax", scores, last)))
        weights = g.cast(weights, np.float64)
        sums = g.op("MatMul", weights, g.cast(value, np.float64)), g.op("ReduceSum", weights, last)
        mixed = g.op("Div", *(g.cast(total, np.float32) for total in sums))
        return g.reshape(g.op("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, -1)

    def _repeated(self, x: Value) -> Value:
        """Keys or values, with a copy for each head of their group."""
        g, sizes = self._g, self._sizes
        heads = g.reshape(x, 0, 0, self._n_key_heads, sizes.hidden // sizes.n_heads)
        groups = np.arange(sizes.n_heads) // (sizes.n_heads // self._n_key_heads)
        return g.reshape(g.op("Gather", heads, g.constant(groups), axis=2), 0, 0, sizes.hidden)
