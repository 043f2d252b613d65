"""A left-to-right model, described by its parts. A family names its weights and a few settings.

The forward pass uses whichever parts the family has weights for, such as a bias or a gate. The
residual stream, `x`, and its norms stay in fp32, because their values come near fp16's limit.
"""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

import fastcloze.models.architectures.causal_attention as causal_attention
from fastcloze.models.architectures.base import Checkpoint, Config, Pick, Sizes
from fastcloze.models.architectures.causal_attention import CausalAttention, positions
from fastcloze.models.architectures.direct import Direct, Tensors
from fastcloze.models.architectures.rotary import Rotary
from fastcloze.models.batch import Batch
from fastcloze.models.builder import ACTIVATIONS, Builder, Value

MAX_TOKENS = 32_768


class Causal(Direct):
    objective = "causal"
    has_head_transform = False
    prefix: str  # Of the weights' names. A model that was saved without its head has none.
    # Where a checkpoint keeps `tokens`, `layers`, `final_norm`, and any learned `positions`.
    names: ClassVar[dict[str, str]]
    # Where a layer keeps each of its norms and matrices. "query key value" is one matrix for all
    # three. The order is that of the weights' file, and so is part of the model's fingerprint.
    layer_names: ClassVar[dict[str, str]]
    epsilon_key: str
    activation_key: str
    has_rms_norms = False  # Otherwise they are LayerNorms, with a bias.
    is_parallel = False  # Whether attention and the feed-forward block read the same input.
    # Some models add a large number to every logit. Taking the mean row from the decoder removes
    # it, which leaves the probabilities as they are and keeps fp16's rounding small.
    centres_decoder = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sizes: Sizes = replace(self.sizes, max_tokens=min(self.sizes.max_tokens, MAX_TOKENS))
        self.epsilon = float(config[self.epsilon_key])
        self.head_width = self.sizes.hidden // self.sizes.n_heads
        self.n_key_heads = self.sizes.n_heads
        self._exact = "fp32." * self.attends_in_fp32  # It begins the names of such weights.

    @cached_property
    def rotary(self) -> Rotary | None:
        is_learned = "positions" in self.names
        return None if is_learned else Rotary(self.config, self.head_width, f"{self._exact}rotary")

    def has_bias(self, matrix: str) -> bool:
        return True

    def unsupported(self) -> list[str]:
        activation = self.config[self.activation_key]
        found = [f"{self.activation_key}={activation!r}"] * (activation not in ACTIVATIONS)
        found += self.rotary.unsupported() if self.rotary else []
        return found + self.differing(is_causal=True)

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
            attended = attention(*self.query_key_value(g, normed, layer))
            if layer == depth - 1:  # From here on no row looks at another.
                x, attended = pick(x), pick(attended)
            mixed = g.add_wide(x, g.linear(attended, f"{layer}.mix"))
            normed = self.norm(g, x if self.is_parallel else mixed, f"{layer}.feed_norm")
            x = g.op("Add", mixed, self.feed_forward(g, g.narrow(normed), layer))
            states.append(self.norm(g, x, "final_norm") if layer == self.sizes.n_layers - 1 else x)
        return states

    def embed(self, g: Builder, ids: Value) -> Value:
        x = g.widen(g.lookup("tokens", ids))
        x = g.op("Add", x, g.weight("fp32.token_mean")) if g.has("fp32.token_mean") else x
        return x if self.rotary else g.op("Add", x, g.lookup("fp32.positions", positions(g)))

    def norm(self, g: Builder, x: Value, name: str) -> Value:
        if not self.has_rms_norms:
            return g.norm(x, f"fp32.{name}", self.epsilon)
        return g.op("RMSNormalization", x, g.weight(f"fp32.{name}.weight"), epsilon=self.epsilon)

    def query_key_value(self, g: Builder, normed: Value, layer: int) -> list[Value]:
        narrow, found = g.narrow(normed), []
        for name, n_heads in {"query": self.sizes.n_heads, "key": self.n_key_heads}.items():
            if self.attends_in_fp32:
                y = g.exact_linear(normed, f"fp32.{layer}.{name}")
            else:
                y = g.linear(narrow, f"{layer}.{name}")
            found.append(self.rotary.turn(g, y, n_heads) if self.rotary else y)
        value = g.linear(narrow, f"{layer}.value")
        value = g.widen(value) if self.attends_in_fp32 else value
        key = g.with_exact_first(found[1], f"key_{layer}", "first_cells")
        return [found[0], key, g.with_exact_first(value, f"value_{layer}", "first_cells")]

    def feed_forward(self, g: Builder, x: Value, layer: int) -> Value:
        """Give the block's output in fp32."""
        activation = ACTIVATIONS[self.config[self.activation_key]]
        if "gate" not in self.layer_names:
            return g.widen(g.linear(g.activated(x, f"{layer}.up", activation), f"{layer}.down"))
        wide = g.op("Mul", g.activated(x, f"{layer}.gate", activation), g.linear(x, f"{layer}.up"))
        return g.project_wide(wide, f"{layer}.down")

    def head(self, g: Builder, x: Value) -> Value:
        return x

    def convert(self, checkpoint: Checkpoint) -> Tensors:
        yield from self.token_tables(checkpoint)
        if not self.rotary:
            count = self.config[self.size_keys.get("max_tokens", "max_position_embeddings")]
            name = f"{self.names['positions']}.weight"
            yield "fp32.positions", self.read(checkpoint, name, count, self.sizes.hidden)
        for layer in range(self.sizes.n_layers):
            for ours, theirs in self.layer_names.items():
                convert = self.norm_weights if ours.endswith("norm") else self.matrix_weights
                yield from convert(
                    checkpoint, f"{self.names['layers']}.{layer}.{theirs}", ours, f"{layer}."
                )
        yield from self.norm_weights(checkpoint, self.names["final_norm"], "final_norm", "")
        yield from self.rotary.tables(self.sizes.max_tokens) if self.rotary else ()

    def norm_weights(self, checkpoint: Checkpoint, theirs: str, ours: str, layer: str) -> Tensors:
        for part in ["weight", "bias"][: 2 - self.has_rms_norms]:
            tensor = self.read(checkpoint, f"{theirs}.{part}", self.sizes.hidden)
            yield f"fp32.{layer}{ours}.{part}", tensor

    def matrix_weights(self, checkpoint: Checkpoint, theirs: str, ours: str, layer: str) -> Tensors:
        hidden, wide, names = self.sizes.hidden, self.sizes.intermediate, ours.split()
        grouped = self.n_key_heads * self.head_width
        n_in = wide if ours == "down" else hidden
        n_out = {"key": grouped, "value": grouped, "gate": wide, "up": wide}.get(ours, hidden)
        n_out *= len(names)
        tensors = {"weight": self.read_matrix(checkpoint, f"{theirs}.weight", n_in, n_out)}
        if self.has_bias(ours):
            tensors["bias"] = self.read(checkpoint, f"{theirs}.bias", n_out)
        for part, whole in tensors.items():
            for name, tensor in zip(names, self.split(whole, len(names)), strict=True):
                yield f"{self._exact * (name in {'query', 'key'})}{layer}{name}.{part}", tensor

    def read_matrix(self, checkpoint: Checkpoint, name: str, n_in: int, n_out: int) -> np.ndarray:
        return self.read(checkpoint, name, n_out, n_in).T

    def split(self, whole: np.ndarray, count: int) -> list[np.ndarray]:
        """Part the outputs of one matrix that serves for several."""
        return np.split(whole, count, axis=-1)

    def full_name(self, checkpoint: Checkpoint, name: str) -> str:
        return name if checkpoint.has(name) else f"{self.prefix}.{name}"

    def read(self, checkpoint: Checkpoint, name: str, *shape: int) -> np.ndarray:
        return checkpoint.tensor(self.full_name(checkpoint, name), *shape)

    def token_tables(self, checkpoint: Checkpoint) -> Tensors:
        """Yield the embeddings and the decoder. A tied table is stored once,
        and no more than two copies of one are ever in memory."""
        size, hidden = self.sizes.vocabulary, self.sizes.hidden
        embeddings = self.full_name(checkpoint, f"{self.names['tokens']}.weight")
        decoder, is_tied = "lm_head.weight", self.is_tied
        if not checkpoint.has(decoder):
            decoder = self.names.get("decoder", decoder)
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
