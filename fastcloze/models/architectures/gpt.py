"""GPT-2 and its kin: layer norms, and a feed-forward block with no gate."""

import numpy as np

from fastcloze.models.architectures.base import CheckpointTensors, Config, Tensors
from fastcloze.models.architectures.causal import CausalLM


class Gpt2(CausalLM):
    """Learned positions, and matrices that are stored as [inputs, outputs]."""

    epsilon_key, activation_key = "layer_norm_epsilon", "activation_function"
    prefixes, usual_activation, centres_decoder = ("transformer",), "gelu_new", True
    int16_part_channels = 384  # Its errors are small enough without shorter parts.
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


class GptNeo(CausalLM):
    """Learned positions, unscaled attention, and a window in every other layer."""

    epsilon_key, activation_key = "layer_norm_epsilon", "activation_function"
    prefixes, usual_activation, centres_decoder = ("transformer",), "gelu_new", True
    attends_in_fp32 = True  # Its scores are not scaled down. transformers keeps them in fp32 too.
    size_keys = {"n_layers": "num_layers", "n_heads": "num_heads"}
    names = {"tokens": "wte", "positions": "wpe", "layers": "h", "final_norm": "ln_f"}
    layer_names = {name: f"attn.attention.{name[0]}_proj" for name in ("query", "key", "value")}
    layer_names |= {"attention_norm": "ln_1", "mix": "attn.attention.out_proj"}
    layer_names |= {"feed_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window = config["window_size"]

    def is_local(self, layer: int) -> bool:
        return bool(self.config["attention_layers"][layer] == "local")

    def attention_scale(self, layer: int) -> float:
        return 1.0

    def has_bias(self, matrix: str) -> bool:
        return matrix not in {"query", "key", "value"}


class GptNeoX(CausalLM):
    """GPT-NeoX and Pythia: partly rotary positions, and the two blocks of a layer side by side."""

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


class Opt(CausalLM):
    """Learned positions that count from 2. OPT-350M has its norms after each sum."""

    activation_key, usual_activation, epsilon = "activation_function", "relu", 1e-5
    prefixes, first_position = ("model.decoder", "decoder"), 2
    size_keys = {"intermediate": "ffn_dim"}

    def __init__(self, config: Config) -> None:
        self.names = {"tokens": "embed_tokens", "positions": "embed_positions", "layers": "layers"}
        norms = "mixed_sum_norm", "fed_sum_norm"
        if config["do_layer_norm_before"]:
            norms = "attention_norm", "feed_norm"
            if not config.get("_remove_final_layer_norm"):
                self.names["final_norm"] = "final_layer_norm"
        self.layer_names = {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")}
        self.layer_names |= {"mix": "self_attn.out_proj", "up": "fc1", "down": "fc2"}
        self.layer_names |= {norms[0]: "self_attn_layer_norm", norms[1]: "final_layer_norm"}
        super().__init__(config)
        self.table_width = config["word_embed_proj_dim"] or self.sizes.hidden

    def has_bias(self, matrix: str) -> bool:
        return bool(self.config["enable_bias"])

    def identity(self) -> tuple[object, ...]:
        return *super().identity(), self.config["do_layer_norm_before"]

    def unsupported(self) -> list[str]:
        return super().unsupported() + self.differing(layer_norm_elementwise_affine=True)

    def token_tables(self, checkpoint: CheckpointTensors) -> Tensors:
        """Narrower tables have a projection to the layers and one back, which are folded in."""
        hidden, width = self.sizes.hidden, self.table_width
        for name, table in super().token_tables(checkpoint):
            if width != hidden and name == "tokens":
                table = table @ self.read(checkpoint, "project_in.weight", hidden, width).T
            elif width != hidden and name == "decoder.weight":
                table = table @ self.read(checkpoint, "project_out.weight", width, hidden)
            yield name, table
            del table
