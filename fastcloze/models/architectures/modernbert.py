"""ModernBERT: pre-norm, rotary positions, gated GELU, and local attention in most layers.

Thousands of tokens run without a length-by-length tensor, in branches that the host chooses by the
batch's length. So short rows get the plain, unmasked kernel, which on CUDA is flash attention.
"""

from functools import cached_property, partial

import numpy as np

from fastcloze.models.architectures.base import (
    CheckpointTensors,
    Config,
    Direct,
    Pick,
    Sizes,
    Tensors,
)
from fastcloze.models.batch import Batch
from fastcloze.models.builder import Attention, Builder, Value

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_BLOCK_TOKENS = 64
_KEY_MULTIPLE = 8  # CUDA's fused kernel takes a mask only if its rows are aligned.
_LONG_TOKENS, _N_TILES = 1024, 16


class ModernBert(Direct):
    n_wide_matrices = 3

    @cached_property
    def kinds(self) -> list[str]:
        every = self.config.get("global_attn_every_n_layers", 3)
        by_rule = [_LOCAL if layer % every else _GLOBAL for layer in range(self.sizes.n_layers)]
        return list(self.config.get("layer_types") or by_rule)

    @cached_property
    def rotary(self) -> dict[str, Config]:
        """transformers 4 and 5 name these settings differently."""
        found: dict[str, Config] = {}
        theta = None  # Local layers that state none take the global one.
        for kind, old_name in {_GLOBAL: "global_rope_theta", _LOCAL: "local_rope_theta"}.items():
            settings = (self.config.get("rope_parameters") or {}).get(kind, {})
            theta = settings.get("rope_theta") or self.config.get(old_name) or theta
            found[kind] = settings | {"rope_theta": theta}
        return found

    @property
    def reach(self) -> int:
        return int(self.config["local_attention"]) // 2

    @property
    def int16_exact_layers(self) -> int:
        """These layers decide whether a mask near the start of a text draws huge activations. On
        the edge of that, an error in them grows a hundred times."""
        return self.sizes.n_layers // 5

    def norm(self, g: Builder, x: Value, name: str) -> Value:
        return g.op("LayerNormalization", x, g.weight(name), epsilon=float(self.config["norm_eps"]))

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.config["norm_eps"], self.kinds, self.reach

    def unsupported(self) -> list[str]:
        biases = {f"{part}_bias": False for part in ("norm", "attention", "mlp", "classifier")}
        found = self.differing(hidden_activation="gelu", classifier_activation="gelu", **biases)
        found += self.differing(decoder_bias=True, rope_scaling=None)
        types = {settings.get("rope_type", "default") for settings in self.rotary.values()}
        return found + [f"rope_type={kind!r}" for kind in types - {"default"}]

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        n_sequences, length = batch.ids.shape
        positions = np.tile(np.arange(length), (n_sequences, 1))
        return {"position_ids": positions} | _blocks_feed(n_sequences, length, self.reach)

    def conditions(self, *, is_half: bool) -> tuple[str, ...]:
        return "is_long", "is_beyond_reach"

    def n_keys(self, layer: int, length: int) -> int:
        return min(length, 2 * self.reach + 1) if self.kinds[layer] == _LOCAL else length

    def hidden_states(self, g: Builder, ids: Value, depth: int, pick: Pick) -> list[Value]:
        """The residual stream stays in fp32, because its values come near fp16's limit."""
        epsilon = float(self.config["norm_eps"])
        x = normed = self.norm(g, g.upcast(g.lookup("tokens", ids)), "fp32.embedding_norm")
        states = [x if depth else pick(x)]
        for layer in range(depth):
            attended = self.attend(g, g.downcast(normed), layer)
            if layer == depth - 1:  # From here on no row looks at another.
                x, attended = pick(x), pick(attended)
            projected = g.linear(attended, f"{layer}.mix")
            x, normed = g.add_norm(x, projected, f"fp32.{layer}.mix_norm", epsilon)
            normed = g.downcast(normed)
            wide = g.activated(normed, f"{layer}.up", "gelu")
            wide = g.op("Mul", wide, g.linear(normed, f"{layer}.gate"))
            down = g.linear(wide, f"{layer}.down")
            x, normed = g.add_norm(x, down, f"fp32.{layer}.down_norm", epsilon)
            # As in transformers 5, the top layer has been through the final norm.
            states.append(normed if layer == self.sizes.n_layers - 1 else x)
        return states

    def attend(self, g: Builder, x: Value, layer: int) -> Value:
        kind, n_heads = self.kinds[layer], self.sizes.n_heads
        positions = g.input("position_ids", np.int64, ["batch", "length"])
        rope = g.weight(f"{kind}.cos"), g.weight(f"{kind}.sin"), positions
        query, key, value = (g.linear(x, f"{layer}.{name}") for name in ("query", "key", "value"))
        query, key = (g.op("RotaryEmbedding", y, *rope, num_heads=n_heads) for y in (query, key))
        standard = partial(
            _local_attention if kind == _LOCAL else _full_attention, g, sizes=self.sizes
        )
        window = self.reach + 1 if kind == _LOCAL else None
        pattern = Attention(self.sizes.hidden // n_heads, standard, window=window)
        return g.attention(query, key, value, pattern)

    def norm_before(self, matrix: str) -> str | None:
        if matrix == "decoder":
            return "head_norm"
        if matrix == "head":
            return f"fp32.{self.sizes.n_layers - 1}.down_norm"
        layer, _, kind = matrix.partition(".")
        if kind in {"query", "key", "value"}:
            return "fp32.embedding_norm" if layer == "0" else f"fp32.{int(layer) - 1}.down_norm"
        return f"fp32.{layer}.mix_norm" if kind in {"up", "gate"} else None

    def final_norm(self, g: Builder, rows: Value) -> Value:
        return self.norm(g, rows, f"fp32.{self.sizes.n_layers - 1}.down_norm")

    def head(self, g: Builder, x: Value) -> Value:
        return self.norm(g, g.activated(x, "head", "gelu"), "head_norm")

    def convert(self, checkpoint: CheckpointTensors) -> Tensors:
        hidden, wide, top = self.sizes.hidden, self.sizes.intermediate, self.sizes.n_layers - 1

        def read(name: str, *shape: int) -> np.ndarray:
            return checkpoint.tensor(f"{name}.weight", *shape).T

        self.require_head(checkpoint, "head.dense.weight")
        tokens = "model.embeddings.tok_embeddings.weight"
        yield from self.embeddings_and_decoder(
            checkpoint, tokens, "decoder", "decoder.bias", hidden
        )
        yield "fp32.embedding_norm", read("model.embeddings.norm", hidden)
        for layer in range(top + 1):
            at = f"model.layers.{layer}"
            parts = np.hsplit(read(f"{at}.attn.Wqkv", 3 * hidden, hidden), 3)
            parts += [read(f"{at}.attn.Wo", hidden, hidden)]
            parts += np.hsplit(read(f"{at}.mlp.Wi", 2 * wide, hidden), 2)
            parts += [read(f"{at}.mlp.Wo", hidden, wide)]
            names = "query", "key", "value", "mix", "up", "gate", "down"
            yield from zip((f"{layer}.{name}.weight" for name in names), parts, strict=True)
            following = "final_norm" if layer == top else f"layers.{layer + 1}.attn_norm"
            yield f"fp32.{layer}.mix_norm", read(f"{at}.mlp_norm", hidden)
            yield f"fp32.{layer}.down_norm", read(f"model.{following}", hidden)
        yield "head.weight", read("head.dense", hidden, hidden)
        yield "head_norm", read("head.norm", hidden)
        width = hidden // self.sizes.n_heads
        steps = np.arange(0, width, 2, dtype="f4") / width
        for kind, settings in self.rotary.items():  # In fp32, so as to round as transformers does.
            speeds = 1 / np.float32(settings["rope_theta"]) ** steps
            angles = np.outer(np.arange(self.sizes.max_tokens, dtype="f4"), speeds)
            yield from {f"{kind}.cos": np.cos(angles), f"{kind}.sin": np.sin(angles)}.items()


def _full_attention(g: Builder, query: Value, key: Value, value: Value, sizes: Sizes) -> Value:
    """The CPU's kernel holds every score at once (3 GB at 8,192 tokens), so long rows are tiled."""

    def tiled(g: Builder) -> Value:
        tiles = g.ops("Split", _N_TILES, query, axis=1, num_outputs=_N_TILES)
        return g.op(
            "Concat", *(g.plain_attention(q, key, value, sizes.n_heads) for q in tiles), axis=1
        )

    return g.branch("is_long", tiled, lambda g: g.plain_attention(query, key, value, sizes.n_heads))


def _local_attention(g: Builder, query: Value, key: Value, value: Value, sizes: Sizes) -> Value:
    """Each block of queries is a sequence of its own, with the keys within its reach."""
    queries = g.input("block_queries", np.int64, ["blocks", _BLOCK_TOKENS])
    keys = g.input("block_keys", np.int64, ["blocks", "keys"])
    mask = g.input("block_mask", bool, ["blocks", 1, _BLOCK_TOKENS, "keys"])
    back = g.input("block_token_indices", np.int64, ["block_batch", "block_length"])

    def in_blocks(g: Builder) -> Value:
        def take(x: Value, token_indices: Value) -> Value:
            return g.op("Gather", g.reshape(x, -1, sizes.hidden), token_indices)

        blocks = take(query, queries), take(key, keys), take(value, keys)
        return take(g.plain_attention(*blocks, sizes.n_heads, mask), back)

    return g.branch(
        "is_beyond_reach", in_blocks, lambda g: g.plain_attention(query, key, value, sizes.n_heads)
    )


def _blocks_feed(n_sequences: int, length: int, reach: int) -> dict[str, np.ndarray]:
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
