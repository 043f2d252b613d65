"""GPT-Neo: learned positions, unscaled attention, and a window in every other layer."""

from fastcloze.models.architectures.base import Config
from fastcloze.models.architectures.causal import CausalLM


class GptNeo(CausalLM):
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
