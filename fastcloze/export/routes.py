"""Decide from its config whether a checkpoint is exported directly, by optimum, or not at all."""

import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.export.accounting import WEIGHT_SUFFIXES
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.models.architectures import ARCHITECTURES
from fastcloze.models.architectures.base import Architecture, Direct, Sizes
from fastcloze.models.architectures.causal import CausalLM
from fastcloze.models.architectures.traced import MAX_TRACED_TOKENS, TracedSizes, stated_limit
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.options import Route
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.cgroups import total_memory

# A model's type, or a key of its config, that shows layers which loop over the tokens.
_RECURRENT = re.compile("mamba|rwkv|xlstm|recurrent_gemma|^ssm_|^state_size$|^linear_conv_kernel")
_EXPERTS = "num_local_experts", "num_experts", "n_routed_experts"
_LACKING = "the direct exporter does not implement"
_GB = 1e9
_OTHER_BYTES = _GB  # Python, the tokenizer and a batch.
_TRACING_COPIES = 3  # PyTorch's, the traced graph's and ONNX Runtime's.


def direct_architecture(checkpoint: Checkpoint, route: Route) -> Direct | None:
    """Give None if the checkpoint is to go through optimum, and can."""
    obstacle = "is to take that route" if route == "optimum" else _obstacle(checkpoint)
    if obstacle is None:
        return ARCHITECTURES[checkpoint.config["model_type"]](checkpoint.config)
    if route == "direct":
        raise FastclozeError(
            f"{checkpoint.name} {obstacle}.", f"Drop {Option('route', 'direct')} to use optimum."
        )
    if not all(map(find_spec, ["torch", "optimum"])):
        raise FastclozeError(
            f"{checkpoint.name} {obstacle}, so it needs optimum.",
            'In the fastcloze checkout, run: pip install ".[optimum]". It is needed only for the '
            "export.",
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
        return f"is a {objective} model of type {kind!r}, which {_LACKING}"
    if settings := ARCHITECTURES[kind](checkpoint.config).unsupported():
        return f"has {', '.join(settings)}, which {_LACKING}"
    # The route is part of a model's fingerprint, by which stored studies find their scores.
    has_only_bin = objective == "masked" and not checkpoint.has_safetensors()
    return "has no model.safetensors" if has_only_bin else None


def refuse_for_any_route(checkpoint: Checkpoint) -> None:
    name, stated = checkpoint.name, checkpoint.stated_config
    kind, hint = stated["model_type"], "docs/models.md lists the models that run."
    if any(map(_RECURRENT.search, [kind, *stated])):
        raise FastclozeError(
            f"{name} is of type {kind!r}, whose recurrent layers loop over the tokens. Tracing "
            "would fix that loop at one length, so it cannot be exported.",
            hint,
        )
    if any((stated.get(key) or 0) > 1 for key in _EXPERTS if isinstance(stated.get(key), int)):
        raise FastclozeError(
            f"{name} is a mixture of experts. Tracing would fix which experts run, so it cannot "
            "be exported.",
            hint,
        )
    if stated.get("text_config") and kind not in ARCHITECTURES:
        raise FastclozeError(
            f"{name} is of type {kind!r}, which takes more than text.",
            "Save its language model alone with save_pretrained, and give that folder.",
        )
    if stated.get("is_encoder_decoder"):
        raise FastclozeError(f"{name} is an encoder-decoder of type {kind!r}.", hint)
    if stated.get("quantization_config"):
        raise FastclozeError(f"{name} has a quantization_config.", "Use its unquantized weights.")
    if checkpoint.needs_own_code and not checkpoint.trust_remote_code:
        raise FastclozeError(
            f"{name} comes with its own code (auto_map), which would run on this machine.",
            f"Read it, pin it with {Option('revision')}, and add "
            f"{Option('trust_remote_code', True)}.",
        )
    if "vocab_size" not in checkpoint.config:
        raise FastclozeError(f"{name} is of type {kind!r}, which is no language model.", hint)
    # Any other sentence encoder lacks some of its head's weights, and is refused for that.
    is_tied = checkpoint.config.get("tie_word_embeddings", True)
    if checkpoint.objective == "causal" and is_tied and checkpoint.is_sentence_encoder():
        raise FastclozeError(
            f"{name} is a sentence encoder, as its modules.json says, so it has no trained "
            "language-model head.",
            "Use the pretrained model that it was made from.",
        )


def require_precisions(model: str, names: Iterable[str], architecture: Architecture | None) -> None:
    """Refuse a precision that a model cannot run in. None stands for one yet to be traced."""
    for precision in map(PRECISIONS.__getitem__, names):
        if architecture and architecture.is_hand_built:
            if precision.backend == "openvino_cpu" and (fault := architecture.fault_on_openvino):
                raise OptionError(
                    Option("precision", precision.name),
                    f"is not for {model}: {fault}.",
                    f"Use {Option('precision', 'int16')}, or {Option('precision', 'fp32')}.",
                )
        elif not precision.is_for_gpus:
            raise FastclozeError(
                f"{model} is traced with optimum, but {precision.name} needs the direct route, "
                f"which covers the model types {', '.join(ARCHITECTURES)}.",
                f"Use {Option('precision', 'fp32')}.",
            )


def require_free_space(
    checkpoint: Checkpoint,
    direct: CausalLM | None,
    folder: Path,
    stored: Sequence[str],
    run: Setup | None,
) -> None:
    """Stop before the download if the weights to be `stored`, or their `run`, cannot fit."""
    config = checkpoint.config
    if direct:
        n_weights, sizes = direct.n_weights(), direct.sizes
        memory = 4 * max(sizes.vocabulary * sizes.hidden, n_weights // sizes.n_layers)
    else:
        from fastcloze.export.optimum_route import count_weights

        n_weights = count_weights(checkpoint)
        memory = 4 * _TRACING_COPIES * n_weights
    if run and run.device.gpu is None:  # The CPU has no fp16 matmuls, and upcasts such weights.
        in_memory = EXACT if run.precision.is_for_gpus else run.precision
        memory = max(memory, in_memory.weight_bytes * n_weights)
    # A causal model's int8 file holds the fp32 matrices too. Tracing writes a scratch copy.
    widths = [PRECISIONS[name].weight_bytes + 4 * PRECISIONS[name].is_calibrated for name in stored]
    needs = {folder: n_weights * (sum(widths) + (0 if direct else 2 * EXACT.weight_bytes))}
    if not checkpoint.is_local:
        is_half = "16" in str(config.get("dtype") or config.get("torch_dtype"))
        present = (p for p in checkpoint.folder.iterdir() if p.suffix in WEIGHT_SUFFIXES)
        download = n_weights * (2 if is_half else 4) - sum(p.stat().st_size for p in present)
        needs[checkpoint.folder] = max(download, 0)

    by_disk: Counter[int] = Counter()
    for place, n_bytes in needs.items():
        by_disk[place.stat().st_dev] += n_bytes
    place = min(needs, key=lambda p: shutil.disk_usage(p).free - by_disk[p.stat().st_dev])
    disk, free = by_disk[place.stat().st_dev], shutil.disk_usage(place).free
    if memory + _OTHER_BYTES > (total := total_memory()) or disk > free:
        hint = "Tracing needs that on any device: export it on a larger machine."
        if direct:
            hint = "A GPU run needs the least of both, and int8 the least memory on a CPU."
        raise FastclozeError(
            f"{checkpoint.name} has about {n_weights / _GB:.1f} billion weights, and needs about "
            f"{(memory + _OTHER_BYTES) / _GB:,.1f} GB of memory and {disk / _GB:,.1f} GB of disk. "
            f"This machine or job has {total / _GB:,.1f} GB of memory, and {free / _GB:,.1f} GB "
            f"are free in {place.parent}.",
            f"{hint} FASTCLOZE_CACHE and HF_HOME move the files to another disk.",
        )
