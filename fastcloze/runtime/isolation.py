"""Keep a token that overflows in a causal model from spoiling those that do not attend to it.

Attention multiplies a hidden token's value by 0, and 0 times NaN is NaN. Fused kernels leave no way
around that. So readouts that are not finite run again, with only the tokens that they can see.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastcloze.models.batch import Batch, Results

_LENGTH_MULTIPLE = 8  # As `pack_trees` pads.


def rerun_non_finite(batch: Batch, results: Results, run: Callable[[Batch], Results]) -> None:
    """Replace each non-finite readout in `results` with the one that its own text gives."""
    if not len(bad := np.flatnonzero(_is_non_finite(results))):
        return
    sequence = batch.token_index[bad] // batch.ids.shape[1]
    for readouts in np.split(bad, np.flatnonzero(np.diff(sequence)) + 1):
        _Sequence(batch, readouts[0], results, run).mend(readouts)


def _is_non_finite(results: Results) -> np.ndarray:
    """A NaN from attention reaches every channel of the deepest layer, which comes last."""
    lasts = [values if values.ndim == 1 else values[:, -1] for values in results.values()]
    return np.logical_or.reduce([~np.isfinite(values) for values in lasts])


class _Sequence:
    """One sequence of a batch, plain or a tree. Token i sees token j if j <= i < ends[j]."""

    def __init__(
        self, batch: Batch, readout: int, results: Results, run: Callable[[Batch], Results]
    ) -> None:
        self._batch, self._results, self._run = batch, results, run
        length = batch.ids.shape[1]
        row = batch.token_index[readout] // length
        self._ids, self._token = batch.ids[row], batch.token_index - row * length
        self._positions, self._ends = np.arange(length), np.full(length, length)
        if "ends" in batch.per_token:
            self._positions, self._ends = (batch.per_token[n][row] for n in ("positions", "ends"))
        self._is_lost = np.zeros(length, bool)  # It sees a token that spoils all that follows.

    def mend(self, readouts: np.ndarray) -> None:
        """Halve the readouts until they are finite, or are those of one token."""
        if not len(readouts := readouts[~self._is_lost[self._token[readouts]]]):
            return
        tokens = self._token[readouts]
        found = self._run(self._only_what_is_seen(tokens, self._batch.target[readouts]))
        for name, values in found.items():
            self._results[name][readouts] = values
        is_bad = _is_non_finite(found)
        if tokens[0] != tokens[-1]:
            is_early = tokens <= (tokens[0] + tokens[-1]) // 2
            self.mend(readouts[is_bad & is_early])
            self.mend(readouts[is_bad & ~is_early])
        elif is_bad.any() and self._spoils_what_follows(token := tokens[0]):
            self._is_lost[token : self._ends[token]] = True

    def _spoils_what_follows(self, token: int) -> bool:
        """Read the padding after a token. One that overflows in the last layer spoils nothing."""
        if self._ends[token] == token + 1:
            return False
        path = self._only_what_is_seen(np.array([token]), np.zeros(1, np.int64), n_spare=1)
        return bool(_is_non_finite(self._run(replace(path, token_index=path.token_index + 1)))[0])

    def _only_what_is_seen(self, tokens: np.ndarray, target: np.ndarray, n_spare: int = 0) -> Batch:
        """Return a batch that reads these tokens, and holds no token that none of them sees."""
        every = np.arange(tokens[-1] + 1)
        kept = every[tokens[np.searchsorted(tokens, every)] < self._ends[every]]
        size = len(kept) + n_spare
        steps = np.arange(min(size + -size % _LENGTH_MULTIPLE, len(self._ids)))
        index = np.append(kept, np.zeros(len(steps) - len(kept), int))  # Padding repeats the root.
        per_token = {}
        if self._positions[kept[-1]] != len(kept) - 1:  # It still has branches.
            ends = np.where(steps < size, np.searchsorted(kept, self._ends[index]), steps + 1)
            per_token = {"positions": self._positions[index], "ends": ends}
        return replace(
            self._batch,
            ids=self._ids[index][None],
            token_index=np.searchsorted(kept, tokens),
            width=np.ones_like(tokens),
            target=target,
            per_token={name: each[None].astype(np.int32) for name, each in per_token.items()},
        )
