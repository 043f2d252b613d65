"""Test every output of the GPU's fused head against float64, on logits that the device has made."""

import numpy as np

from fastcloze.kernels.cuda import KernelError
from fastcloze.models.head import FusedHead
from fastcloze.runtime.backends import OutOfMemoryError, Session, cause_of

_TARGETS_BY_ROW = [1, 2, 20, 1, 9, 1]  # The kernel ranks the first apart, and then 8 at a time.
_POWERS = np.geomspace(0.1, 2, 9, dtype=np.float32)
_TOLERANCE = 1e-3  # In nats. The kernel and float64 start from the same rounded logits.


def require_sound_kernel(graph: FusedHead, session: Session) -> None:
    """Raise a KernelError that says what the fused head gets wrong, if anything."""
    model, random = graph.architecture, np.random.default_rng(0)
    size, n_rows = model.sizes.vocabulary, len(_TARGETS_BY_ROW)
    # A causal model's rows then go from nearly flat, where fp16 logits tie, to nearly certain.
    features = random.normal(size=(n_rows, model.sizes.hidden)).T * np.geomspace(0.02, 4, n_rows)
    row = np.repeat(np.arange(n_rows), _TARGETS_BY_ROW)
    targets = np.append([0, size - 1], random.integers(size, size=len(row) - 2))
    classes = random.random((2, model.n_logits))
    feed = {"features": features.T.astype(np.float32, "C"), "rows": np.arange(n_rows)}
    feed |= {"first_targets": np.cumsum([0, *_TARGETS_BY_ROW]), "targets": targets}
    feed |= {"token_classes": classes, "is_ranked": np.array([1]), "powers": _POWERS}
    try:
        found = session.run(feed)
        logits = found["bare_logits"].numpy()[:, :size].astype(np.float64)
    except OutOfMemoryError:
        raise
    except Exception as error:
        raise KernelError(cause_of(error)) from error

    if cap := model.logit_cap:
        logits = cap * np.tanh(logits / cap)
    if model.decoder_bias:
        logits += graph.weights.read(model.decoder_bias)[:size]
    with np.errstate(all="ignore"):
        log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        probs, top = np.exp(log_probs), log_probs.max(axis=1, keepdims=True)
        scores, top_ids = log_probs[row, targets], found["top_ids"]
        at_top = np.take_along_axis(log_probs, top_ids.clip(0, size - 1), axis=1)
        above = log_probs[row] - scores[:, None]  # Rounding may swap near ties.
        least, most = (above > _TOLERANCE).sum(axis=1), (above > -_TOLERANCE).sum(axis=1) - 1
        log_sums = np.logaddexp.reduce(log_probs[..., None] * _POWERS, axis=1)
        errors = {
            "tempered": found["tempered"] - (scores[:, None] * _POWERS - log_sums[row]),
            "log_prob": found["log_prob"] - scores,
            "entropy": found["entropy"] + (probs * log_probs).sum(axis=1, where=probs > 0),
            "class_probs": found["class_probs"] - probs @ classes[:, :size].T,
            "top_log_probs": found["top_log_probs"] - top,
            "top_ids": np.where((top_ids >= 0) & (top_ids < size), at_top - top, np.inf),
            "n_above": found["n_above"] - found["n_above"].clip(least, most),
        }
    wrong = [name for name, error in errors.items() if not (np.abs(error) <= _TOLERANCE).all()]
    if wrong:
        raise KernelError(f"it failed the self-check on {', '.join(wrong)}")
