"""Llama and SmolLM2: RMS norms, rotary positions, grouped keys, and a gated feed-forward block."""

from fastcloze.models.architectures.base import Config
from fastcloze.models.architectures.causal import CausalLM

_WIDE = "gate", "up", "down"
MATRICES = {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")}
MATRICES |= {"mix": "self_attn.o_proj"} | {name: f"mlp.{name}_proj" for name in _WIDE}
QUERY_AND_KEY_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


class Llama(CausalLM):
    epsilon_key, activation_key, usual_activation = "rms_norm_eps", "hidden_act", "silu"
    prefixes: tuple[str, ...] = ("model",)
    has_rms_norms, n_wide_matrices = True, 3
    names = {"tokens": "embed_tokens", "layers": "layers", "final_norm": "norm"}
    layer_names = {"attention_norm": "input_layernorm", "feed_norm": "post_attention_layernorm"}
    layer_names |= MATRICES

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.n_key_heads = config.get("num_key_value_heads") or self.sizes.n_heads
        self.head_width = config.get("head_dim") or self.head_width

    def has_bias(self, matrix: str) -> bool:
        return bool(self.config.get("mlp_bias" if matrix in _WIDE else "attention_bias"))

    def unsupported(self) -> list[str]:
        shares = {rotary.share for rotary in self.rotaries} - {1}
        return super().unsupported() + [f"partial_rotary_factor={share}" for share in shares]


class LlamaWithWindows(Llama):
    """Its config's `layer_types` say which layers see only a window."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window = (
            config.get("sliding_window") if config.get("use_sliding_window", True) else None
        )
        self._layer_types = config.get("layer_types") or ["full_attention"] * self.sizes.n_layers

    def is_local(self, layer: int) -> bool:
        return bool(self._layer_types[layer] == "sliding_attention")

    def unsupported(self) -> list[str]:
        kinds = set(self._layer_types) - {"full_attention"}
        if self.window:
            kinds.discard("sliding_attention")
        return super().unsupported() + [f"{kind!r} among its layer_types" for kind in sorted(kinds)]
