"""Decide whether a checkpoint is exported directly or through optimum, or is refused."""

import re
from collections.abc import Iterable
from importlib.util import find_spec

from fastcloze.bundles.export.checkpoint import Checkpoint
from fastcloze.errors import FastclozeError, log, option
from fastcloze.models.architectures import ARCHITECTURES
from fastcloze.models.architectures.base import Architecture, Sizes
from fastcloze.models.architectures.direct import Direct
from fastcloze.models.architectures.traced import MAX_TRACED_TOKENS, TracedSizes, stated_limit
from fastcloze.models.precisions import PRECISIONS
from fastcloze.options import Route

# A model's type, or a key of its config, that shows layers which loop over the tokens.
_RECURRENT = re.compile("mamba|rwkv|xlstm|recurrent_gemma|^ssm_|^state_size$|^linear_conv_kernel")
_EXPERTS = "num_local_experts", "num_experts", "n_routed_experts"


def direct_architecture(checkpoint: Checkpoint, route: Route) -> Direct | None:
    """Give None if the checkpoint is to go through optimum, and can."""
    obstacle = "is to take that route" if route == "optimum" else _obstacle(checkpoint)
    if obstacle is None:
        return ARCHITECTURES[checkpoint.config["model_type"]](checkpoint.config)
    if route == "direct":
        raise FastclozeError(
            f"{checkpoint.name} {obstacle}. Drop {option('route', 'direct')} to use optimum."
        )
    if not all(map(find_spec, ["torch", "optimum"])):
        raise FastclozeError(
            f"{checkpoint.name} {obstacle}, so it needs optimum. In the fastcloze checkout, run: "
            'pip install ".[optimum]". It is needed only for the export.'
        )
    log.info(f"{checkpoint.name} {obstacle}, so it goes through optimum.")
    return None


def stated_sizes(checkpoint: Checkpoint) -> Sizes:
    """From the config alone. For optimum's route, only the vocabulary and length mean anything."""
    refuse_for_any_route(checkpoint)
    config = checkpoint.config
    if known := ARCHITECTURES.get(config["model_type"]):
        return known(config).sizes
    max_tokens = min(stated_limit(config, checkpoint.objective == "causal"), MAX_TRACED_TOKENS)
    return TracedSizes(1, 1, 1, 1, config["vocab_size"], max_tokens)


def _obstacle(checkpoint: Checkpoint) -> str | None:
    """Say what keeps a checkpoint off the direct route, which never approximates."""
    kind, objective = checkpoint.stated_config["model_type"], checkpoint.objective
    if checkpoint.needs_own_code:
        return "comes with its own code"
    if kind not in ARCHITECTURES or ARCHITECTURES[kind].objective != objective:
        return (
            f"is a {objective} model of type {kind!r}, which the direct exporter does not implement"
        )
    if settings := ARCHITECTURES[kind](checkpoint.config).unsupported():
        return f"has {', '.join(settings)}, which the direct exporter does not implement"
    # Released runs took optimum for such a masked model, and the route is in its fingerprint.
    has_only_bin = objective == "masked" and not checkpoint.has_safetensors()
    return "has no model.safetensors" if has_only_bin else None


def refuse_for_any_route(checkpoint: Checkpoint) -> None:
    name, stated = checkpoint.name, checkpoint.stated_config
    kind, hint = stated["model_type"], "docs/models.md lists the models that run."
    if any(map(_RECURRENT.search, [kind, *stated])):
        raise FastclozeError(
            f"{name} is of type {kind!r}, whose recurrent layers loop over the tokens. Tracing "
            f"would fix that loop at one length, so it cannot be exported. {hint}"
        )
    if any((stated.get(key) or 0) > 1 for key in _EXPERTS if isinstance(stated.get(key), int)):
        raise FastclozeError(
            f"{name} is a mixture of experts. Tracing would fix which experts run, so it cannot "
            f"be exported. {hint}"
        )
    if stated.get("text_config") and kind not in ARCHITECTURES:
        raise FastclozeError(
            f"{name} is of type {kind!r}, which takes more than text. Save its language model "
            "alone with save_pretrained, and give that folder."
        )
    if stated.get("is_encoder_decoder"):
        raise FastclozeError(f"{name} is an encoder-decoder of type {kind!r}. {hint}")
    if stated.get("quantization_config"):
        raise FastclozeError(f"{name} has a quantization_config. Use its unquantized weights.")
    if checkpoint.needs_own_code and not checkpoint.trust_remote_code:
        raise FastclozeError(
            f"{name} comes with its own code (auto_map), which would run on this machine. Read it, "
            f"pin it with {option('revision')}, and add {option('trust_remote_code', True)}."
        )
    if "vocab_size" not in checkpoint.config:
        raise FastclozeError(f"{name} is of type {kind!r}, which is no language model. {hint}")
    # Any other sentence encoder lacks some of its head's weights, and is refused for that.
    is_tied = checkpoint.config.get("tie_word_embeddings", True)
    if checkpoint.objective == "causal" and is_tied and checkpoint.is_sentence_encoder():
        raise FastclozeError(
            f"{name} is a sentence encoder, as its modules.json says, so it has no trained "
            "language-model head. Use the pretrained model that it was made from."
        )


def require_precisions(model: str, names: Iterable[str], architecture: Architecture | None) -> None:
    """Refuse a precision that a model cannot run in. None stands for one yet to be traced."""
    for precision in map(PRECISIONS.__getitem__, names):
        if architecture and architecture.is_hand_built:
            if precision.backend == "openvino_cpu" and (fault := architecture.fault_on_openvino):
                raise FastclozeError(
                    f"{option('precision', precision.name)} is not for {model}: {fault}. Use "
                    f"{option('precision', 'int16')}, or {option('precision', 'fp32')}."
                )
        elif not precision.is_for_gpus:
            raise FastclozeError(
                f"{model} is traced with optimum, but {precision.name} needs the direct route, "
                f"which covers the model types {', '.join(ARCHITECTURES)}. Use "
                f"{option('precision', 'fp32')}."
            )
