"""Decide whether a checkpoint is exported directly or through optimum, or is refused."""

import re
from importlib.util import find_spec

from fastcloze.errors import FastclozeError
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.models.architectures import ARCHITECTURES, CAUSAL_TYPES
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.architectures.direct import Direct
from fastcloze.models.architectures.traced import MAX_TRACED_TOKENS
from fastcloze.options import Route

_NO_SAFETENSORS = "has no model.safetensors"


def direct_architecture(checkpoint: Checkpoint, route: Route) -> Direct | None:
    """None if the checkpoint is to go through optimum, and can."""
    refuse_for_any_route(checkpoint)
    obstacle = "is to take that route" if route == "optimum" else _obstacle(checkpoint)
    if obstacle is None:
        return ARCHITECTURES[checkpoint.stated_config["model_type"]](checkpoint.config)
    if checkpoint.stated_config["model_type"] in CAUSAL_TYPES:
        if route == "optimum":
            raise FastclozeError(f"{checkpoint.name} is a causal model. Drop --route optimum.")
        cure = "Use another model."
        if obstacle == _NO_SAFETENSORS:
            cure = "Load it with transformers and save it to a folder with save_pretrained."
        raise FastclozeError(
            f"{checkpoint.name} {obstacle}. A causal model has no other route. {cure}"
        )
    if route == "direct":
        raise FastclozeError(f"{checkpoint.name} {obstacle}. Drop --route direct to use optimum.")
    if not all(map(find_spec, ["torch", "optimum"])):
        raise FastclozeError(
            f"{checkpoint.name} {obstacle}, so it needs optimum. In the fastcloze checkout, run: "
            'pip install ".[optimum]". It is needed only for the export.'
        )
    return None


def stated_sizes(checkpoint: Checkpoint) -> Sizes:
    """From the config alone. For optimum's route, only the vocabulary and length mean anything."""
    refuse_for_any_route(checkpoint)
    config = checkpoint.config
    if known := ARCHITECTURES.get(config["model_type"]):
        return known(config).sizes
    max_tokens = min(config.get("max_position_embeddings", 512), MAX_TRACED_TOKENS)
    return Sizes(1, 1, 1, 1, config["vocab_size"], max_tokens)


def _obstacle(checkpoint: Checkpoint) -> str | None:
    """What keeps a checkpoint off the direct route, which never approximates."""
    kind = checkpoint.stated_config["model_type"]
    if checkpoint.stated_config.get("auto_map"):
        return "comes with its own code"
    if kind not in ARCHITECTURES:
        return f"is of type {kind!r}, which the direct exporter does not implement"
    if settings := ARCHITECTURES[kind](checkpoint.config).unsupported():
        return f"has {', '.join(settings)}, which the direct exporter does not implement"
    return None if checkpoint.has_safetensors() else _NO_SAFETENSORS


def refuse_for_any_route(checkpoint: Checkpoint) -> None:
    name, stated = checkpoint.name, checkpoint.stated_config
    kind = stated["model_type"]
    cure = (
        "Use a masked model, such as google-bert/bert-base-uncased, or a causal one of these "
        f"types: {', '.join(CAUSAL_TYPES)}."
    )
    classes = stated.get("architectures") or []
    # XLMWithLMHeadModel is a masked model unless its config says `causal`.
    named_causal = any(re.search("(ForCausalLM|(?<!With)LMHeadModel)$", c) for c in classes)
    stated_causal = kind.startswith("gpt") or stated.get("is_decoder") or stated.get("causal")
    if (named_causal or stated_causal) and kind not in CAUSAL_TYPES:
        raise FastclozeError(
            f"{name} is a causal (left-to-right) model of type {kind!r}, which is not "
            f"implemented. {cure}"
        )
    if stated.get("is_encoder_decoder"):
        raise FastclozeError(f"{name} is an encoder-decoder of type {kind!r}. {cure}")
    if stated.get("quantization_config"):
        raise FastclozeError(f"{name} has a quantization_config. Use its unquantized weights.")
    if stated.get("auto_map") and not checkpoint.trust_remote_code:
        raise FastclozeError(
            f"{name} comes with its own code (auto_map), which would run on this machine. Read it, "
            "pin it with --revision, and add --trust-remote-code."
        )
