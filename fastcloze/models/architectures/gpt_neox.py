"""GPT-NeoX and Pythia: partly rotary positions, and the two blocks of a layer side by side."""

import numpy as np

from fastcloze.models.architectures.base import Config
from fastcloze.models.architectures.causal import CausalLM


class GptNeoX(CausalLM):
    epsilon_key, activation_key, usual_activation = "layer_norm_eps", "hidden_act", "gelu"
    prefixes, centres_decoder = ("gpt_neox",), True
    # Pythia's attention scores are huge and differ little, so rounding its queries and keys
    # changes which tokens it attends to. They are in fp32 in every precision.
    attends_in_fp32 = True
    names = {"tokens": "embed_in", "layers": "layers", "final_norm": "final_layer_norm"}
    decoder_names = "lm_head.weight", "embed_out.weight"
    layer_names = {"attention_norm": "input_layernorm", "feed_norm": "post_attention_layernorm"}
    layer_names |= {"query key value": "attention.query_key_value", "mix": "attention.dense"}
    layer_names |= {"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.is_parallel = bool(config["use_parallel_residual"])

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.is_parallel

    def has_bias(self, matrix: str) -> bool:
        return matrix in {"up", "down"} or self.config.get("attention_bias", True)

    def split(self, whole: np.ndarray, count: int) -> list[np.ndarray]:
        """Each head has its query, its key and its value in turn."""
        by_head = whole.reshape(
            *whole.shape[:-1], self.sizes.n_heads if count > 1 else 1, count, -1
        )
        return [by_head[..., n, :].reshape(*whole.shape[:-1], -1) for n in range(count)]
