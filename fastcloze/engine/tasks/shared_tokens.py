"""The measure of CrowS-Pairs, for `choose --shared-tokens`."""

from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.running_text import Covering
from fastcloze.ragged import expand
from fastcloze.text.status import Status, flag
from fastcloze.text.tokens import Encoder, Tokens

_START, _END = -1, -2  # CrowS-Pairs aligns two texts with their start and end tokens.


@dataclass(frozen=True)
class SharedTokens(PerText):
    """Score only the tokens that two texts share, as CrowS-Pairs does (Nangia et al., 2020).

    Texts 0 and 1 are a pair, and so on. Each shared token is a span, and so is masked alone.
    """

    def narrowed(self, encoder: Encoder, tokens: Tokens, covering: Covering) -> Covering:
        spans, row, status = covering
        is_long = np.diff(tokens.offsets) - tokens.n_skipped > encoder.capacity
        status = flag(status, is_long, Status.TOO_LONG)
        status = np.where(status == Status.OK, status.reshape(-1, 2)[:, ::-1].ravel(), status)
        is_shared = np.zeros(len(tokens.ids), bool)
        for pair in np.flatnonzero(status[::2] == Status.OK):
            a, b = (
                slice(tokens.firsts[n], tokens.offsets[n + 1]) for n in (2 * pair, 2 * pair + 1)
            )
            is_shared[a], is_shared[b] = _matched(tokens.ids[a], tokens.ids[b])
        span, step = expand(spans.count)
        token = spans.first[span] + step
        span, token = span[is_shared[token]], token[is_shared[token]]
        alone = tokens.spans(row[span], token, np.ones_like(token))
        has_none = np.bincount(row[span], minlength=len(status)) == 0
        return alone, row[span], flag(status, has_none, Status.NO_SHARED_TOKENS)


def _matched(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each text, a mask of the tokens that align with the other text's."""
    a, b = ([_START, *ids.tolist(), _END] for ids in (first, second))
    in_a, in_b = np.zeros(len(a), bool), np.zeros(len(b), bool)
    for at_a, at_b, size in SequenceMatcher(None, a, b).get_matching_blocks():
        in_a[at_a : at_a + size] = in_b[at_b : at_b + size] = True
    return in_a[1:-1], in_b[1:-1]
