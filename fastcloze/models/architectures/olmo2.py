"""OLMo 2: Llama with its norms after each block, and norms on the queries and keys."""

from fastcloze.models.architectures.llama import MATRICES, QUERY_AND_KEY_NORMS, Llama
from fastcloze.models.builder import Builder, Value


class Olmo2(Llama):
    fault_on_openvino = "OpenVINO computes its layers wrongly, even in fp32"
    layer_names = MATRICES | QUERY_AND_KEY_NORMS
    layer_names |= {
        "mix_norm": "post_attention_layernorm",
        "down_norm": "post_feedforward_layernorm",
    }

    def norm_width(self, norm: str) -> int:
        """A query's or a key's norm takes all of the heads together."""
        return self.matrix_shape(norm.removesuffix("_norm"))[1]

    def norm_of_heads(self, g: Builder, x: Value, name: str) -> Value:
        return self.norm(g, x, name)
