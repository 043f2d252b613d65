"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

from fastcloze.models.architectures.llama import Llama


class Qwen2(Llama):
    def has_bias(self, matrix: str) -> bool:
        return matrix in {"query", "key", "value"}

    def unsupported(self) -> list[str]:
        found = [each for each in super().unsupported() if not each.startswith("attention_bias")]
        found += self.differing(use_sliding_window=False)
        kinds = set(self.config.get("layer_types") or []) - {"full_attention"}
        return found + [f"{kind!r} among its layer_types" for kind in sorted(kinds)]
