"""Llama, and then its kin, each by how it differs from Llama."""

from functools import cached_property

from fastcloze.models.architectures.base import CheckpointTensors, Config, Tensors
from fastcloze.models.architectures.causal import CausalLM
from fastcloze.models.architectures.rotary import Rotary
from fastcloze.models.builder import Builder, Value

_WIDE = "gate", "up", "down"
_MATRICES = {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")}
_MATRICES |= {"mix": "self_attn.o_proj"} | {name: f"mlp.{name}_proj" for name in _WIDE}
_QUERY_AND_KEY_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


class Llama(CausalLM):
    """Also SmolLM2. RMS norms, rotary positions, grouped keys, and a gated feed-forward block."""

    epsilon_key, activation_key, usual_activation = "rms_norm_eps", "hidden_act", "silu"
    prefixes: tuple[str, ...] = ("model",)
    has_rms_norms, n_wide_matrices = True, 3
    names = {"tokens": "embed_tokens", "layers": "layers", "final_norm": "norm"}
    layer_names = {"attention_norm": "input_layernorm", "feed_norm": "post_attention_layernorm"}
    layer_names |= _MATRICES

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.n_key_heads = config.get("num_key_value_heads") or self.sizes.n_heads
        self.head_width = config.get("head_dim") or self.head_width

    @property
    def int16_exact_layers(self) -> int:
        """These layers decide whether a text's first token draws huge activations, as the start
        token does. On the edge of that, an error in them grows a hundred times."""
        return self.sizes.n_layers // 10

    def has_bias(self, matrix: str) -> bool:
        return bool(self.config.get("mlp_bias" if matrix in _WIDE else "attention_bias"))

    def unsupported(self) -> list[str]:
        shares = {rotary.share for rotary in self.rotaries} - {1}
        return super().unsupported() + [f"partial_rotary_factor={share}" for share in shares]


class LlamaWithWindows(Llama):
    """Its config's `layer_types` say which layers see only a window."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.get("use_sliding_window", True):
            self.window = config.get("sliding_window")
        self._layer_types = config.get("layer_types") or ["full_attention"] * self.sizes.n_layers

    def is_local(self, layer: int) -> bool:
        return bool(self._layer_types[layer] == "sliding_attention")

    def global_and_local_rotaries(self, local_theta: float | None) -> list[Rotary]:
        config, by_type = self.config, self.config.get("rope_parameters") or {}
        local = config | {"rope_theta": local_theta, "rope_scaling": None}
        return [
            Rotary(own | {"rope_parameters": by_type.get(kind)}, self.head_width, f"rotary.{kind}")
            for kind, own in {"full_attention": config, "sliding_attention": local}.items()
        ]

    def unsupported(self) -> list[str]:
        kinds = set(self._layer_types) - {"full_attention"}
        if self.window:
            kinds.discard("sliding_attention")
        return super().unsupported() + [f"{kind!r} among its layer_types" for kind in sorted(kinds)]


class Mistral(Llama):
    """Llama without biases, in which every layer sees only a window, if the config has one."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window = config["sliding_window"]

    def is_local(self, layer: int) -> bool:
        return True

    def has_bias(self, matrix: str) -> bool:
        return False

    def unsupported(self) -> list[str]:
        """With `layer_types`, some versions of transformers load it as Ministral, and some not."""
        settings = super().unsupported()
        return [*settings, "layer_types"] if self.config.get("layer_types") else settings


class Qwen2(LlamaWithWindows):
    """Qwen2 and Qwen2.5 have biases on the queries, keys and values."""

    def has_bias(self, matrix: str) -> bool:
        return matrix in {"query", "key", "value"}


class Qwen3(LlamaWithWindows):
    """Qwen3 norms each head's query and key."""

    layer_names = Llama.layer_names | _QUERY_AND_KEY_NORMS


class Olmo2(Llama):
    """Llama with its norms after each block, and norms on the queries and keys."""

    fault_on_openvino = "OpenVINO computes its layers wrongly, even in fp32"
    layer_names = _MATRICES | _QUERY_AND_KEY_NORMS
    layer_names |= {
        "mix_norm": "post_attention_layernorm",
        "down_norm": "post_feedforward_layernorm",
    }

    def norm_width(self, norm: str) -> int:
        """A query's or a key's norm takes all of the heads together."""
        return self.matrix_shape(norm.removesuffix("_norm"))[1]

    def norm_of_heads(self, g: Builder, x: Value, name: str) -> Value:
        return self.norm(g, x, name)


class Olmo3(Olmo2, LlamaWithWindows):
    """OLMo 2 with windows in most layers, whose positions are never stretched."""

    @cached_property
    def rotaries(self) -> list[Rotary]:
        return self.global_and_local_rotaries(self.config.get("rope_theta"))


class SmolLM3(LlamaWithWindows):
    """Llama in which every fourth layer has no positions. In its config's list, that one has 0."""

    def rotary_of(self, layer: int) -> Rotary | None:
        return super().rotary_of(layer) if self.config["no_rope_layers"][layer] else None

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.config["no_rope_layers"]


class Granite(Llama):
    """Llama with four multipliers. Those of the logits and of each block go into the weights."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Both tables are divided, so that tied ones stay so. The embeddings get it back.
        self.embedding_scale = config["embedding_multiplier"] * config["logits_scaling"]

    def attention_scale(self, layer: int) -> float:
        return float(self.config["attention_multiplier"])

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.embedding_scale

    def token_tables(self, checkpoint: CheckpointTensors) -> Tensors:
        is_divided = False
        for name, table in super().token_tables(checkpoint):
            if name != "decoder.bias" and not is_divided:
                table /= self.config["logits_scaling"]
                is_divided = self.is_tied  # The same array then comes again.
            yield name, table
            del table

    def matrix_weights(
        self, checkpoint: CheckpointTensors, theirs: str, ours: str, layer: str
    ) -> Tensors:
        for name, tensor in super().matrix_weights(checkpoint, theirs, ours, layer):
            if ours in {"mix", "down"}:
                tensor *= self.config["residual_multiplier"]
            yield name, tensor


class Gemma2(LlamaWithWindows):
    """Gemma 2 norms before and after each block, and caps its attention scores and its logits."""

    activation_key, usual_activation, norm_offset = "hidden_activation", "gelu_pytorch_tanh", 1.0
    layer_names = {"attention_norm": "input_layernorm", "mix_norm": "post_attention_layernorm"}
    layer_names |= {"feed_norm": "pre_feedforward_layernorm"} | _MATRICES
    layer_names |= {"down_norm": "post_feedforward_layernorm"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_scale = self.sizes.hidden**0.5
        self.attention_cap = config["attn_logit_softcapping"]
        self.logit_cap = config["final_logit_softcapping"]

    def attention_scale(self, layer: int) -> float:
        return float(self.config["query_pre_attn_scalar"] ** -0.5)

    def unsupported(self) -> list[str]:
        settings = super().unsupported()
        if self.config.get("use_bidirectional_attention"):
            settings.append("use_bidirectional_attention=True")
        return settings


class Gemma3(Gemma2):
    """Gemma 3 norms each head's query and key. Of a model with vision, this is the text half."""

    prefixes = "model", "language_model.model", "model.language_model", "language_model"
    decoder_names = "language_model.lm_head.weight", "lm_head.weight"
    layer_names = Gemma2.layer_names | _QUERY_AND_KEY_NORMS

    @cached_property
    def rotaries(self) -> list[Rotary]:
        """Local layers have positions of their own, which are never stretched by default."""
        return self.global_and_local_rotaries(self.config.get("rope_local_base_freq"))

    def unsupported(self) -> list[str]:
        """transformers ignores the cap on attention, and for a model with vision that on logits."""
        settings = super().unsupported() + self.differing(attn_logit_softcapping=None)
        if self.config["model_type"] == "gemma3":
            settings += self.differing(final_logit_softcapping=None)
        return settings
