"""OPT: learned positions that count from 2. OPT-350M has its norms after each sum."""

from fastcloze.models.architectures.base import CheckpointTensors, Config
from fastcloze.models.architectures.causal import CausalLM
from fastcloze.models.architectures.direct import Tensors


class Opt(CausalLM):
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
