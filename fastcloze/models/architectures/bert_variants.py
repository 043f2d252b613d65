"""RoBERTa and DistilBERT, each by how it differs from BERT."""

from dataclasses import replace

import numpy as np

from fastcloze.models.architectures.base import CheckpointTensors, Sizes
from fastcloze.models.architectures.bert import Bert, Names


class Roberta(Bert):
    """RoBERTa and XLM-R: BERT, with positions that count from just above the padding id."""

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
