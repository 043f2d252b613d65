"""Gemma: Llama with a norm before and after each block, and with local and global layers."""

from functools import cached_property

from fastcloze.models.architectures.base import Config
from fastcloze.models.architectures.llama import MATRICES, QUERY_AND_KEY_NORMS, LlamaWithWindows
from fastcloze.models.architectures.rotary import Rotary


class Gemma2(LlamaWithWindows):
    """Gemma 2 caps its attention scores and its logits."""

    activation_key, usual_activation, norm_offset = "hidden_activation", "gelu_pytorch_tanh", 1.0
    layer_names = {"attention_norm": "input_layernorm", "mix_norm": "post_attention_layernorm"}
    layer_names |= {"feed_norm": "pre_feedforward_layernorm"} | MATRICES
    layer_names |= {"down_norm": "post_feedforward_layernorm"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_gain = self.sizes.hidden**0.5
        self.attention_cap = config["attn_logit_softcapping"]
        self.logit_cap = config["final_logit_softcapping"]

    def attention_scale(self, layer: int) -> float:
        return float(self.config["query_pre_attn_scalar"] ** -0.5)

    def unsupported(self) -> list[str]:
        sees_both_sides = bool(self.config.get("use_bidirectional_attention"))
        return super().unsupported() + ["use_bidirectional_attention=True"] * sees_both_sides


class Gemma3(Gemma2):
    """Gemma 3 norms each head's query and key. Of a model with vision, this is the text half."""

    prefixes = "model", "language_model.model", "model.language_model", "language_model"
    decoder_names = "language_model.lm_head.weight", "lm_head.weight"
    layer_names = Gemma2.layer_names | QUERY_AND_KEY_NORMS

    @cached_property
    def rotaries(self) -> list[Rotary]:
        """Local layers have positions of their own, which are never stretched by default."""
        config, by_type = self.config, self.config.get("rope_parameters") or {}
        local = config | {"rope_theta": config.get("rope_local_base_freq"), "rope_scaling": None}
        return [
            Rotary(own | {"rope_parameters": by_type.get(kind)}, self.head_width, f"rotary.{kind}")
            for kind, own in {"full_attention": config, "sliding_attention": local}.items()
        ]

    def unsupported(self) -> list[str]:
        """transformers ignores the cap on attention, and for a model with vision that on logits."""
        caps = self.differing(attn_logit_softcapping=None)
        has_vision = self.config["model_type"] == "gemma3"
        return (
            super().unsupported() + caps + self.differing(final_logit_softcapping=None) * has_vision
        )
