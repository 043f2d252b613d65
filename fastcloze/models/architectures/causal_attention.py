"""Attention from left to right, in plain sequences or in packed prefix trees.

A batch of trees has `positions` and `ends` for each token. Token i attends to token j exactly if
j <= i < ends[j], and in a layer with a window, if their positions are also less than that apart.
A plain batch that fits the window needs no mask, so on CUDA it can take flash attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime

from fastcloze.models.batch import Batch
from fastcloze.models.builder import Attention, Builder, Value

# What is added to a hidden token's score. Pythia's scores outgrow fp16, so it attends in fp32.
# CUDA's kernel scales the sum, which would overflow if this were fp32's least number.
_HIDDEN_FP16, _HIDDEN_FP32 = -65_000.0, -1e30
_LONG_TOKENS, _N_TILES = 2048, 16


def positions(g: Builder) -> Value:
    return g.input("position_ids", np.int64, ["batch", "length"])


@dataclass(frozen=True)
class Heads:
    """How a model's layers attend."""

    count: int
    n_key_heads: int
    width: int
    in_fp32: bool
    window: int | None  # How many positions a local layer sees, its own included.
    cap: float | None  # A score s becomes cap * tanh(s / cap).


def feed(batch: Batch, window: int | None) -> dict[str, np.ndarray]:
    n_sequences, length = batch.ids.shape
    indices = np.arange(length)
    is_tree, is_long = "ends" in batch.per_token, length > _LONG_TOKENS
    position_ids, ends = indices[None], np.full((1, length), length)
    if is_tree:  # Padding too must see a token, or its softmax would be NaN.
        position_ids = batch.per_token["positions"]
        ends = np.maximum(batch.per_token["ends"], indices + 1)
    is_cut = is_tree or length > (window or length)
    found: dict[str, np.ndarray] = {
        name: np.broadcast_to(values, (n_sequences, length)).astype(np.int64, "C")
        for name, values in {"position_ids": position_ids, "ends": ends}.items()
    }
    conditions = {"is_tree": is_tree, "is_cut": is_cut, "is_long": is_long}
    found |= {name: np.array(value) for name, value in conditions.items()}
    for name, is_read in {"tree": is_cut or not is_long, "long": is_long}.items():
        # A small one stands in for a mask that no branch will read.
        given = (position_ids, ends) if is_read else np.full((2, 1, _N_TILES), _N_TILES)
        found[f"{name}_token_indices"] = np.arange(given[1].shape[1], dtype=np.int32)
        found[f"{name}_places"], found[f"{name}_ends"] = (
            each[:, None, None].astype(np.int32) for each in given
        )
    return found


def _mask_inputs(g: Builder, name: str) -> tuple[Value, Value, Value]:
    shape: list[int | str] = [f"{name}_batch", 1, 1, f"{name}_length"]
    indices = g.input(f"{name}_token_indices", np.int32, shape[-1:])
    places, ends = (g.input(f"{name}_{part}", np.int32, shape) for part in ("places", "ends"))
    return indices, places, ends


def _is_seen(g: Builder, queries: Value, keys: Value, ends: Value) -> Value:
    queries = g.reshape(queries, -1, 1)
    return g.op("And", g.op("LessOrEqual", keys, queries), g.op("Less", queries, ends))


def _is_near(g: Builder, seen: Value, queries: Value, keys: Value, window: int) -> Value:
    """`queries` and `keys` hold positions, which in a tree are not the tokens' indices in it."""
    reach = g.op("Add", keys, g.constant(window, np.int32))
    return g.op("And", seen, g.op("Less", g.reshape(queries, 0, 1, -1, 1), reach))


def _tiles(g: Builder, x: Value, axis: int) -> Sequence[Value]:
    return g.ops("Split", _N_TILES, x, axis=axis, num_outputs=_N_TILES)


def _tiles_so_far(g: Builder, x: Value, axis: int) -> list[Value]:
    """The first tile, the first two together, and so on."""
    tiles = _tiles(g, x, axis)
    return [tiles[0], *(g.op("Concat", *tiles[:n], axis=axis) for n in range(2, _N_TILES)), x]


