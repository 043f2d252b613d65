"""ModernBERT: pre-norm, rotary positions, gated GELU, and local attention in most layers."""

from functools import cached_property

import numpy as np

import fastcloze.models.architectures.long_attention as long_attention
from fastcloze.models.architectures.base import CheckpointTensors, Config, Pick
from fastcloze.models.architectures.direct import Direct, Tensors
from fastcloze.models.batch import Batch
from fastcloze.models.builder import Builder, Value
from fastcloze.models.kernel_builder import KernelBuilder

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


class ModernBert(Direct):
    n_wide_matrices, last_norm = 3, "head_norm"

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

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.config["norm_eps"], self.kinds, self.reach

    def unsupported(self) -> list[str]:
        biases = dict.fromkeys(
            ["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False
        )
        found = self.differing(hidden_activation="gelu", classifier_activation="gelu", **biases)
        found += self.differing(decoder_bias=True, rope_scaling=None)
        types = {settings.get("rope_type", "default") for settings in self.rotary.values()}
        return found + [f"rope_type={kind!r}" for kind in types - {"default"}]

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        n_sequences, length = batch.ids.shape
        positions = np.tile(np.arange(length), (n_sequences, 1))
        return {"position_ids": positions} | long_attention.feed(n_sequences, length, self.reach)

    def conditions(self, *, is_half: bool) -> tuple[str, ...]:
        return "is_long", "is_beyond_reach"

    def n_keys(self, layer: int, length: int) -> int:
        return min(length, 2 * self.reach + 1) if self.kinds[layer] == _LOCAL else length

    def hidden_states(self, g: Builder, ids: Value, depth: int, pick: Pick) -> list[Value]:
        """The residual stream stays in fp32, because its values come near fp16's limit."""
        epsilon = float(self.config["norm_eps"])
        x = g.upcast(g.lookup("tokens", ids))
        x = normed = g.op("LayerNormalization", x, g.weight("fp32.embedding_norm"), epsilon=epsilon)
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
        if isinstance(g, KernelBuilder):
            window = self.reach + 1 if kind == _LOCAL else None
            return g.attend(query, key, value, self.sizes.hidden // n_heads, window=window)
        if kind == _LOCAL:
            return long_attention.local(g, query, key, value, self.sizes)
        return long_attention.full(g, query, key, value, self.sizes)

    def final_norm(self, g: Builder, rows: Value) -> Value:
        scale = g.weight(f"fp32.{self.sizes.n_layers - 1}.down_norm")
        return g.op("LayerNormalization", rows, scale, epsilon=float(self.config["norm_eps"]))

    def head(self, g: Builder, x: Value) -> Value:
        x = g.activated(x, "head", "gelu")
        epsilon = float(self.config["norm_eps"])
        return g.op("LayerNormalization", x, g.weight("head_norm"), epsilon=epsilon)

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
            following = (
                "model.final_norm" if layer == top else f"model.layers.{layer + 1}.attn_norm"
            )
            yield f"fp32.{layer}.mix_norm", read(f"{at}.mlp_norm", hidden)
            yield f"fp32.{layer}.down_norm", read(following, hidden)
        yield "head.weight", read("head.dense", hidden, hidden)
        yield "head_norm", read("head.norm", hidden)
        width = hidden // self.sizes.n_heads
        for kind, settings in self.rotary.items():  # In fp32, so as to round as transformers does.
            speeds = 1 / np.float32(settings["rope_theta"]) ** (
                np.arange(0, width, 2, dtype="f4") / width
            )
            angles = np.outer(np.arange(self.sizes.max_tokens, dtype="f4"), speeds)
            yield from {f"{kind}.cos": np.cos(angles), f"{kind}.sin": np.sin(angles)}.items()
