"""Decide from its config whether a checkpoint is exported, and how, or runs in PyTorch."""

import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.export.accounting import WEIGHT_SUFFIXES
from fastcloze.export.checkpoint import (
    IN_THE_CHECKOUT,
    INSTALL_TORCH,
    Checkpoint,
    import_transformers,
)
from fastcloze.models.architectures import ARCHITECTURES
from fastcloze.models.architectures.base import Architecture, Direct, Sizes
from fastcloze.models.architectures.causal import CausalLM
from fastcloze.models.architectures.in_pytorch import token_limit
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


def choose_route(checkpoint: Checkpoint, route: Route, *, stands_alone: bool) -> Direct | str:
    """Return the direct route's architecture, or else "optimum" or "transformers".

    A bundle that `stands_alone` needs one of the first two.
    """
    name, untraceable = checkpoint.name, _untraceable(checkpoint)
    obstacle = untraceable or (
        "is to take that route" if route == "optimum" else _obstacle(checkpoint)
    )
    if obstacle is None:
        return ARCHITECTURES[checkpoint.config["model_type"]](checkpoint.config)
    must_export = stands_alone or route != "auto"
    if untraceable and must_export:
        raise FastclozeError(
            f"{name} {untraceable}, so it cannot be exported.",
            "It runs in PyTorch, with no bundle: give its name or its folder as the model.",
        )
    if route == "direct":
        raise FastclozeError(
            f"{name} {obstacle}.", f"Drop {Option('route', 'direct')} to use optimum."
        )
    if not untraceable and _has_optimum():
        log.info(f"{name} {obstacle}, so it goes through optimum.")
        return "optimum"
    if find_spec("torch") and not must_export:
        return "transformers"
    exporting = 'pip install ".[optimum]". It is needed only for the export'
    if must_export:
        raise FastclozeError(
            f"{name} {obstacle}, so it needs optimum.", f"{IN_THE_CHECKOUT} {exporting}."
        )
    faster = (
        ""
        if untraceable
        else f" For a faster route, which not every model takes, run: {exporting}."
    )
    raise FastclozeError(f"{name} {obstacle}, so it needs PyTorch.", INSTALL_TORCH + faster)


def _has_optimum() -> bool:
    return all(map(find_spec, ["torch", "optimum"])) and import_transformers().__version__ < "5"


def stated_sizes(checkpoint: Checkpoint) -> Sizes:
    """From the config alone. Off the direct route, only the vocabulary and length mean anything."""
    refuse_for_any_route(checkpoint)
    config, is_causal = checkpoint.config, checkpoint.objective == "causal"
    if known := ARCHITECTURES.get(config["model_type"]):
        return known(config).sizes
    max_tokens = token_limit(config, is_causal)
    if not _untraceable(checkpoint) and _has_optimum():
        max_tokens = min(stated_limit(config, is_causal), MAX_TRACED_TOKENS)
    return TracedSizes(1, 1, 1, 1, config["vocab_size"], max_tokens)


def _untraceable(checkpoint: Checkpoint) -> str | None:
    """Tracing would fix a loop at one length, or which experts run."""
    stated = checkpoint.stated_config
    if any(map(_RECURRENT.search, [kind := stated["model_type"], *stated])):
        return f"is of type {kind!r}, whose recurrent layers loop over the tokens"
    if any(stated[key] > 1 for key in _EXPERTS if isinstance(stated.get(key), int)):
        return "is a mixture of experts"
    if stated.get("text_config") and kind not in ARCHITECTURES:
        return f"is of type {kind!r}, which takes more than text"
    return None


def own_code_refusal(name: str) -> FastclozeError:
    return FastclozeError(
        f"{name} comes with its own code (auto_map), which would run on this machine.",
        f"Read it, pin it with {Option('revision')}, and add {Option('trust_remote_code', True)}.",
    )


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
    if stated.get("is_encoder_decoder"):
        raise FastclozeError(f"{name} is an encoder-decoder of type {kind!r}.", hint)
    if stated.get("quantization_config"):
        raise FastclozeError(f"{name} has a quantization_config.", "Use its unquantized weights.")
    if checkpoint.needs_own_code and not checkpoint.trust_remote_code:
        raise own_code_refusal(name)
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
    """Refuse a precision that a model cannot run in. None is off the direct route."""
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
                f"{model} is not on the direct route, which {precision.name} needs. That route "
                f"covers the model types {', '.join(ARCHITECTURES)}.",
                f"Use {Option('precision', 'fp32')}.",
            )


def require_free_space(
    checkpoint: Checkpoint,
    route: CausalLM | str,
    folder: Path,
    stored: Sequence[str],
    run: Setup | None,
) -> None:
    """Stop before the download if the weights to be `stored`, or their `run`, cannot fit."""
    config, direct = checkpoint.config, route if isinstance(route, CausalLM) else None
    if direct:
        n_weights, sizes = direct.n_weights(), direct.sizes
        memory = 4 * max(sizes.vocabulary * sizes.hidden, n_weights // sizes.n_layers)
    else:
        from fastcloze.export.with_pytorch import count_weights

        n_weights = count_weights(checkpoint)
        memory = 4 * (_TRACING_COPIES if route == "optimum" else 1) * n_weights
    if run and run.device.gpu is None:  # The CPU has no fp16 matmuls, and upcasts such weights.
        in_memory = EXACT if run.precision.is_for_gpus else run.precision
        memory = max(memory, in_memory.weight_bytes * n_weights)
    # A causal model's int8 file holds the fp32 matrices too. Tracing writes a scratch copy.
    widths = [PRECISIONS[name].weight_bytes + 4 * PRECISIONS[name].is_calibrated for name in stored]
    needs = {folder: n_weights * (sum(widths) + (0 if direct else 2 * EXACT.weight_bytes))}
    if route == "transformers":  # It runs from the checkpoint.
        needs[folder] = 0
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
        hint = "On any device, its first run loads it in fp32: use a larger machine."
        if route == "optimum":
            hint = "Tracing needs that once: export it on a larger machine, and copy the bundle."
        elif direct:
            hint = "A GPU run needs the least of both, and int8 the least memory on a CPU."
        raise FastclozeError(
            f"{checkpoint.name} has about {n_weights / _GB:.1f} billion weights, and needs about "
            f"{(memory + _OTHER_BYTES) / _GB:,.1f} GB of memory and {disk / _GB:,.1f} GB of disk. "
            f"This machine or job has {total / _GB:,.1f} GB of memory, and {free / _GB:,.1f} GB "
            f"are free in {place.parent}.",
            f"{hint} FASTCLOZE_CACHE and HF_HOME move the files to another disk.",
        )
