"""DistilBERT: BERT under other names, without token types."""

import numpy as np

from fastcloze.models.architectures.base import CheckpointTensors
from fastcloze.models.architectures.bert import Bert, Names


class DistilBert(Bert):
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
