"""What goes into a model and what comes out, whichever back end runs it.

Every request is a set of *readouts*. A readout is a run of tokens in one sequence: its vector is
their mean, and its score is that of a target token at the first of them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fastcloze.options import Combine

BITS_PER_NAT = 1 / math.log(2)
Results = dict[str, np.ndarray]  # By output name, each with one row for each readout.

_MASKED = -1e9


@dataclass(frozen=True)
class Outputs:
    """What the model gives for each readout."""

    log_prob: bool = False
    top_k: int = 0  # Above 0: also the rank, the entropy and the most probable tokens.
    layers: tuple[int, ...] = ()
    combine: Combine | None = None
    boundaries: bool = False  # Also the probability of each of a batch's two `token_classes`.
    n_next: int = 0  # Also so many of the most probable tokens that a batch's `next_masks` allow.
    lens: tuple[int, ...] = ()  # Also `lens`: the log probability that each of these layers gives.
    # Also `tempered`: the target's log probability once the logits are multiplied by each of these.
    powers: tuple[float, ...] = ()
    least_temperature: float = 1  # One below 1 magnifies a precision's error.
    segments: bool = False  # The model is told which tokens are of a pair's second text.

    def vector_widths(self, hidden: int) -> dict[str, int]:
        if self.combine is None:
            return {f"layer_{layer}": hidden for layer in self.layers}
        return {"vector": hidden * (len(self.layers) if self.combine == "concat" else 1)}

    def empty_results(self, count: int, hidden: int) -> dict[str, np.ndarray]:
        """Allocate one uninitialized array for each output, with `count` rows."""
        widths = self.vector_widths(hidden)
        shapes: dict[str, tuple[int, ...]] = {name: (width,) for name, width in widths.items()}
        if self.log_prob:
            shapes["log_prob"] = ()
        if self.lens:
            shapes["lens"] = (len(self.lens),)
        if self.powers:
            shapes["tempered"] = (len(self.powers),)
        if self.boundaries:
            shapes["class_probs"] = (2,)
        if self.n_next:
            shapes |= {"next_log_probs": (self.n_next,), "next_ids": (self.n_next,)}
        if top_k := self.top_k:
            shapes |= {"n_above": (), "entropy": (), "top_log_probs": (top_k,), "top_ids": (top_k,)}
        return {
            name: np.empty((count, *shape), np.int64 if name.endswith("_ids") else np.float32)
            for name, shape in shapes.items()
        }


@dataclass(frozen=True)
class NextTokenMasks:
    """Which tokens may be among a readout's next tokens. Its target chooses one of two masks."""

    is_allowed: np.ndarray  # [2, vocabulary]
    by_target: np.ndarray  # [vocabulary], with 0 or 1 as int64.

    def padded(self, n_logits: int) -> np.ndarray:
        """Give the masks as [2, n_logits], to be added to log probabilities."""
        added = np.full((2, n_logits), _MASKED, np.float32)
        np.copyto(added[:, : len(self.by_target)], 0, where=self.is_allowed)
        return added


@dataclass(frozen=True)
class Batch:
    """Sequences of one length, and what to read from them, in the order of `token_index`."""

    ids: np.ndarray  # [sequences, length]
    token_index: np.ndarray  # sequence * length + position
    width: np.ndarray
    target: np.ndarray
    per_token: dict[str, np.ndarray] = field(default_factory=dict)  # More inputs, shaped as `ids`.
    token_classes: np.ndarray | None = None  # [vocabulary, 2], each token's share in a class.
    next_masks: NextTokenMasks | None = None

    def __len__(self) -> int:
        return len(self.token_index)

    def slice(self, start: int, stop: int) -> Batch:
        """Some of the readouts, with only the sequences that they need."""
        length = self.ids.shape[1]
        token_index = self.token_index[start:stop]
        first, last = token_index[0] // length, token_index[-1] // length
        return replace(
            self,
            ids=self.ids[first : last + 1],
            token_index=token_index - first * length,
            width=self.width[start:stop],
            target=self.target[start:stop],
            per_token={name: values[first : last + 1] for name, values in self.per_token.items()},
        )
