"""Measure how far a reduced precision moves one model's scores, on text that ships with us."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from fastcloze import kernels
from fastcloze.errors import Option, log
from fastcloze.files import cached
from fastcloze.kernels.build import library_name
from fastcloze.models.batch import BITS_PER_NAT, Batch, Outputs
from fastcloze.models.bundles.bundle import HELD_OUT_SCORES, Bundle
from fastcloze.models.precisions import DEFAULT_INT16, Precision
from fastcloze.models.weights import PrecisionError, Weights
from fastcloze.runtime.device import cpu_flags
from fastcloze.runtime.network import Network
from fastcloze.runtime.runner import Runner
from fastcloze.runtime.self_check.probes import HELD_OUT, held_out_batches, read_probes
from fastcloze.version import __version__

Lens = tuple[int, ...]
References = dict[Lens, list[list[float]]]

_MAX_HALF_BYTES = 4 << 30


@dataclass(frozen=True)
class Error:
    """The absolute difference from fp32 on the CPU, over the tokens that were scored."""

    mean_bits: float
    max_bits: float
    n_tokens: int

    def is_within(self, precision: Precision) -> bool:
        """NaN is within no limit."""
        is_mean_within = self.mean_bits <= precision.max_mean_error_bits
        return is_mean_within and self.max_bits <= precision.max_error_bits


class HeldOutText:
    """The held-out sentences for one model. What is measured on them is kept in the cache."""

    def __init__(self, bundle: Bundle, exact: Callable[[], Network] | None) -> None:
        """`exact` opens the model in fp32, if its weights can be had."""
        self._bundle, self._exact, self._model_name = bundle, exact, bundle.model
        self._text, self._stored = HELD_OUT.read_text("utf-8"), bundle.folder / HELD_OUT_SCORES
        self._is_stored = HELD_OUT_SCORES in bundle.checksums  # If so, no fp32 weights are needed.
        self.references: References = {}  # A worker is sent these.
        self._key = (
            __version__,
            bundle.fingerprint,
            bundle.special.before,  # The fingerprint does not tell the start token.
            self._text,
            [field.name for field in fields(Error)],
        )

    def can_measure(self, weights: Weights, lens: Lens = ()) -> bool:
        """For a lens, a large fp16 model would first have to be converted, and run on the CPU."""
        if lens in self.references or (self._is_stored and not lens):
            return True
        is_half = weights.float_type != np.float32
        return bool(self._exact) and not (lens and is_half and weights.n_bytes > _MAX_HALF_BYTES)

    def reference(self, lens: Lens = ()) -> list[list[float]]:
        """Give the log probabilities in fp32 on the CPU, from the top layer or from a lens's."""
        if lens not in self.references and self._is_stored and not lens:
            scores = [found["log_prob"][:, None] for _, found in read_probes(self._stored)]
            self.references[lens] = np.concatenate(scores).tolist()
        if lens not in self.references and (exact := self._exact):
            key = self._key, lens
            self.references[lens] = _cached(key, lambda: self._log_probs(exact(), lens).tolist())
        return self.references[lens]

    def measure(self, network: Network, level: int) -> Error | None:
        """Log a reduced precision's error at that level, or refuse one that is over its limit."""
        precision = network.setup.precision
        if not self.can_measure(network.weights):
            log.warning(f"The bundle has no fp32 weights to measure {precision.name}'s error by.")
            return None
        if not (errors := self._errors(network)):
            if precision == DEFAULT_INT16:
                raise PrecisionError(
                    f"int16's error cannot be measured for {self._model_name}, which knows no "
                    "word of the English test sentences.",
                    f"Use {Option('precision', 'fp32')}.",
                )
            return None
        (error,) = errors
        finding = (
            f"{precision.name} moves the scores of {self._model_name} by {error.mean_bits:.2g} bit "
            f"on average in short English test sentences, where the largest of {error.n_tokens:,} "
            f"changes was {error.max_bits:.2g}"
        )
        if not error.is_within(precision):
            raise PrecisionError(
                f"{finding}, which is over {_limit(precision)}.",
                f"Use {Option('precision', 'fp32')}. {Option('self_check', False)} would accept "
                "the error, as a run that was begun in this precision needs.",
            )
        log.log(level, f"{finding}.")
        return error

    def measure_lens(self, network: Network, lens: Lens) -> dict[int, Error]:
        """Measure each layer's error, since the head was tuned for the top layer's values."""
        precision = network.setup.precision
        if not self.can_measure(network.weights, lens):
            log.warning(
                f"The error of {Option('lens')} in {precision.name} is not measured for this "
                "model, because fp32 weights are lacking or too large. It may be well above the "
                f"top layer's. Compare some rows with {Option('precision', 'fp32')}."
            )
            return {}
        errors = dict(zip(lens, self._errors(network, lens), strict=False))
        if poor := {layer: e for layer, e in errors.items() if not e.is_within(precision)}:
            found = ", ".join(
                f"layer {layer} by {e.mean_bits:.2g} (largest {e.max_bits:.2g})"
                for layer, e in poor.items()
            )
            raise PrecisionError(
                f"In short English test sentences, {precision.name} moves the lens's scores of "
                f"{self._model_name} by more than {_limit(precision)}: {found}.",
                f"Leave those layers out of {Option('lens')}, or use "
                f"{Option('precision', 'fp32')}.",
            )
        if errors:
            worst = max(errors, key=lambda layer: errors[layer].mean_bits)
            log.info(
                f"{precision.name} moves the lens's scores by up to {errors[worst].mean_bits:.2g} "
                f"bit on average, at layer {worst}."
            )
        return errors

    def _errors(self, network: Network, lens: Lens = ()) -> list[Error]:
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

    @cached_property
    def _batches(self) -> list[Batch]:
        if self._is_stored:
            return [batch for batch, _ in read_probes(self._stored)]
        return held_out_batches(*self._bundle.vocabulary())

    def _log_probs(self, network: Network, lens: Lens) -> np.ndarray:
        """Return the log probabilities of the held-out tokens, as [tokens, layers]."""
        runner = Runner(network, Outputs(log_prob=True, lens=lens), None)
        results = map(runner.run_batch, self._batches)
        scores = [each["lens"] if lens else each["log_prob"][:, None] for each in results]
        return np.concatenate(scores or [np.zeros((0, 1))], dtype=np.float64)


def require_within_when_tempered(error: Error, precision: Precision, temperature: float) -> None:
    """The logits are divided by the temperature, and so is their error."""
    mean, largest = error.mean_bits / temperature, error.max_bits / temperature
    if not Error(mean, largest, error.n_tokens).is_within(precision):
        raise PrecisionError(
            f"A temperature of {temperature:g} magnifies {precision.name}'s error to about "
            f"{mean:.2g} bit (largest {largest:.2g}), which is over {_limit(precision)}.",
            f"Use {Option('precision', 'fp32')}.",
        )


def _limit(precision: Precision) -> str:
    mean, largest = precision.max_mean_error_bits, precision.max_error_bits
    return f"the limit of {mean} bit on average" + (
        f" or {largest} at most" if largest < math.inf else ""
    )


def _cached(key: object, compute: Callable[[], Any]) -> Any:
    return json.loads(cached("accuracy", key, lambda: json.dumps(compute()).encode()))
