"""Export a checkpoint: fill a folder with its bundle."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fastcloze.errors import log
from fastcloze.export.accounting import adapter_warnings, refuse_unused_weights
from fastcloze.export.calibration import int8_tensors
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.export.routes import (
    choose_route,
    refuse_for_any_route,
    require_free_space,
    require_precisions,
)
from fastcloze.export.tokenizer import ValidatedTokenizer, validate_tokenizer
from fastcloze.files import checksum, sync, text_checksum
from fastcloze.models.architectures import traced
from fastcloze.models.architectures.base import EXTRAS, Architecture, Direct
from fastcloze.models.architectures.causal import CausalLM
from fastcloze.models.bundles.bundle import (
    HELD_OUT_SCORES,
    PROBES,
    TOKENIZER,
    Bundle,
    Vocabulary,
    write_manifest,
)
from fastcloze.models.bundles.warnings import BundleWarning, head_warnings
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.models.weights import Weights, weight_files, write_weights, write_with_exact_checksum
from fastcloze.options import Route
from fastcloze.progress import with_progress
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import count_cores
from fastcloze.runtime.self_check.probes import (
    exact_model,
    held_out_batches,
    probe_batches,
    write_probes,
)


def write_bundle(
    checkpoint: Checkpoint,
    folder: Path,
    precisions: Sequence[str],
    route: Route,
    run: Setup | None = None,
    *,
    stands_alone: bool = False,
) -> None:
    """Fill an empty folder. The manifest comes last, so an interrupted one is no bundle.

    `run` is the run that a cache entry is made for. Such an entry of a masked or a traced model
    holds fp32 weights, whatever the `precisions`, because they are made first anyway.
    """
    refuse_for_any_route(checkpoint)
    # Before the route, which may advise installing optimum for a model that could never run.
    validated = validate_tokenizer(checkpoint, checkpoint.config["vocab_size"])
    tokenizer, special = validated.tokenizer, validated.special
    chosen = choose_route(checkpoint, route, stands_alone=stands_alone)
    direct = None if isinstance(chosen, str) else chosen
    causal = direct if isinstance(direct, CausalLM) else None
    wanted = [run.precision.name] if run else []
    insisted_on = wanted if run and not run.precision.fallback else []
    require_precisions(checkpoint.name, [*precisions, *insisted_on], direct)
    if checkpoint.objective == "causal":
        to_store = {*precisions, *(PRECISIONS[name].weights for name in wanted)}
        require_free_space(checkpoint, causal or str(chosen), folder, list(to_store), run)
    tokenizer.save(str(folder / TOKENIZER), pretty=False)
    n_threads = run.n_threads if run else count_cores()
    architecture: Architecture
    if causal and EXACT.name not in precisions:
        (precision,), architecture = precisions, causal
        exact_checksum = _write_without_fp32(
            checkpoint, causal, validated, folder, precision, n_threads
        )
    else:
        precisions = [EXACT.name] if run else precisions
        write = partial(
            _write_by_fp32, checkpoint, direct, validated, folder, precisions, n_threads
        )
        if chosen == "transformers":
            architecture, exact_checksum = _in_pytorch(checkpoint, validated, folder, n_threads)
        elif direct or stands_alone or route != "auto":
            architecture, exact_checksum = write()
        else:
            from fastcloze.export.with_pytorch import MismatchError

            try:
                architecture, exact_checksum = write()
            except MismatchError as error:
                log.info(f"{error.cause} It is tried in PyTorch instead.")
                architecture, exact_checksum = _in_pytorch(checkpoint, validated, folder, n_threads)
    names = sorted(path.name for path in folder.iterdir() if path.suffix != ".bin")
    for name in names:
        sync(folder / name)

    # A tokenizer's file differs between versions of transformers, so its behaviour stands for it.
    vocabulary = sorted(tokenizer.get_vocab().items())
    sample = tokenizer.encode("Éa's B_1, 東京").ids
    settings = *architecture.identity(), *validated.named_start_and_ends
    corrected = [validated.differing_ids] if validated.differing_ids else []
    extras = direct.extras(checkpoint) if direct else {}
    refuse_unused_weights(checkpoint)
    warnings = validated.warnings + [
        BundleWarning("model", w) for w in adapter_warnings(checkpoint)
    ]
    if architecture.objective == "causal":
        warnings += head_warnings(checkpoint.name, checkpoint.config)
        extras |= {"exact_checksum": exact_checksum}
    bundle = Bundle(
        folder=folder,
        model=checkpoint.name,
        revision=checkpoint.revision,
        fingerprint=text_checksum(exact_checksum, settings, vocabulary, sample, *corrected),
        model_type=architecture.model_type,
        config=architecture.config | {"_name_or_path": "", EXTRAS: extras},
        special=special,
        precisions=list(precisions),
        warnings=warnings,
        checksums={name: checksum(folder / name) for name in names},
    )
    write_manifest(bundle)


def _in_pytorch(
    checkpoint: Checkpoint, validated: ValidatedTokenizer, folder: Path, n_threads: int
) -> tuple[Architecture, str]:
    from fastcloze.export.transformers_route import prepare

    for path in *weight_files(folder, EXACT.name), folder / traced.GRAPH:  # Of a failed trace.
        path.unlink(missing_ok=True)
    model = prepare(checkpoint, folder, validated.tokenizer, validated.special, n_threads)
    return model, model.checkpoint["checksum"]


def _write_without_fp32(
    checkpoint: Checkpoint,
    model: CausalLM,
    validated: ValidatedTokenizer,
    folder: Path,
    precision: str,
    n_threads: int,
) -> str:
    """Convert straight to a lower precision, and give the checksum that fp32 would have."""
    from fastcloze.export.layer_by_layer import exact_results

    tensors = with_progress(model.convert(checkpoint), model.sizes.n_layers)
    _, exact_checksum = write_with_exact_checksum(folder, precision, tensors)
    vocabulary = validated.tokenizer, validated.special, model.sizes
    checked, held_out = probe_batches(*vocabulary), held_out_batches(*vocabulary)
    results = exact_results(model, checkpoint, checked + held_out, len(checked), n_threads)
    write_probes(folder / PROBES, checked, results[: len(checked)])
    scores = ({"log_prob": found["log_prob"]} for found in results[len(checked) :])
    write_probes(folder / HELD_OUT_SCORES, held_out, scores)
    return exact_checksum


def _write_by_fp32(
    checkpoint: Checkpoint,
    direct: Direct | None,
    validated: ValidatedTokenizer,
    folder: Path,
    precisions: Sequence[str],
    n_threads: int,
) -> tuple[Architecture, str]:
    """Write the fp32 weights, make the others from them, and give the first ones' checksum."""
    tokenizer, special = validated.tokenizer, validated.special
    model: Architecture
    if direct:
        tensors = with_progress(direct.convert(checkpoint), direct.sizes.n_layers)
        model, fp32 = direct, write_weights(folder, EXACT.name, tensors)
    else:
        from fastcloze.export.optimum_route import export_traced

        model, fp32 = export_traced(checkpoint, folder, tokenizer, special.mask, n_threads)
    batches = probe_batches(tokenizer, special, model.sizes)
    write_probes(folder / PROBES, batches, map(exact_model(model, fp32, n_threads), batches))
    for precision in set(precisions) - {EXACT.name}:
        derive_weights(model, fp32, (tokenizer, special, model.sizes), folder, precision, n_threads)
    if EXACT.name not in precisions:
        for path in weight_files(folder, EXACT.name):
            path.unlink()
    return model, fp32.checksum


def derive_weights(
    model: Architecture,
    fp32: Weights,
    vocabulary: Vocabulary,
    folder: Path,
    precision: str,
    n_threads: int,
) -> Weights:
    """Write a precision's weights from those in fp32."""
    if PRECISIONS[precision].is_calibrated:
        tensors = int8_tensors(model, fp32, *vocabulary[:2], n_threads)
    else:
        tensors = fp32.tensors()
    return write_weights(folder, precision, with_progress(tensors, model.sizes.n_layers))
