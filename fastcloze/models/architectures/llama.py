"""Llama and SmolLM2: RMS norms, rotary positions, grouped keys, and a gated feed-forward block."""

from fastcloze.models.architectures.base import Config
from fastcloze.models.architectures.causal import Causal


class Llama(Causal):
    prefix, epsilon_key, activation_key = "model", "rms_norm_eps", "hidden_act"
    has_rms_norms, n_wide_matrices = True, 3
    names = {"tokens": "embed_tokens", "layers": "layers", "final_norm": "norm"}
    layer_names = {"attention_norm": "input_layernorm", "feed_norm": "post_attention_layernorm"}
    layer_names |= {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")}
    layer_names |= {"mix": "self_attn.o_proj"} | {
        n: f"mlp.{n}_proj" for n in ("gate", "up", "down")
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.n_key_heads = config.get("num_key_value_heads") or self.sizes.n_heads

    def has_bias(self, matrix: str) -> bool:
        return False

    def unsupported(self) -> list[str]:
        found = self.differing(mlp_bias=False, attention_bias=False)
        found += self.differing(head_dim=self.head_width) if self.config.get("head_dim") else []
        if self.rotary and self.rotary.share != 1:
            found.append(f"partial_rotary_factor={self.rotary.share}")
        return super().unsupported() + found
