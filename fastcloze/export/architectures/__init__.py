"""The architectures that the exporter implements, and its refusal of all others."""

import re

from fastcloze.errors import FastclozeError
from fastcloze.export.architectures.base import Architecture
from fastcloze.export.architectures.bert import Bert
from fastcloze.export.architectures.distilbert import DistilBert
from fastcloze.export.architectures.roberta import Roberta
from fastcloze.export.checkpoint import Checkpoint

ARCHITECTURES: dict[str, type[Architecture]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    name, stated = checkpoint.name, checkpoint.stated_config
    kind = stated["model_type"]
    _refuse_causal(checkpoint)
    if kind not in ARCHITECTURES:
        raise FastclozeError(
            f"{name} is of type {kind!r}, which fastcloze does not implement. "
            f"Use a masked language model of type {', '.join(ARCHITECTURES)}."
        )
    architecture = ARCHITECTURES[kind](checkpoint.config)
    settings = architecture.unsupported()
    settings += [key for key in ("auto_map", "quantization_config") if stated.get(key)]
    if settings:
        raise FastclozeError(
            f"The config of {name} has {', '.join(settings)}, which fastcloze does not implement "
            f"and will not approximate. Use a model with the standard {kind} settings."
        )
    return architecture


def _refuse_causal(checkpoint: Checkpoint) -> None:
    stated = checkpoint.stated_config
    kind = stated["model_type"]
    classes = stated.get("architectures") or []
    # XLMWithLMHeadModel is a masked model unless its config says `causal`.
    named_causal = any(re.search("(ForCausalLM|(?<!With)LMHeadModel)$", c) for c in classes)
    if named_causal or kind.startswith("gpt") or stated.get("is_decoder") or stated.get("causal"):
        raise FastclozeError(
            f"{checkpoint.name} is a causal (left-to-right) {kind} model, which cannot fill a "
            "blank. Use a masked language model, such as google-bert/bert-base-uncased."
        )
