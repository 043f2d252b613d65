"""The forward pass of a left-to-right model, which a family describes by its parts.

It uses whichever parts the family has weights for, such as a bias, a gate or a further norm. The
residual stream, `x`, and its norms stay in fp32, because their values can pass fp16's limit.
"""

from dataclasses import astuple

import numpy as np

import fastcloze.models.architectures.causal_attention as causal_attention
from fastcloze.models.architectures.base import Pick
from fastcloze.models.architectures.causal_attention import CausalAttention, Heads, positions
from fastcloze.models.architectures.causal_weights import CausalWeights
from fastcloze.models.batch import Batch
from fastcloze.models.builder import ACTIVATIONS, Builder, Value


class CausalLM(CausalWeights):
    """A family sets the names that `CausalWeights` lists, and any of these settings."""

    epsilon_key: str
    activation_key: str
    usual_activation: str
    is_parallel = False  # Whether attention and the feed-forward block read the same input.
    attention_cap: float | None = None
    embedding_scale = 1.0

    @property
    def epsilon(self) -> float:
        return float(self.config[self.epsilon_key])

    @property
    def heads(self) -> Heads:
        counts = self.sizes.n_heads, self.n_key_heads, self.head_width
        has_window = any(map(self.is_local, range(self.sizes.n_layers)))
        is_in_reach = has_window and (self.window or self.sizes.max_tokens) < self.sizes.max_tokens
        window = self.window if is_in_reach else None
        return Heads(*counts, self.attends_in_fp32, window, self.attention_cap)

    def attention_scale(self, layer: int) -> float:
        return self.head_width**-0.5

    def unsupported(self) -> list[str]:
        activation = self.config[self.activation_key]
        settings = [] if activation in ACTIVATIONS else [f"{self.activation_key}={activation!r}"]
        settings += [fault for rotary in self.rotaries for fault in rotary.unsupported()]
        return settings + self.differing(is_causal=True)

    def identity(self) -> tuple[object, ...]:
        """List the settings for the fingerprint. Usual ones are left out, as version 0.1 did."""
        layers, heads = range(self.sizes.n_layers), self.heads
        activation, scales = self.config[self.activation_key], [*map(self.attention_scale, layers)]
        is_usual = activation == self.usual_activation and set(scales) == {heads.width**-0.5}
        if is_usual and not (heads.window or heads.cap or self.logit_cap):
            return *super().identity(), self.epsilon
        others = activation, scales, astuple(heads), [*map(self.is_local, layers)], self.logit_cap
        return *super().identity(), self.epsilon, *others

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        return causal_attention.feed(batch, self.heads.window)

    def conditions(self, *, is_half: bool) -> tuple[str, ...]:
        return ("is_tree", "is_cut") if is_half else ("is_tree", "is_cut", "is_long")

    def n_keys(self, layer: int, length: int) -> int:
        return (length + 1) // 2

    def multiply_adds(self, n_sequences: int, length: int, n_picked: int, depth: int) -> int:
        widths = 2 * (self.sizes.n_heads + self.n_key_heads) * self.head_width
        spared = depth * n_sequences * length * self.sizes.hidden * (4 * self.sizes.hidden - widths)
        return super().multiply_adds(n_sequences, length, n_picked, depth) - spared

    def hidden_states(self, g: Builder, ids: Value, depth: int, pick: Pick) -> list[Value]:
        attention, states, normed = self.attention(g), [self.embed(g, ids)], None
        for layer in range(depth):
            picked = pick if layer == depth - 1 else None
            x, normed = self.layer(g, attention, states[-1], layer, normed, picked)
            states.append(x)
        return states if depth else [pick(states[0])]

    def attention(self, g: Builder) -> CausalAttention:
        return CausalAttention(g, self.heads, self.sizes.max_tokens)

    def embed(self, g: Builder, ids: Value) -> Value:
        x = g.upcast(g.lookup("tokens", ids))
        x = g.op("Add", x, g.weight("fp32.token_mean")) if g.has("fp32.token_mean") else x
        if self.embedding_scale != 1:
            x = g.op("Mul", x, g.constant(self.embedding_scale, np.float32))
        return x if self.rotaries else g.op("Add", x, g.lookup("fp32.positions", positions(g)))

    def layer(
        self,
        g: Builder,
        attention: CausalAttention,
        x: Value,
        n: int,
        normed: Value | None = None,
        pick: Pick | None = None,
    ) -> tuple[Value, Value]:
        """Return the output of layer `n`, and that output after the next layer's first norm, which
        is that layer's `normed`. The last layer's output has been through the final norm."""
        mix_bias, down_bias = self.take_biases(g, n) if g.fuses_sums else (None, None)
        inputs = self.query_key_value(g, normed or self.norm(g, x, f"{n}.attention_norm"), n)
        is_local = self.is_local(n) and self.heads.window is not None
        attended = attention(*inputs, self.attention_scale(n), is_local=is_local)
        if pick:  # From here on no row looks at another.
            x, attended = pick(x), pick(attended)
        if "mix_norm" in self.layer_names:  # Nothing in training keeps a norm's input small.
            projected = self.norm(g, g.linear_to_fp32(attended, f"{n}.mix"), f"{n}.mix_norm")
        else:
            projected = g.upcast(g.linear(attended, f"{n}.mix"))
        if self.is_parallel:
            x, normed = g.op("Add", x, projected), self.norm(g, x, f"{n}.feed_norm")
        else:
            x, normed = self.add(g, x, projected, mix_bias, f"{n}.mixed_sum_norm", f"{n}.feed_norm")
        mlp_output = self.norm(g, self.feed_forward(g, g.downcast(normed), n), f"{n}.down_norm")
        is_last = n == self.sizes.n_layers - 1
        next_norm = "final_norm" if is_last else f"{n + 1}.attention_norm"
        x, normed = self.add(g, x, mlp_output, down_bias, f"{n}.fed_sum_norm", next_norm)
        return normed if is_last else x, normed

    def add(
        self, g: Builder, x: Value, y: Value, bias: Value | None, sum_norm: str, next_norm: str
    ) -> tuple[Value, Value]:
        """Return x + y + bias after `sum_norm`, and that after `next_norm`. No family has both."""
        has_sum_norm = g.has(f"fp32.{sum_norm}.weight")
        name = sum_norm if has_sum_norm else next_norm
        if g.fuses_sums and (scale := g.optional(f"fp32.{name}.weight")):
            shift = [] if self.has_rms_norms else [g.weight(f"fp32.{name}.bias")]
            total, normed = g.skip_norm(
                x, y, scale, *shift, bias, epsilon=self.epsilon, is_rms=self.has_rms_norms
            )
        else:
            total = g.op("Add", x, g.op("Add", y, bias) if bias else y)
            normed = self.norm(g, total, name)
        return normed if has_sum_norm else total, normed

    def take_biases(self, g: Builder, n: int) -> tuple[Value | None, Value | None]:
        """Take from a layer's matrices the biases that need no pass of their own. Return what its
        first and its second sum must add in their place."""
        if not (self.rotary_of(n) or self.attention_cap or "key_norm" in self.layer_names):
            g.take_bias(f"{n}.key")  # It adds the same to all of a query's scores.
        if "mix_norm" in self.layer_names:
            return None, None
        first, second = [g.take_bias(f"{n}.mix")], [g.take_bias(f"{n}.down")]
        # Attention weights sum to 1, so the value's bias passes through them unchanged.
        if (value := g.take_bias(f"{n}.value")) is not None:
            group = self.sizes.n_heads // self.n_key_heads
            by_head = np.repeat(value.reshape(self.n_key_heads, -1), group, axis=0)
            first.append(by_head.ravel() @ g.weights.read(f"{n}.mix.weight").astype(np.float32))
        if self.is_parallel:
            first, second = [], first + second

        def total(biases: list[np.ndarray | None]) -> Value | None:
            present = [bias for bias in biases if bias is not None]
            return g.constant(np.sum(present, axis=0), np.float32) if present else None

        return total(first), total(second)

    def final_norm(self, g: Builder, rows: Value) -> Value:
        return self.norm(g, rows, "final_norm")

    def norm(self, g: Builder, x: Value, name: str) -> Value:
        """Apply a norm, if the family has this one."""
        if not (weight := g.optional(f"fp32.{name}.weight")):
            return x
        if self.has_rms_norms:
            return g.op("RMSNormalization", x, weight, epsilon=self.epsilon)
        return g.norm(x, f"fp32.{name}", self.epsilon)

    def norm_of_heads(self, g: Builder, x: Value, name: str) -> Value:
        return g.reshape(self.norm(g, g.reshape(x, 0, 0, -1, self.head_width), name), 0, 0, -1)

    def query_key_value(self, g: Builder, normed: Value, n: int) -> tuple[Value, Value, Value]:
        downcast, found = g.downcast(normed), []
        for name, n_heads in {"query": self.sizes.n_heads, "key": self.n_key_heads}.items():
            if self.attends_in_fp32:
                y = g.exact_linear(normed, f"fp32.{n}.{name}")
            else:
                y = g.linear(downcast, f"{n}.{name}")
            if f"{name}_norm" in self.layer_names:
                y = g.downcast(self.norm_of_heads(g, g.upcast(y), f"{n}.{name}_norm"))
            rotary = self.rotary_of(n)
            found.append(rotary.apply(g, y, n_heads) if rotary else y)
        value = g.linear(downcast, f"{n}.value")
        value = g.upcast(value) if self.attends_in_fp32 else value
        key = g.with_exact_first(found[1], f"key_{n}", "first_token_indices")
        return found[0], key, g.with_exact_first(value, f"value_{n}", "first_token_indices")

    def feed_forward(self, g: Builder, x: Value, n: int) -> Value:
        """Give the block's output in fp32."""
        activation = ACTIVATIONS[self.config[self.activation_key]]
        if "gate" not in self.layer_names:
            return g.upcast(g.linear(g.activated(x, f"{n}.up", activation), f"{n}.down"))
        gate, up = g.activated(x, f"{n}.gate", activation), g.linear(x, f"{n}.up")
        if "down_norm" in self.layer_names:  # Gemma's gate * up can itself overflow fp16.
            return g.linear_to_fp32(gate, f"{n}.down", up)
        return g.linear_to_fp32(g.op("Mul", gate, up), f"{n}.down")

    def head(self, g: Builder, x: Value) -> Value:
        return x

    def logits(self, g: Builder, rows: Value) -> Value:
        logits = super().logits(g, rows)
        if not self.logit_cap:
            return logits
        # The bias is there only to rule out the padding tokens, which the cap has brought back.
        return g.op("Add", g.capped(logits, self.logit_cap), g.weight("decoder.bias"))
