"""Run a model's head on hidden states, and reduce its log probabilities to what was asked for."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from fastcloze.models import head
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Batch, NextTokenMasks, Outputs, Results
from fastcloze.models.graph import Graph
from fastcloze.models.weights import Weights
from fastcloze.runtime.backends import Session, Setup

Tensor = Any  # One graph's output for another, which may lie on the device.

_MIN_COMPARED_TARGETS = 64  # At once.
_SPARE_TOKENS = 7  # CUDA's TopK takes any of the tokens that tie, so it is asked for more.


def head_graph(architecture: Architecture, weights: Weights, setup: Setup) -> head.Head:
    """Choose the graph that turns hidden states into log probabilities."""
    if architecture.backend:
        return head.ForeignHead(architecture, weights)
    if setup.device.has_fused_head and "summed-entropy" not in setup.tunings:
        return head.FusedHead(architecture, weights)
    return (head.KernelHead if setup.uses_kernels else head.Head)(architecture, weights)


class HeadRunner:
    def __init__(self, graph: Graph, setup: Setup, session: Callable[[Graph], Session]) -> None:
        self.graph, self._setup, self._session = graph, setup, session
        self._model = graph.architecture, graph.weights
        self._n_logits = graph.architecture.n_logits
        self._breaks_ties = setup.device.breaks_ties

    def run(
        self, features: Tensor, rows: np.ndarray, batch: Batch, outputs: Outputs, max_rows: int
    ) -> Results:
        """Score each readout's target at its row of `features`. The `rows` must not descend.

        The head runs on at most `max_rows` distinct rows at a time, to bound its memory.
        """
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        n_slices = -(-len(firsts) // max_rows)
        edges = [*(some[0] for some in np.array_split(firsts, n_slices)), len(rows)]
        is_in_kernel = isinstance(self.graph, head.KernelHead | head.FusedHead | head.ForeignHead)
        run_slice = self._run_slice_in_kernel if is_in_kernel else self._run_slice
        slices = [
            run_slice(features, rows[start:stop], batch.target[start:stop], batch, outputs)
            for start, stop in pairwise(edges)
        ]
        return {name: np.concatenate([s[name] for s in slices]) for name in slices[0]}

    def _run_slice(
        self, features: Tensor, rows: np.ndarray, target: np.ndarray, batch: Batch, outputs: Outputs
    ) -> Results:
        # From here on, `row` is each readout's row in `log_probs`.
        distinct, first, row = np.unique(rows, return_index=True, return_inverse=True)
        targets = row * self._n_logits + target
        results = self._run(self.graph, features=features, rows=distinct, targets=targets)
        log_probs = results.pop("log_probs")
        if outputs.powers:
            temper = partial(
                self._run, head.Tempered(*self._model), log_probs=log_probs, targets=targets
            )
            by_power = [temper(power=np.array([p], np.float32))["tempered"] for p in outputs.powers]
            results["tempered"] = np.stack(by_power, axis=1)
        if outputs.boundaries:
            results["class_probs"] = self._class_probs(log_probs, batch.token_classes)[row]
        if outputs.n_next:
            results |= self._next_tokens(log_probs, row, target, batch.next_masks, outputs.n_next)
        if outputs.top_k:
            scores = results["log_prob"]
            results |= self._distribution(log_probs, row, first, target, scores, outputs.top_k)
        return results

    def _run_slice_in_kernel(
        self, features: Tensor, rows: np.ndarray, target: np.ndarray, batch: Batch, outputs: Outputs
    ) -> Results:
        distinct, first, row = np.unique(rows, return_index=True, return_inverse=True)
        classes = np.empty((0, self._n_logits), np.float32)
        if outputs.boundaries:
            classes = self._padded_classes(batch.token_classes).T
        found = self._run(
            self.graph,
            features=features,
            rows=distinct,
            first_targets=np.append(first, len(rows)),
            targets=target,
            token_classes=classes,
            is_ranked=np.array([int(outputs.top_k > 0)]),
            powers=np.array(outputs.powers, np.float32),
        )
        results = {"log_prob": found["log_prob"]}
        if outputs.powers:
            results["tempered"] = found["tempered"]
        log_probs = self._normalized(found) if outputs.n_next or outputs.top_k > 1 else None
        if outputs.boundaries:
            results["class_probs"] = found["class_probs"][row]
        if outputs.n_next:
            results |= self._next_tokens(log_probs, row, target, batch.next_masks, outputs.n_next)
        if outputs.top_k > 1:
            n_listed = self._n_listed(outputs.top_k)
            top = self._next_tokens(log_probs, row[first], target[first], None, n_listed)
            found |= self._best(top["next_log_probs"], top["next_ids"], outputs.top_k)
        if outputs.top_k:
            results |= {name: found[name][row] for name in ("entropy", "top_log_probs", "top_ids")}
            results["n_above"] = found["n_above"]
        return results

    def _normalized(self, found: dict[str, Tensor]) -> Tensor:
        """Return all of a kernel's log probabilities, which only a list of tokens needs."""
        if isinstance(self.graph, head.ForeignHead):
            return found["log_probs"]
        if isinstance(self.graph, head.FusedHead):
            return self._run(head.Normalized(*self._model), **found)["log_probs"]
        log_probs = found["logits"]
        with np.errstate(invalid="ignore"):  # In the kernel's steps, so as to round alike.
            log_probs -= found["top_logits"]
            log_probs += found["top_log_probs"]
        return log_probs

    def _n_listed(self, top_k: int) -> int:
        return min(top_k + _SPARE_TOKENS * self._breaks_ties, self._n_logits)

    def _best(self, log_probs: np.ndarray, ids: np.ndarray, top_k: int) -> Results:
        """Return the first `top_k` of the tokens that were listed, in the order of their ranks."""
        found = {"top_log_probs": log_probs, "top_ids": ids}
        if not self._breaks_ties:
            return found
        order = np.lexsort((ids, -log_probs))[:, :top_k]
        return {name: np.take_along_axis(each, order, axis=1) for name, each in found.items()}

    def _run(self, graph: Graph, **inputs: Tensor) -> dict[str, Tensor]:
        return self._session(graph).run(inputs)

    def _padded_classes(self, token_classes: np.ndarray | None) -> np.ndarray:
        classes = np.ones((self._n_logits, 2), np.float32)
        if token_classes is not None:  # The self-check gives none, and expects a total of 1.
            classes[: len(token_classes)] = token_classes
        return classes

    def _class_probs(self, log_probs: Tensor, token_classes: np.ndarray | None) -> np.ndarray:
        classes = self._padded_classes(token_classes)
        graph = head.ClassProbabilities(*self._model)
        return self._run(graph, log_probs=log_probs, token_classes=classes)["class_probs"]

    def _next_tokens(
        self,
        log_probs: Tensor,
        row: np.ndarray,
        target: np.ndarray,
        masks: NextTokenMasks | None,
        n_next: int,
    ) -> Results:
        added, chosen = np.zeros((2, self._n_logits), np.float32), np.zeros(len(row), np.int64)
        if masks:
            added, chosen = masks.padded(self._n_logits), masks.by_target[target]
        return self._run(
            head.NextTokens(*self._model),
            log_probs=log_probs,
            target_rows=row,
            masks=added,
            mask=chosen,
            n_next=np.array([n_next]),
        )

    def _distribution(
        self,
        log_probs: Tensor,
        row: np.ndarray,
        first: np.ndarray,
        target: np.ndarray,
        scores: np.ndarray,
        top_k: int,
    ) -> Results:
        """Give ranks, entropies and top tokens. `first` has the first readout of each row."""
        by_row = self._run(
            head.Distribution(*self._model, self._breaks_ties),
            log_probs=log_probs,
            thresholds=scores[first, None],
            target_ids=target[first, None],
            top_k=np.array([self._n_listed(top_k)]),
        )
        by_row |= self._best(by_row["top_log_probs"], by_row["top_ids"], top_k)
        results = {name: values[row] for name, values in by_row.items()}
        if len(further := np.delete(np.arange(len(row)), first)):
            results["n_above"][further] = self._count_above(
                log_probs, len(first), row[further], target[further], scores[further]
            )
        return results

    def _count_above(
        self,
        log_probs: Tensor,
        n_rows: int,
        row: np.ndarray,
        target: np.ndarray,
        scores: np.ndarray,
    ) -> np.ndarray:
        """Count the tokens that rank above each target.

        Whatever the number of targets, no step takes much more memory than the head did.
        """
        n_above = np.empty(len(row), np.float32)
        is_crowded = np.bincount(row)[row] > self._setup.device.max_compared_targets
        is_crowded &= "compared-ranks" not in self._setup.tunings
        if is_crowded.any():
            sorted_rows, which = np.unique(row[is_crowded], return_inverse=True)
            n_above[is_crowded] = self._run(
                head.RanksBySorting(*self._model, self._breaks_ties),
                log_probs=log_probs,
                sorted_rows=sorted_rows,
                row_starts=(which * self._n_logits).astype(np.int32),
                thresholds=scores[is_crowded],
                target_ids=target[is_crowded],
            )["n_above"]
        others, size = np.flatnonzero(~is_crowded), max(n_rows, _MIN_COMPARED_TARGETS)
        for some in (others[at : at + size] for at in range(0, len(others), size)):
            n_above[some] = self._run(
                head.RanksByComparing(*self._model, self._breaks_ties),
                log_probs=log_probs,
                target_rows=row[some],
                thresholds=scores[some, None],
                target_ids=target[some, None],
            )["n_above"]
        return n_above
