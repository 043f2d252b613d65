"""Compare a device's results on the probes with those that the bundle stores."""

import math
from collections.abc import Callable

import numpy as np

from fastcloze.errors import Option
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.models.weights import PrecisionError
from fastcloze.runtime.backends import Setup


def require_same_results(
    probes: list[tuple[Batch, Results]],
    setup: Setup,
    outputs: Outputs,
    run: Callable[[list[Batch]], list[Results]],
) -> None:
    precision, probes = setup.precision, probes * setup.device.self_check_rounds
    for found, (_, expected) in zip(run([batch for batch, _ in probes]), probes, strict=True):
        fault = _score_fault(found, expected, precision.tolerance_bits)
        if fault := fault or _vector_fault(found, expected, outputs, precision.min_cosine):
            hints = list(map(str, setup.device.hints))
            if not precision.is_exact:
                hints.insert(0, str(Option("precision", "fp32")))
            raise PrecisionError(
                f"{precision.name} on {setup.device} failed the self-check: {fault}. Its numbers "
                "cannot be trusted.",
                f"Try {', or '.join(hints)}. {Option('self_check', False)} skips the check, and "
                "the shards then say so.",
            )


def _score_fault(found: Results, expected: Results, tolerance_bits: float) -> str | None:
    for name in "log_prob", "entropy", "top_log_probs":
        if name in found:
            first = found[name].reshape(len(found[name]), -1)[:, 0]
            error_bits = np.abs(first - expected[name].ravel()).max() / math.log(2)
            if not error_bits <= tolerance_bits:  # Written so that NaN fails too.
                return (
                    f"{name} is {error_bits:.3g} bits from fp32 on the CPU (limit {tolerance_bits})"
                )
    if not (np.abs(found.get("class_probs", np.ones(1)) - 1) < 0.001).all():
        return "probabilities do not add up to 1"
    if "n_above" in found:
        # Near ties may swap, so ranks need only be as close as the scores' tolerance implies.
        slack = (5 + expected["n_above"]) * max(4**tolerance_bits - 1, 0.5)
        if not (np.abs(found["n_above"] - expected["n_above"]) <= slack).all():
            return "ranks differ from those of fp32 on the CPU"
    return None


def _vector_fault(
    found: Results, expected: Results, outputs: Outputs, min_cosine: float
) -> str | None:
    vectors = {f"layer_{n}": expected[f"layer_{n}"] for n in outputs.layers}
    if outputs.combine:
        layers = list(vectors.values())
        is_concat = outputs.combine == "concat"
        vectors = {"vector": np.hstack(layers) if is_concat else np.sum(layers, axis=0)}
    for name, right in vectors.items():
        norms = np.linalg.norm(found[name], axis=1) * np.linalg.norm(right, axis=1)
        cosine = ((found[name] * right).sum(axis=1) / np.maximum(norms, 1e-30)).min()
        if not cosine >= min_cosine:
            return f"{name} has a cosine of {cosine:.4f} with fp32 on the CPU (limit {min_cosine})"
    return None