class CausalAttention:
    """It is made once for a graph, with the masks, and is called once for each layer."""

    def __init__(self, g: Builder, heads: Heads, max_tokens: int) -> None:
        self._g, self._heads = g, heads
        self._in_fp32 = heads.in_fp32 or not g.is_half
        # On the CPU, ONNX Runtime 1.26 caps the scores after it masks them, which undoes the mask.
        is_old = onnxruntime.__version__.startswith("1.26.")
        caps_wrongly = heads.cap and is_old and not (g.is_half or g.is_for_gpu)
        self._is_in_steps = g.rounds_inputs or caps_wrongly
        self._hidden = _HIDDEN_FP32 if self._in_fp32 else _HIDDEN_FP16
        dtype = np.float32 if self._in_fp32 else np.float16
        added = g.constant(0, dtype), g.constant(self._hidden, dtype)
        indices, position_ids, ends = _mask_inputs(g, "tree")
        seen = _is_seen(g, indices, indices, ends)
        # The masks of global layers come first, and then any of local ones.
        self._masks = [g.op("Where", seen, *added)]
        if heads.window:
            near = _is_near(g, seen, position_ids, position_ids, heads.window)
            self._masks.append(g.op("Where", near, *added))
        self._tile_masks = []
        if not g.is_half and max_tokens > _LONG_TOKENS:
            indices, position_ids, ends = _mask_inputs(g, "long")
            parts = (_tiles(g, indices, 0), _tiles_so_far(g, indices, 0), _tiles_so_far(g, ends, 3))
            self._tile_masks = [[_is_seen(g, *tile) for tile in zip(*parts, strict=True)]]
            if window := heads.window:
                ahead, behind = _tiles(g, position_ids, 3), _tiles_so_far(g, position_ids, 3)
                tiles = zip(self._tile_masks[0], ahead, behind, strict=True)
                self._tile_masks.append([_is_near(g, *tile, window) for tile in tiles])

    def __call__(
        self, query: Value, key: Value, value: Value, scale: float, *, is_local: bool
    ) -> Value:
        heads = self._heads
        standard = partial(self._in_standard_operators, scale=scale, is_local=is_local)
        window = heads.window if is_local else None
        pattern = Attention(heads.width, standard, scale, heads.cap, window, is_causal=True)
        return self._g.attention(query, key, value, pattern)

    def _in_standard_operators(
        self, query: Value, key: Value, value: Value, scale: float, *, is_local: bool
    ) -> Value:
        g, heads = self._g, self._heads
        settings: dict[str, float] = {"q_num_heads": heads.count, "kv_num_heads": heads.n_key_heads}
        settings |= {"scale": scale} | ({"softcap": heads.cap} if heads.cap else {})
        # CUDA fuses attention with grouped keys only in fp16.
        if self._in_fp32 and heads.n_key_heads < heads.count:
            key, value = self._repeated(key), self._repeated(value)
            settings["kv_num_heads"] = heads.count

        def masked(g: Builder, query: Value, key: Value, value: Value, mask: Value) -> Value:
            if self._is_in_steps:
                return self._in_any_order(g, query, key, value, mask, scale)
            return g.op("Attention", query, key, value, mask, **settings)

        def whole(g: Builder) -> Value:
            if self._is_in_steps:
                return masked(g, query, key, value, self._masks[is_local])
            return g.branch(
                "is_cut" if is_local else "is_tree",
                lambda g: masked(g, query, key, value, self._masks[is_local]),
                lambda g: g.op("Attention", query, key, value, is_causal=1, **settings),
            )

        def tiled(g: Builder) -> Value:
            """The CPU's kernel holds every score at once, which is gigabytes for a long row."""
            parts = _tiles(g, query, 1), _tiles_so_far(g, key, 1), _tiles_so_far(g, value, 1)
            tiles = zip(*parts, self._tile_masks[is_local], strict=True)
            return g.op("Concat", *(masked(g, *tile) for tile in tiles), axis=1)

        if self._tile_masks:
            return g.branch("is_long", tiled, whole)
        return g.downcast(whole(g)) if self._in_fp32 else whole(g)

    def _in_any_order(
        self, g: Builder, query: Value, key: Value, value: Value, mask: Value, scale: float
    ) -> Value:
        """Attention whose result does not depend on where in a tree its tokens stand.

        That place decides the order of the sums, and so their last bit. int8's rounding would let
        that bit grow to a tenth of a bit in a score. So the sums over tokens are made in float64.
        """
        last = g.constant([-1])
        query, key, value = (
            g.op("Transpose", g.reshape(x, 0, 0, self._heads.count, -1), perm=[0, 2, 1, 3])
            for x in (query, key, value)
        )
        scores = g.capped(
            g.fused("FusedMatMul", query, key, transB=1, alpha=scale), self._heads.cap
        )
        if any(mask is whole for whole in self._masks):
            scores = g.op("Add", scores, mask)
        else:  # A tile's mask is true or false, to spare memory.
            scores = g.op("Where", mask, scores, g.constant(self._hidden, np.float32))
        weights = g.op("Exp", g.op("Sub", scores, g.op("ReduceMax", scores, last)))
        weights = g.cast(weights, np.float64)
        sums = g.op("MatMul", weights, g.cast(value, np.float64)), g.op("ReduceSum", weights, last)
        attended = g.op("Div", *(g.cast(total, np.float32) for total in sums))
        return g.reshape(g.op("Transpose", attended, perm=[0, 2, 1, 3]), 0, 0, -1)

    def _repeated(self, x: Value) -> Value:
        """Keys or values, with a copy for each head of their group."""
        g, heads = self._g, self._heads
        by_head = g.reshape(x, 0, 0, heads.n_key_heads, heads.width)
        groups = np.arange(heads.count) // (heads.count // heads.n_key_heads)
        return g.reshape(g.op("Gather", by_head, g.constant(groups), axis=2), 0, 0, -1)
