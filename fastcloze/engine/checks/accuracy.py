"""Measure how far a reduced precision moves one model's scores, on text that ships with us."""

import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cached_property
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
from fastcloze.models.weights import PrecisionError
from fastcloze.runtime.device import cpu_flags
from fastcloze.runtime.network import Network
from fastcloze.runtime.runner import Runner
from fastcloze.version import __version__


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
        self._key = (
            __version__,
            bundle.fingerprint,
            bundle.special.before,  # A release may correct it, and keep the fingerprint.
            self._text,
            [field.name for field in fields(Error)],
        )

    @cached_property
    def reference(self) -> list[float]:
        """The log probabilities in fp32 on the CPU."""
        if self.is_stored:
            return [p for _, found in read_probes(self._stored) for p in found["log_prob"].tolist()]
        return _cached(self._key, lambda: self._log_probs(self._exact()).tolist())

    def error(self, network: Network) -> Error | None:
        """None if the model knows none of the words."""

        def measure() -> dict[str, float] | None:
            if not self.reference:
                return None
            bits = np.abs(self._log_probs(network) - self.reference) * BITS_PER_NAT
            return asdict(Error(float(bits.mean()), float(bits.max()), len(bits)))

        setup = network.setup
        if setup.device.is_reference:  # On a GPU it takes no time, and cards differ.
            made = network.weights.checksum, setup.precision.name, sorted(cpu_flags())
            code = library_name(), kernels.instruction_set()
            found = _cached((self._key, made, code), measure)
        else:
            found = measure()
        return Error(**found) if found else None

    def _log_probs(self, network: Network) -> np.ndarray:
        """Score every token for a causal model, which costs no more than scoring one word."""
        encoder, task = self._encoder, Score(surprisal_only=True)
        runner = Runner(network, task.outputs(encoder.sizes), None)
        if encoder.objective == "causal":
            batches = held_out_batches(encoder.tokenizer, encoder.special, encoder.sizes)
            batches = [b for b, _ in read_probes(self._stored)] if self.is_stored else batches
            return np.concatenate([runner.run_batch(b)["log_prob"] for b in batches], dtype=float)
        rows = [re.split(r"[\[\]]", line) for line in self._text.splitlines()]
        contexts = [f"{before}___{after}" for before, _, after in rows]
        table = pa.table({"context": contexts, "target": [word for _, word, _ in rows]})
        plans = (output.bucket() for output in task.slices(table, self._encoder))
        found = [runner.run(plan, lambda share: None)["log_prob"] for plan in plans]
        return np.concatenate(found).astype(np.float64)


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
    if not (error := text.error(network)):
        return None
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


def _cached(key: object, compute: Callable[[], Any]) -> Any:
    path = cache_folder() / "accuracy" / f"{text_checksum(key)}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    keep_cached(path, json.dumps(value).encode())
    return value
