"""Qwen: Llama, with windows in its upper layers if the config asks for them."""

from fastcloze.models.architectures.llama import QUERY_AND_KEY_NORMS, Llama, LlamaWithWindows


class Qwen2(LlamaWithWindows):
    """Qwen2 and Qwen2.5 have biases on the queries, keys and values."""

    def has_bias(self, matrix: str) -> bool:
        return matrix in {"query", "key", "value"}


class Qwen3(LlamaWithWindows):
    """Qwen3 norms each head's query and key."""

    layer_names = Llama.layer_names | QUERY_AND_KEY_NORMS
