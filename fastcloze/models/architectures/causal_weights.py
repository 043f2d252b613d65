"""Read a left-to-right model's weights, from a family's names for them."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from fastcloze.models.architectures.base import CheckpointTensors, Config, Direct, Sizes, Tensors
from fastcloze.models.architectures.rotary import Rotary

MAX_TOKENS = 32_768
_STRIP_ROWS = 16


class CausalWeights(Direct):
    objective = "causal"
    has_head_transform = False
    prefixes: tuple[str, ...]  # Of the weights' names. A model saved without its head has none.
    # Where a checkpoint keeps `tokens`, `layers`, and any `final_norm` and learned `positions`.
    names: dict[str, str]
    # Where a layer keeps each of its parts, which docs/architecture.md lists. Their order is that
    # of the weights' file, and so is in the model's fingerprint.
    layer_names: dict[str, str]
    decoder_names: ClassVar[tuple[str, ...]] = ("lm_head.weight",)
    has_rms_norms = False  # Otherwise they are LayerNorms, with a bias.
    norm_offset = 0.0  # What a norm adds to its stored weight.
    first_position = 0  # The row of the learned positions that a text begins at.
    window: int | None = None  # How many positions a layer sees if it `is_local`.
    # Some models add a large number to every logit. Taking the mean row from the decoder removes
    # it, which leaves the probabilities as they are and keeps fp16's rounding small.
    centres_decoder = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sizes: Sizes = replace(self.sizes, max_tokens=min(self.sizes.max_tokens, MAX_TOKENS))
        self.head_width = self.sizes.hidden // self.sizes.n_heads
        self.n_key_heads, self.table_width = self.sizes.n_heads, self.sizes.hidden
        self._exact = "fp32." * self.attends_in_fp32  # It begins the names of such weights.

    def read_sizes(self) -> Sizes:
        sizes = super().read_sizes()
        return replace(sizes, intermediate=sizes.intermediate or 4 * sizes.hidden)

    @cached_property
    def rotaries(self) -> list[Rotary]:
        """The list is empty if positions are learned. A second entry is for local layers."""
        is_learned = "positions" in self.names
        return [] if is_learned else [Rotary(self.config, self.head_width, f"{self._exact}rotary")]

    def rotary_of(self, layer: int) -> Rotary | None:
        return self.rotaries[-1 if self.is_local(layer) else 0] if self.rotaries else None

    def is_local(self, layer: int) -> bool:
        return False

    def has_bias(self, matrix: str) -> bool:
        return True

    def norm_before(self, matrix: str) -> str | None:
        if matrix == "decoder":
            return "fp32.final_norm.weight"
        layer, _, kind = matrix.partition(".")
        if kind in {"query", "key", "value"}:
            return f"fp32.{layer}.attention_norm.weight"
        return f"fp32.{layer}.feed_norm.weight" if kind in {"up", "gate"} else None

    def norm_width(self, norm: str) -> int:
        return self.head_width if norm in {"query_norm", "key_norm"} else self.sizes.hidden

    def convert(self, checkpoint: CheckpointTensors) -> Tensors:
        yield from self.token_tables(checkpoint)
        yield from self.learned_positions(checkpoint)
        for layer in range(self.sizes.n_layers):
            yield from self.layer_weights(checkpoint, layer)
        yield from self.rotary_tables()

    def learned_positions(self, checkpoint: CheckpointTensors) -> Tensors:
        if name := self.names.get("positions"):
            count = self.config[self.size_keys.get("max_tokens", "max_position_embeddings")]
            shape = self.first_position + count, self.sizes.hidden
            yield "fp32.positions", self.read(checkpoint, f"{name}.weight", *shape)[-count:]

    def rotary_tables(self) -> Tensors:
        for rotary in self.rotaries:
            yield from rotary.tables(self.sizes.max_tokens)

    def layer_weights(self, checkpoint: CheckpointTensors, layer: int) -> Tensors:
        for ours, theirs in self.layer_names.items():
            convert = self.norm_weights if ours.endswith("norm") else self.matrix_weights
            place = f"{self.names['layers']}.{layer}.{theirs}"
            yield from convert(checkpoint, place, ours, f"{layer}.")
        if layer == self.sizes.n_layers - 1 and "final_norm" in self.names:
            yield from self.norm_weights(checkpoint, self.names["final_norm"], "final_norm", "")

    def norm_weights(
        self, checkpoint: CheckpointTensors, theirs: str, ours: str, layer: str
    ) -> Tensors:
        for part in ["weight", "bias"][: 2 - self.has_rms_norms]:
            tensor = self.read(checkpoint, f"{theirs}.{part}", self.norm_width(ours))
            tensor = tensor + self.norm_offset if self.norm_offset else tensor
            yield f"fp32.{layer}{ours}.{part}", tensor

    def matrix_shape(self, name: str) -> tuple[int, int]:
        """Give a matrix's number of inputs and of outputs."""
        hidden, wide = self.sizes.hidden, self.sizes.intermediate
        heads, grouped = self.sizes.n_heads * self.head_width, self.n_key_heads * self.head_width
        outputs = {"query": heads, "key": grouped, "value": grouped, "gate": wide, "up": wide}
        return {"mix": heads, "down": wide}.get(name, hidden), outputs.get(name, hidden)

    def matrix_weights(
        self, checkpoint: CheckpointTensors, theirs: str, ours: str, layer: str
    ) -> Tensors:
        names = ours.split()
        n_in, n_out = self.matrix_shape(names[0])
        n_out *= len(names)
        tensors = {"weight": self.read_matrix(checkpoint, f"{theirs}.weight", n_in, n_out)}
        if self.has_bias(ours):
            tensors["bias"] = self.read(checkpoint, f"{theirs}.bias", n_out)
        for part, whole in tensors.items():
            for name, tensor in zip(names, self.split(whole, len(names)), strict=True):
                yield f"{self._exact * (name in {'query', 'key'})}{layer}{name}.{part}", tensor

    def read_matrix(
        self, checkpoint: CheckpointTensors, name: str, n_in: int, n_out: int
    ) -> np.ndarray:
        """Give a matrix as [inputs, outputs]. Turning it a strip at a time stays in the cache."""
        stored = self.read(checkpoint, name, n_out, n_in)
        matrix = np.empty((n_in, n_out), np.float32)
        for first in range(0, n_out, _STRIP_ROWS):
            matrix[:, first : first + _STRIP_ROWS] = stored[first : first + _STRIP_ROWS].T
        return matrix

    def split(self, whole: np.ndarray, count: int) -> list[np.ndarray]:
        """Part the outputs of one matrix that serves for several."""
        return np.split(whole, count, axis=-1)

    def full_name(self, checkpoint: CheckpointTensors, name: str) -> str:
        names = [*(f"{prefix}.{name}" for prefix in self.prefixes), name]
        return next(filter(checkpoint.has, names), names[0])

    def read(self, checkpoint: CheckpointTensors, name: str, *shape: int) -> np.ndarray:
        return checkpoint.tensor(self.full_name(checkpoint, name), *shape)

    def n_weights(self) -> int:
        """Count the numbers in the model's matrices and tables, from its config alone."""
        matrices = (n for names in self.layer_names for n in names.split() if "norm" not in n)
        per_layer = sum(n_in * n_out for n_in, n_out in map(self.matrix_shape, matrices))
        tables = (2 - self.is_tied) * self.sizes.vocabulary * self.sizes.hidden
        return self.sizes.n_layers * per_layer + tables

    def token_tables(self, checkpoint: CheckpointTensors) -> Tensors:
        """Yield the embeddings and the decoder. Only one table is in memory at a time."""
        size, is_tied = self.sizes.vocabulary, self.is_tied
        embeddings = self.full_name(checkpoint, f"{self.names['tokens']}.weight")
        decoder = next(filter(checkpoint.has, self.decoder_names), self.decoder_names[-1])
        has_other_head = any(
            checkpoint.has(f"{n}.weight") for n in ("score", "classifier", "qa_outputs")
        )
        if not checkpoint.has(decoder) and (not is_tied or has_other_head):
            raise checkpoint.lack_of(
                decoder,
                f"has no trained language-model head (no weight {decoder}). Use the pretrained "
                "model that it was made from, or one saved from AutoModelForCausalLM.",
            )
        has_both = checkpoint.has(decoder) and checkpoint.has(embeddings)
        if is_tied and has_both and not checkpoint.are_equal(decoder, embeddings):
            raise self.broken_tie(checkpoint, decoder, embeddings)
        if not is_tied:
            yield "tokens", checkpoint.tensor(embeddings, size, self.table_width)
        source = decoder if checkpoint.has(decoder) else embeddings
        table = checkpoint.tensor(source, size, self.table_width, n_rows=self.n_logits)
        if self.centres_decoder:
            mean = table[:size].mean(axis=0, dtype=np.float64).astype(np.float32)
            table[:size] -= mean
            if is_tied:  # The embedding gets it back.
                yield "fp32.token_mean", mean
        if is_tied:
            yield "tokens", table
        yield "decoder.weight", table
        yield "decoder.bias", self.padded_bias(np.zeros(size, np.float32))
