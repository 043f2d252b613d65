"""Measure how far a reduced precision moves one model's scores, on text that ships with us."""

import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa

from fastcloze import kernels
from fastcloze.bundles.bundle import HELD_OUT_SCORES, Bundle
from fastcloze.bundles.probes import HELD_OUT, held_out_batches, read_probes
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.tasks.score import Score
from fastcloze.engine.tasks.scoring import BITS_PER_NAT
from fastcloze.errors import log, option
from fastcloze.files import cache_folder, keep_cached, text_checksum
from fastcloze.kernels.build import library_name
from fastcloze.models.batch import Outputs
from fastcloze.models.weights import PrecisionError, Weights
from fastcloze.runtime.device import cpu_flags
from fastcloze.runtime.network import Network
from fastcloze.runtime.runner import Runner
from fastcloze.version import __version__

Lens = tuple[int, ...]

_MAX_HALF_BYTES = 4 << 30


@dataclass(frozen=True)
class Error:
    """The absolute difference from fp32 on the CPU, over the tokens that were scored."""

    mean_bits: float
    max_bits: float
    n_tokens: int


class HeldOutText:
    """The held-out sentences for one model. What is measured on them is kept in the cache."""

    def __init__(self, encoder: Encoder, bundle: Bundle, exact: Callable[[], Network]) -> None:
        self._encoder, self._exact, self.model_name = encoder, exact, bundle.model
        self._text, self._stored = HELD_OUT.read_text("utf-8"), bundle.folder / HELD_OUT_SCORES
        self.is_stored = HELD_OUT_SCORES in bundle.checksums  # If so, no fp32 weights are needed.
        self.references: dict[Lens, list[list[float]]] = {}  # A worker is sent these.
        self._key = (
            __version__,
            bundle.fingerprint,
            bundle.special.before,  # A release may correct it, and keep the fingerprint.
            self._text,
            [field.name for field in fields(Error)],
        )

    def reference(self, lens: Lens = ()) -> list[list[float]]:
        """Give the log probabilities in fp32 on the CPU, from the top layer or from a lens's."""
        if lens not in self.references:
            if self.is_stored and not lens:
                scores = (found["log_prob"][:, None] for _, found in read_probes(self._stored))
                self.references[lens] = np.concatenate(list(scores)).tolist()
            else:
                compute = lambda: self._log_probs(self._exact(), lens).tolist()  # noqa: E731
                self.references[lens] = _cached((self._key, lens), compute)
        return self.references[lens]

    def errors(self, network: Network, lens: Lens = ()) -> list[Error]:
        """Give the top layer's error, or each of a lens's. None has one if no word is known."""

        def measure() -> list[dict[str, Any]]:
            if not (reference := self.reference(lens)):
                return []
            bits = np.abs(self._log_probs(network, lens) - reference) * BITS_PER_NAT
            return [asdict(Error(float(b.mean()), float(b.max()), len(b))) for b in bits.T]

        setup = network.setup
        if not setup.device.is_reference:  # On a GPU it takes no time, and cards differ.
            return [Error(**error) for error in measure()]
        made = network.weights.checksum, setup.precision.name, sorted(cpu_flags())
        code = library_name(), kernels.instruction_set()
        return [Error(**error) for error in _cached((self._key, lens, made, code), measure)]

    def _log_probs(self, network: Network, lens: Lens) -> np.ndarray:
        """Give [tokens, layers]. A causal model scores every token, which costs no more than
        one."""
        encoder, task = self._encoder, Score(surprisal_only=True)
        runner = Runner(network, Outputs(log_prob=True, lens=lens), None)
        if encoder.objective == "causal":
            batches = held_out_batches(encoder.tokenizer, encoder.special, encoder.sizes)
            batches = [b for b, _ in read_probes(self._stored)] if self.is_stored else batches
            found = list(map(runner.run_batch, batches))
        else:
            rows = [re.split(r"[\[\]]", line) for line in self._text.splitlines()]
            contexts = [f"{before}___{after}" for before, _, after in rows]
            table = pa.table({"context": contexts, "target": [word for _, word, _ in rows]})
            slices = task.slices(table, self._encoder)
            found = [runner.run(output.bucket(), lambda share: None) for output in slices]
        scores = [each["lens"] if lens else each["log_prob"][:, None] for each in found]
        return np.concatenate(scores, dtype=np.float64)


def measure_error(
    text: HeldOutText, network: Network, *, has_fp32: bool, is_asked: bool, is_known: bool
) -> Error | None:
    """Measure a reduced precision's error, and refuse one that is over its limit.

    The error is shown unless it `is_known`, and as a warning if the precision `is_asked` for.
    """
    precision = network.setup.precision
    if not (has_fp32 or text.is_stored):
        log.warning(f"The bundle has no fp32 weights to measure {precision.name}'s error by.")
        return None
    if not (errors := text.errors(network)):
        return None
    (error,) = errors
    finding = (
        f"{precision.name} moves the scores of {text.model_name} by {error.mean_bits:.2g} bit on "
        f"average in short English test sentences, where the largest of {error.n_tokens:,} changes "
        f"was {error.max_bits:.2g}"
    )
    if not error.mean_bits <= precision.max_mean_error_bits:  # Written so that NaN fails too.
        raise PrecisionError(
            f"{finding}, and so the average is over the limit of {precision.max_mean_error_bits}. "
            f"Use {option('precision', 'fp32')}. {option('self_check', False)} would accept the "
            "error, as a run that was begun in this precision needs."
        )
    if not is_known:
        log.log(logging.WARNING if is_asked else logging.INFO, f"{finding}.")
    return error


def measure_lens_error(
    text: HeldOutText, network: Network, lens: Lens, *, has_fp32: bool
) -> dict[int, Error]:
    """Measure each layer's error, since the head sees other values there than it was tuned for."""
    precision = network.setup.precision
    if not (lens in text.references or can_measure_lens(network.weights, has_fp32=has_fp32)):
        log.warning(
            f"The error of {option('lens')} in {precision.name} is not measured for this model, "
            "because fp32 weights are lacking or too large. It may be well above the top layer's. "
            f"Compare some rows with {option('precision', 'fp32')}."
        )
        return {}
    errors = dict(zip(lens, text.errors(network, lens), strict=False))
    limit = precision.max_mean_error_bits
    if poor := [layer for layer, error in errors.items() if not error.mean_bits <= limit]:
        found = ", ".join(f"layer {layer} by {errors[layer].mean_bits:.2g}" for layer in poor)
        raise PrecisionError(
            f"In short English test sentences, {precision.name} moves the lens's scores of "
            f"{text.model_name} by more than the limit of {limit} bit on average: {found}. Leave "
            f"those layers out of {option('lens')}, or use {option('precision', 'fp32')}."
        )
    if errors:
        worst = max(errors, key=lambda layer: errors[layer].mean_bits)
        log.info(
            f"{precision.name} moves the lens's scores by up to {errors[worst].mean_bits:.2g} bit "
            f"on average, at layer {worst}."
        )
    return errors


def can_measure_lens(weights: Weights, *, has_fp32: bool) -> bool:
    """A large model that runs in fp16 would first have to be converted to fp32, and run on the
    CPU."""
    is_large = weights.float_type != np.float32 and weights.path.stat().st_size > _MAX_HALF_BYTES
    return has_fp32 and not is_large


def _cached(key: object, compute: Callable[[], Any]) -> Any:
    path = cache_folder() / "accuracy" / f"{text_checksum(key)}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    keep_cached(path, json.dumps(value).encode())
    return value
