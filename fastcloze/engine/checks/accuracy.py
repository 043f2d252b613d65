"""Measure how far a reduced precision moves one model's scores, on text that ships with us."""

import json
import re
from collections.abc import Callable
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
from fastcloze.files import cached
from fastcloze.kernels.build import library_name
from fastcloze.models.batch import Outputs
from fastcloze.models.weights import PrecisionError, Weights
from fastcloze.runtime.device import cpu_flags
from fastcloze.runtime.network import Network
from fastcloze.runtime.runner import Runner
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


class HeldOutText:
    """The held-out sentences for one model. What is measured on them is kept in the cache."""

    def __init__(
        self, encoder: Encoder, bundle: Bundle, exact: Callable[[], Network] | None
    ) -> None:
        """`exact` opens the model in fp32, if its weights can be had."""
        self._encoder, self._exact, self._model_name = encoder, exact, bundle.model
        self._text, self._stored = HELD_OUT.read_text("utf-8"), bundle.folder / HELD_OUT_SCORES
        self._is_stored = HELD_OUT_SCORES in bundle.checksums  # If so, no fp32 weights are needed.
        self.references: References = {}  # A worker is sent these.
        self._key = (
            __version__,
            bundle.fingerprint,
            bundle.special.before,  # A release may correct it, and keep the fingerprint.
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
            return None
        (error,) = errors
        finding = (
            f"{precision.name} moves the scores of {self._model_name} by {error.mean_bits:.2g} bit "
            f"on average in short English test sentences, where the largest of {error.n_tokens:,} "
            f"changes was {error.max_bits:.2g}"
        )
        if not error.mean_bits <= precision.max_mean_error_bits:  # Written so that NaN fails too.
            raise PrecisionError(
                f"{finding}, and so the average is over the limit of "
                f"{precision.max_mean_error_bits}. Use {option('precision', 'fp32')}. "
                f"{option('self_check', False)} would accept the error, as a run that was begun in "
                "this precision needs."
            )
        log.log(level, f"{finding}.")
        return error

    def measure_lens(self, network: Network, lens: Lens) -> dict[int, Error]:
        """Measure each layer's error, since the head was tuned for the top layer's values."""
        precision = network.setup.precision
        if not self.can_measure(network.weights, lens):
            log.warning(
                f"The error of {option('lens')} in {precision.name} is not measured for this "
                "model, because fp32 weights are lacking or too large. It may be well above the "
                f"top layer's. Compare some rows with {option('precision', 'fp32')}."
            )
            return {}
        errors = dict(zip(lens, self._errors(network, lens), strict=False))
        limit = precision.max_mean_error_bits
        if poor := [layer for layer, error in errors.items() if not error.mean_bits <= limit]:
            found = ", ".join(f"layer {layer} by {errors[layer].mean_bits:.2g}" for layer in poor)
            raise PrecisionError(
                f"In short English test sentences, {precision.name} moves the lens's scores of "
                f"{self._model_name} by more than the limit of {limit} bit on average: {found}. "
                f"Leave those layers out of {option('lens')}, or use {option('precision', 'fp32')}."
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

    def _log_probs(self, network: Network, lens: Lens) -> np.ndarray:
        """Give [tokens, layers]. A causal model scores every token, at the cost of one."""
        encoder, task = self._encoder, Score(surprisal_only=True)
        runner = Runner(network, Outputs(log_prob=True, lens=lens), None)
        if encoder.objective == "causal":
            batches = held_out_batches(encoder.tokenizer, encoder.special, encoder.sizes)
            batches = [b for b, _ in read_probes(self._stored)] if self._is_stored else batches
            found = list(map(runner.run_batch, batches))
        else:
            rows = [re.split(r"[\[\]]", line) for line in self._text.splitlines()]
            contexts = [f"{before}___{after}" for before, _, after in rows]
            table = pa.table({"context": contexts, "target": [word for _, word, _ in rows]})
            slices = task.slices(table, self._encoder)
            found = [runner.run(output.bucket(), lambda share: None) for output in slices]
        scores = [each["lens"] if lens else each["log_prob"][:, None] for each in found]
        return np.concatenate(scores, dtype=np.float64)


def _cached(key: object, compute: Callable[[], Any]) -> Any:
    return json.loads(cached("accuracy", key, lambda: json.dumps(compute()).encode()))
