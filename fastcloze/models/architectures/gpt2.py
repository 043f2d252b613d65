"""GPT-2: learned positions, and matrices that are stored as [inputs, outputs]."""

from dataclasses import replace

import numpy as np

from fastcloze.models.architectures.base import Checkpoint, Sizes
from fastcloze.models.architectures.causal import Causal


class Gpt2(Causal):
    prefix, epsilon_key, activation_key = "transformer", "layer_norm_epsilon", "activation_function"
    centres_decoder = True
    size_keys = {"n_layers": "n_layer", "hidden": "n_embd", "n_heads": "n_head"}
    size_keys |= {"intermediate": "n_inner", "max_tokens": "n_positions"}
    names = {"tokens": "wte", "positions": "wpe", "layers": "h", "final_norm": "ln_f"}
    layer_names = {"attention_norm": "ln_1", "query key value": "attn.c_attn", "mix": "attn.c_proj"}
    layer_names |= {"feed_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}

    def read_sizes(self) -> Sizes:
        sizes = super().read_sizes()
        return replace(sizes, intermediate=sizes.intermediate or 4 * sizes.hidden)

    def unsupported(self) -> list[str]:
        scaling = self.differing(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        return super().unsupported() + scaling + self.differing(add_cross_attention=False)

    def read_matrix(self, checkpoint: Checkpoint, name: str, n_in: int, n_out: int) -> np.ndarray:
        return self.read(checkpoint, name, n_in, n_out)
