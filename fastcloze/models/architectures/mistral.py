"""Mistral: Llama without biases, in which every layer sees only a window, if the config has one."""

from fastcloze.models.architectures.base import Config
from fastcloze.models.architectures.llama import Llama


class Mistral(Llama):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.window = config["sliding_window"]

    def is_local(self, layer: int) -> bool:
        return True

    def has_bias(self, matrix: str) -> bool:
        return False

    def unsupported(self) -> list[str]:
        """With `layer_types`, some versions of transformers load it as Ministral, and some not."""
        return super().unsupported() + ["layer_types"] * bool(self.config.get("layer_types"))
