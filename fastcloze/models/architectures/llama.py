"""Llama and SmolLM2: RMS norms, rotary positions, grouped keys, and a gated feed-forward block."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from fastcloze.models.architectures.base import Checkpoint
from fastcloze.models.architectures.causal import Causal
from fastcloze.models.architectures.direct import Tensors
from fastcloze.models.architectures.rotary import Rotary

if TYPE_CHECKING:
    from fastcloze.models.builder import Builder, Value


class Llama(Causal):
    prefix, epsilon_key = "model", "rms_norm_eps"
    n_wide_matrices = 3
    biased: tuple[str, ...] = ()  # Which of the query, key and value have a bias.

    @cached_property
    def rotary(self) -> Rotary:
        return Rotary(self.config, self.head_width, "rotary")

    @property
    def n_key_heads(self) -> int:
        return int(self.config.get("num_key_value_heads") or self.sizes.n_heads)

    def unsupported(self) -> list[str]:
        found = self.differing(is_causal=True, hidden_act="silu", mlp_bias=False)
        found += [] if self.biased else self.differing(attention_bias=False)
        found += self.differing(head_dim=self.head_width) if self.config.get("head_dim") else []
        found += [f"partial_rotary_factor={self.rotary.share}"] * (self.rotary.share != 1)
        return found + self.rotary.unsupported()

    def norm(self, g: Builder, x: Value, name: str) -> Value:
        return g.op("RMSNormalization", x, g.weight(f"fp32.{name}.weight"), epsilon=self.epsilon)

    def query_key_value(self, g: Builder, normed: Value, layer: int) -> list[Value]:
        normed = g.narrow(normed)
        query, key, value = (
            (g.linear if name in self.biased else g.project)(normed, f"{layer}.{name}")
            for name in ("query", "key", "value")
        )
        query = self.rotary.turn(g, query, self.sizes.n_heads)
        return [query, self.rotary.turn(g, key, self.n_key_heads), value]

    def after_attention(self, g: Builder, x: Value, attended: Value, layer: int) -> Value:
        x = g.add_wide(x, g.project(attended, f"{layer}.mix"))
        normed = g.narrow(self.norm(g, x, f"{layer}.feed_norm"))
        gate = g.silu(g.project(normed, f"{layer}.gate"))
        wide = g.op("Mul", gate, g.project(normed, f"{layer}.up"))
        return g.op("Add", x, g.project_wide(wide, f"{layer}.down"))

    def convert(self, checkpoint: Checkpoint) -> Tensors:
        hidden, wide = self.sizes.hidden, self.sizes.intermediate
        grouped = self.n_key_heads * self.head_width
        parts = {
            "query": ("self_attn.q_proj", hidden, hidden),
            "key": ("self_attn.k_proj", grouped, hidden),
            "value": ("self_attn.v_proj", grouped, hidden),
            "mix": ("self_attn.o_proj", hidden, hidden),
            "gate": ("mlp.gate_proj", wide, hidden),
            "up": ("mlp.up_proj", wide, hidden),
            "down": ("mlp.down_proj", hidden, wide),
        }
        norms = {"attention_norm": "input_layernorm", "feed_norm": "post_attention_layernorm"}
        yield from self.token_tables(checkpoint, "embed_tokens.weight", "lm_head.weight")
        for layer in range(self.sizes.n_layers):
            for ours, theirs in norms.items():
                scale = self.read(checkpoint, f"layers.{layer}.{theirs}.weight", hidden)
                yield f"fp32.{layer}.{ours}.weight", scale
            for ours, (theirs, n_out, n_in) in parts.items():
                at = f"layers.{layer}.{theirs}"
                yield f"{layer}.{ours}.weight", self.read(checkpoint, f"{at}.weight", n_out, n_in).T
                if ours in self.biased:
                    yield f"{layer}.{ours}.bias", self.read(checkpoint, f"{at}.bias", n_out)
        yield "fp32.final_norm.weight", self.read(checkpoint, "norm.weight", hidden)
        yield from self.rotary.tables(self.sizes.max_tokens)
