"""What left-to-right models share: the order of a layer's steps, and the table of tokens."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

import fastcloze.models.architectures.causal_attention as causal_attention
from fastcloze.models.architectures.base import Checkpoint, Config, Pick, Sizes
from fastcloze.models.architectures.causal_attention import CausalAttention
from fastcloze.models.architectures.direct import Direct, Tensors

if TYPE_CHECKING:
    from fastcloze.models.batch import Batch
    from fastcloze.models.builder import Builder, Value

MAX_TOKENS = 32_768


class Causal(Direct):
    """The residual stream, `x`, and its norms stay in fp32, because they come near fp16's limit."""

    objective = "causal"
    has_head_transform = False
    prefix: str  # Of the weights' names. A model that was saved without its head has none.
    epsilon_key: str
    # Some models add a large number to every logit. Taking the mean row from the decoder removes
    # it, which leaves the probabilities as they are and keeps fp16's rounding small.
    centres_decoder = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sizes: Sizes = replace(self.sizes, max_tokens=min(self.sizes.max_tokens, MAX_TOKENS))

    @property
    def epsilon(self) -> float:
        return float(self.config[self.epsilon_key])

    @property
    def head_width(self) -> int:
        return self.sizes.hidden // self.sizes.n_heads

    @property
    def n_key_heads(self) -> int:
        return self.sizes.n_heads

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.epsilon

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        return causal_attention.feed(batch)

    def n_keys(self, layer: int, length: int) -> int:
        return (length + 1) // 2

    def products(self, n_sequences: int, length: int, n_picked: int, depth: int) -> int:
        shared = 2 * (self.sizes.n_heads - self.n_key_heads) * self.head_width * self.sizes.hidden
        spared = depth * n_sequences * length * shared
        return super().products(n_sequences, length, n_picked, depth) - spared

    def hidden_states(self, g: Builder, ids: Value, depth: int, pick: Pick) -> list[Value]:
        attention = CausalAttention(g, self.sizes, self.n_key_heads, self.attends_in_fp32)
        x = self.embed(g, ids)
        states = [x if depth else pick(x)]
        for layer in range(depth):
            normed = self.norm(g, x, f"{layer}.attention_norm")
            query, key, value = self.query_key_value(g, normed, layer)
            key = g.with_exact_first(key, f"key_{layer}", "first_cells")
            value = g.with_exact_first(value, f"value_{layer}", "first_cells")
            attended = attention(query, key, value)
            if layer == depth - 1:  # From here on no row looks at another.
                x, attended = pick(x), pick(attended)
            x = self.after_attention(g, x, attended, layer)
            is_top = layer == self.sizes.n_layers - 1
            states.append(self.norm(g, x, "final_norm") if is_top else x)
        return states

    def embed(self, g: Builder, ids: Value) -> Value:
        x = g.widen(g.lookup("tokens", ids))
        has_mean = "fp32.token_mean" in g.weights.slots
        return g.op("Add", x, g.weight("fp32.token_mean")) if has_mean else x

    def norm(self, g: Builder, x: Value, name: str) -> Value:
        return g.norm(x, f"fp32.{name}", self.epsilon)

    @abstractmethod
    def query_key_value(self, g: Builder, normed: Value, layer: int) -> list[Value]:
        """From the normed stream, which is in fp32."""

    @abstractmethod
    def after_attention(self, g: Builder, x: Value, attended: Value, layer: int) -> Value:
        """The residual stream at the end of the layer."""

    def head(self, g: Builder, x: Value) -> Value:
        return x

    def full_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name if checkpoint.has(name) else f"{self.prefix}.{name}"

    def read(self, checkpoint: Checkpoint, name: str, *shape: int) -> np.ndarray:
        return checkpoint.tensor(self.full_name(checkpoint, name), *shape)

    def norm_weights(self, checkpoint: Checkpoint, theirs: str, ours: str) -> Tensors:
        for part in "weight", "bias":
            yield (
                f"fp32.{ours}.{part}",
                self.read(checkpoint, f"{theirs}.{part}", self.sizes.hidden),
            )

    def token_tables(self, checkpoint: Checkpoint, embeddings: str, decoder: str) -> Tensors:
        """A tied table is stored once, and no more than two copies of one are ever in memory."""
        size, hidden = self.sizes.vocabulary, self.sizes.hidden
        embeddings, is_tied = self.full_name(checkpoint, embeddings), self.is_tied
        has_other_head = any(
            checkpoint.has(f"{n}.weight") for n in ("score", "classifier", "qa_outputs")
        )
        if not checkpoint.has(decoder) and (not is_tied or has_other_head):
            raise checkpoint.lack_of(
                decoder,
                f"has no trained language-model head (no weight {decoder}). Use "
                "the pretrained model that it was made from, or one saved from "
                "AutoModelForCausalLM.",
            )
        if not is_tied:
            yield "tokens", checkpoint.tensor(embeddings, size, hidden)
        table = np.zeros((self.n_logits, hidden), np.float32)
        source = decoder if checkpoint.has(decoder) else embeddings
        table[:size] = checkpoint.tensor(source, size, hidden)
        has_both = is_tied and checkpoint.has(decoder) and checkpoint.has(embeddings)
        if has_both and (table[:size] != checkpoint.tensor(embeddings, size, hidden)).any():
            raise self.broken_tie(checkpoint, decoder, embeddings)
        if self.centres_decoder:
            mean = table[:size].mean(axis=0, dtype=np.float64).astype(np.float32)
            table[:size] -= mean
            if is_tied:  # The embedding gets it back.
                yield "fp32.token_mean", mean
        if is_tied:
            yield "tokens", table
        yield "decoder.weight", table
        yield "decoder.bias", self.padded_bias(np.zeros(size, np.float32))
