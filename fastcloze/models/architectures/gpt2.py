"""GPT-2: learned positions, and matrices that are stored as [inputs, outputs]."""

import numpy as np

from fastcloze.models.architectures.base import CheckpointTensors
from fastcloze.models.architectures.causal import CausalLM


class Gpt2(CausalLM):
    epsilon_key, activation_key = "layer_norm_epsilon", "activation_function"
    prefixes, usual_activation, centres_decoder = ("transformer",), "gelu_new", True
    size_keys = {"n_layers": "n_layer", "hidden": "n_embd", "n_heads": "n_head"}
    size_keys |= {"intermediate": "n_inner", "max_tokens": "n_positions"}
    names = {"tokens": "wte", "positions": "wpe", "layers": "h", "final_norm": "ln_f"}
    layer_names = {"attention_norm": "ln_1", "query key value": "attn.c_attn", "mix": "attn.c_proj"}
    layer_names |= {"feed_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}

    def attention_scale(self, layer: int) -> float:
        scale = self.head_width**-0.5 if self.config["scale_attn_weights"] else 1.0
        return scale / (layer + 1) if self.config["scale_attn_by_inverse_layer_idx"] else scale

    def unsupported(self) -> list[str]:
        return super().unsupported() + self.differing(add_cross_attention=False)

    def read_matrix(
        self, checkpoint: CheckpointTensors, name: str, n_in: int, n_out: int
    ) -> np.ndarray:
        return self.read(checkpoint, name, n_in, n_out)
