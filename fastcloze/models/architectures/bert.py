"""BERT, and then RoBERTa and DistilBERT, each by how it differs from BERT."""

from dataclasses import dataclass, replace
from functools import partial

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


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each weight."""

    embeddings: str = "bert.embeddings"
    layers: str = "bert.encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    mix: str = "attention.output.dense"
    mix_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    down_norm: str = "output.LayerNorm"
    head: str = "cls.predictions.transform.dense"
    head_norm: str = "cls.predictions.transform.LayerNorm"
    decoder: str = "cls.predictions.decoder"
    decoder_bias: str = "cls.predictions.bias"


class Bert(Direct):
    names, int16_part_channels = Names(), 384

    @property
    def epsilon(self) -> float:
        return float(self.config["layer_norm_eps"])

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.epsilon

    def unsupported(self) -> list[str]:
        return self.differing(hidden_act="gelu", position_embedding_type="absolute")

    def positions(self, ids: np.ndarray) -> np.ndarray:
        return np.arange(ids.shape[1], dtype=np.int32)[None]

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        return {"position_ids": self.positions(batch.ids)}

    def hidden_states(self, g: Builder, ids: Value, depth: int, pick: Pick) -> list[Value]:
        positions = g.input("position_ids", np.int32, ["one_or_batch", "length"])
        x = g.op("Add", g.lookup("tokens", ids), g.lookup("positions", positions))
        if (segments := g.declared("segment_ids")) and (second := self.second_segment()):
            types = g.constant([np.zeros(len(second)), second], g.float_type)
            x = g.op("Add", x, g.op("Gather", types, segments))
        states = [g.norm(x if depth else pick(x), "embedding_norm", self.epsilon)]
        for layer in range(depth):
            x = states[-1]
            attended = self.attend(g, x, layer)
            if layer == depth - 1:  # From here on no row looks at another.
                x, attended = pick(x), pick(attended)
            x = g.linear_add_norm(attended, f"{layer}.mix", x, f"{layer}.mix_norm", self.epsilon)
            wide = g.activated(x, f"{layer}.up", "gelu")
            x = g.linear_add_norm(wide, f"{layer}.down", x, f"{layer}.down_norm", self.epsilon)
            states.append(x)
        return states

    def attend(self, g: Builder, x: Value, layer: int) -> Value:
        query = g.linear(x, f"{layer}.query")
        key = g.linear(x, f"{layer}.key")  # Its bias cancels in the softmax.
        value = g.linear(x, f"{layer}.value")  # Its bias is folded into that of `mix`.
        n_heads = self.sizes.n_heads
        pattern = Attention(
            self.sizes.hidden // n_heads, partial(g.plain_attention, n_heads=n_heads)
        )
        return g.attention(query, key, value, pattern)

    def norm_before(self, matrix: str) -> str | None:
        if matrix == "decoder":
            return "head_norm.weight"
        if matrix == "head":
            return f"{self.sizes.n_layers - 1}.down_norm.weight"
        layer, _, kind = matrix.partition(".")
        if kind in {"query", "key", "value"}:
            return "embedding_norm.weight" if layer == "0" else f"{int(layer) - 1}.down_norm.weight"
        return f"{layer}.mix_norm.weight" if kind == "up" else None

    def head(self, g: Builder, x: Value) -> Value:
        return g.norm(g.activated(x, "head", "gelu"), "head_norm", self.epsilon)

    def convert(self, checkpoint: CheckpointTensors) -> Tensors:
        names, hidden = self.names, self.sizes.hidden
        self.require_head(checkpoint, f"{names.head}.weight")
        yield from self.embeddings_and_decoder(
            checkpoint,
            embeddings=f"{names.embeddings}.word_embeddings.weight",
            decoder=names.decoder,
            bias=names.decoder_bias,
            width=hidden,
        )
        yield "positions", self.position_table(checkpoint, hidden)
        yield from _norm(checkpoint, f"{names.embeddings}.LayerNorm", "embedding_norm", hidden)
        for layer in range(self.sizes.n_layers):
            yield from ((f"{layer}.{n}", t) for n, t in self.convert_layer(checkpoint, layer))
        yield from _linear(checkpoint, names.head, "head", hidden, hidden)
        yield from _norm(checkpoint, names.head_norm, "head_norm", hidden)

    def position_table(self, checkpoint: CheckpointTensors, width: int) -> np.ndarray:
        """Every token is of type 0, so that embedding is added to the positions once."""
        prefix, count = self.names.embeddings, self.config["max_position_embeddings"]
        table = checkpoint.tensor(f"{prefix}.position_embeddings.weight", count, width)
        if n_types := self.config.get("type_vocab_size"):
            types = checkpoint.tensor(f"{prefix}.token_type_embeddings.weight", n_types, width)
            return table + types[0]
        return table

    def extras(self, checkpoint: CheckpointTensors) -> Config:
        if (n_types := self.config.get("type_vocab_size") or 0) < 2:
            return {}
        name = f"{self.names.embeddings}.token_type_embeddings.weight"
        types = checkpoint.tensor(name, n_types, self.sizes.hidden)
        return {"second_segment": (types[1] - types[0]).tolist()}

    def convert_layer(self, checkpoint: CheckpointTensors, layer: int) -> Tensors:
        hidden, wide = self.sizes.hidden, self.sizes.intermediate
        at = {ours: f"{self.names.layers}.{layer}.{n}" for ours, n in vars(self.names).items()}
        found: dict[str, np.ndarray] = {}
        for name in "query", "key", "value", "mix":
            found.update(_linear(checkpoint, at[name], name, hidden, hidden))
        found.update(_linear(checkpoint, at["up"], "up", hidden, wide))
        found.update(_linear(checkpoint, at["down"], "down", wide, hidden))
        for name in "mix_norm", "down_norm":
            found.update(_norm(checkpoint, at[name], name, hidden))
        del found["key.bias"]
        # Attention weights sum to 1, so the value's bias passes through them unchanged.
        passed = found.pop("value.bias").astype(np.float64) @ found["mix.weight"]
        found["mix.bias"] = (found["mix.bias"] + passed).astype(np.float32)
        yield from found.items()


def _linear(
    checkpoint: CheckpointTensors, theirs: str, ours: str, n_in: int, n_out: int
) -> Tensors:
    yield f"{ours}.weight", checkpoint.tensor(f"{theirs}.weight", n_out, n_in).T
    yield f"{ours}.bias", checkpoint.tensor(f"{theirs}.bias", n_out)


def _norm(checkpoint: CheckpointTensors, theirs: str, ours: str, width: int) -> Tensors:
    yield f"{ours}.weight", checkpoint.tensor(f"{theirs}.weight", width)
    yield f"{ours}.bias", checkpoint.tensor(f"{theirs}.bias", width)


class Roberta(Bert):
    """RoBERTa and XLM-R: BERT, with positions that count from just above the padding id."""

    int16_part_channels = 64  # With BERT's parts, a token can be off by over 0.03 bit.
    names = Names(
        embeddings="roberta.embeddings",
        layers="roberta.encoder.layer",
        head="lm_head.dense",
        head_norm="lm_head.layer_norm",
        decoder="lm_head.decoder",
        decoder_bias="lm_head.bias",
    )

    def read_sizes(self) -> Sizes:
        sizes = super().read_sizes()
        return replace(sizes, max_tokens=sizes.max_tokens - self.config["pad_token_id"] - 1)

    def positions(self, ids: np.ndarray) -> np.ndarray:
        pad = self.config["pad_token_id"]
        counted = ids != pad  # A text may spell out <pad>, which takes no position.
        if counted.all():
            return super().positions(ids) + (pad + 1)
        return counted.cumsum(axis=1, dtype=np.int32) * counted + pad


class DistilBert(Bert):
    """BERT under other names, without token types."""

    names = Names(
        embeddings="distilbert.embeddings",
        layers="distilbert.transformer.layer",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        mix="attention.out_lin",
        mix_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        down_norm="output_layer_norm",
        head="vocab_transform",
        head_norm="vocab_layer_norm",
        decoder="vocab_projector",
        decoder_bias="vocab_projector.bias",
    )
    epsilon = 1e-12
    size_keys = {"n_layers": "n_layers", "hidden": "dim", "n_heads": "n_heads"}
    size_keys |= {"intermediate": "hidden_dim"}

    def unsupported(self) -> list[str]:
        return self.differing(activation="gelu", sinusoidal_pos_embds=False)

    def position_table(self, checkpoint: CheckpointTensors, width: int) -> np.ndarray:
        name = f"{self.names.embeddings}.position_embeddings.weight"
        return checkpoint.tensor(name, self.sizes.max_tokens, width)
