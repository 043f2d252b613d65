"""Tell from a causal model's config that it was saved without its language-model head."""

import re

from fastcloze.models.architectures.base import Config

_WITHOUT_HEAD = re.compile(r"\w+(?<!Head)(?<!Heads)(?<!LM)Model")  # As Qwen3Model is.


def head_warnings(model: str, config: Config) -> list[str]:
    """Warn of such a model. Its tied embeddings stand in for the head, so no weight is missing."""
    classes = config.get("architectures") or []
    if not (classes and all(map(_WITHOUT_HEAD.fullmatch, classes))):
        return []
    return [
        f"{model} was saved as a {classes[0]}, without a language-model head, so its token "
        "embeddings serve as one. If it was trained further in that form, as a sentence encoder "
        "is, its scores mean nothing. Use the pretrained model that it was made from."
    ]
