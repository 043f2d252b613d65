"""A model's graphs, opened on a back end, and one batch's way through them."""

import ctypes
import platform
import threading
from itertools import pairwise
from typing import Any

import numpy as np
import psutil

from fastcloze.errors import option
from fastcloze.models import head
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.models.graph import Body, Graph
from fastcloze.models.int8_graphs import FirstTokens, find_first_tokens
from fastcloze.models.weights import Weights
from fastcloze.runtime.backends import Backend, OutOfMemoryError, Session, Setup, backend_for
from fastcloze.runtime.device import DeviceError

_LEAST_BATCH = 64  # Of targets that are compared at once.
_RULED_OUT = np.float32(-1e9)  # It is added to the log probability of a token.


class Network:
    """Graphs are opened when first needed, and stay open."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        setup: Setup,
        backend: Backend | None = None,
    ) -> None:
        self.architecture, self.weights, self.setup = architecture, weights, setup
        self._backend = backend or backend_for(setup)
        self._sessions: dict[Graph, Session] = {}  # The least recently used comes first.
        self._opening = threading.Lock()
        self.concurrent_batches = 1  # The batches that the open graphs expect at once.
        self._first_tokens: tuple[object, Results] = None, {}  # The last ones, and their values.
        self._head_graph = head.Head(architecture, weights)
        by_matmul = setup.device.sums_by_matmul and "summed-entropy" not in setup.tunings
        self._distribution = head.Distribution(architecture, weights, by_matmul)

    def body(self, outputs: Outputs) -> Body:
        return Body(self.architecture, self.weights, outputs)

    def prepare(self, outputs: Outputs) -> None:
        """Open the graphs with weights, so that what is wrong with the device shows at once."""
        if outputs.segments:
            self.architecture.second_segment()  # A model that lacks it is refused here.
        try:
            self._session(self.body(outputs))
            if outputs.log_prob:
                self._session(self._head_graph)
        except OutOfMemoryError as error:
            raise DeviceError(
                f"The model does not fit in the free memory of {self.setup.device}. Free some, or "
                f"use a smaller model or another {option('device')}."
            ) from error

    def close_graphs(self) -> None:
        """An open graph keeps all the memory that it ever took, which can starve the next one."""
        with self._opening:
            self._sessions.clear()
        # glibc would keep the freed weights, so each reopening would add a copy of the model.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL("libc.so.6").malloc_trim(0)

    def expect(self, concurrent_batches: int) -> None:
        """Get ready for that many batches at once. A graph's threads are set when it is opened."""
        if concurrent_batches != self.concurrent_batches:
            self.concurrent_batches = concurrent_batches
            self.close_graphs()

    def run(self, batch: Batch, outputs: Outputs, max_head_rows: int = 256) -> Results:
        """The layers run once. The head then runs on slices of their rows, to bound its memory."""
        body = self.body(outputs)
        feed = body.feed(batch)
        if self.weights.keeps_first_token_exact:
            feed |= self._exact_first_tokens(body, feed)
        results = self._session(body).run(feed)
        if not outputs.log_prob:
            return results
        feed["features"] = results.pop("features")
        if outputs.boundaries:  # The self-check gives no classes, and expects a total of 1.
            feed["token_classes"] = classes = np.ones((self.architecture.n_logits, 2), np.float32)
            if batch.token_classes is not None:
                classes[: len(batch.token_classes)] = batch.token_classes
        row = feed["pieces"][:, 0]  # Of each readout, in the features. They ascend.
        firsts = np.flatnonzero(np.diff(row, prepend=-1))
        n_slices = -(-len(firsts) // max_head_rows)
        edges = [*(some[0] for some in np.array_split(firsts, n_slices)), len(batch)]
        slices = [
            self._head(feed, row[start:stop], batch.target[start:stop], outputs)
            for start, stop in pairwise(edges)
        ]
        return results | {name: np.concatenate([s[name] for s in slices]) for name in slices[0]}

    def _exact_first_tokens(self, body: Body, feed: Results) -> Results:
        tokens, places = find_first_tokens(feed)
        key, values = self._first_tokens
        if key != (body, tokens.tolist()):
            graph = FirstTokens(self.architecture, self.weights, body.outputs)
            values = self._session(graph).run(graph.feed_of(tokens))
            self._first_tokens = (body, tokens.tolist()), values
        return places | values

    def _head(
        self, feed: dict[str, Any], row: np.ndarray, target: np.ndarray, outputs: Outputs
    ) -> Results:
        rows, first, place = np.unique(row, return_index=True, return_inverse=True)
        targets = place * self.architecture.n_logits + target
        results = self._session(self._head_graph).run(feed | {"rows": rows, "targets": targets})
        log_probs, log_prob = results.pop("log_probs"), results["log_prob"]
        if outputs.boundaries:
            classes = self._session(head.ClassProbabilities(self.architecture, self.weights))
            by_row = classes.run(feed | {"log_probs": log_probs})
            results["class_probs"] = by_row["class_probs"][place]
        if outputs.n_next:
            first_class, second_class = feed["token_classes"].T
            given = {
                "masks": _RULED_OUT * np.stack([first_class, 1 - second_class]),
                "target_rows": place,
            }
            given |= {
                "mask": second_class[target].astype(np.int64),
                "n_next": np.array([outputs.n_next]),
            }
            graph = head.NextTokens(self.architecture, self.weights)
            results |= self._session(graph).run(given | {"log_probs": log_probs})
        if outputs.top_k:
            given = {"thresholds": log_prob[first, None], "top_k": np.array([outputs.top_k])}
            by_row = self._session(self._distribution).run({"log_probs": log_probs} | given)
            results |= {name: values[place] for name, values in by_row.items()}
            if len(further := np.delete(np.arange(len(row)), first)):
                ranks = self._count_above(log_probs, len(rows), place[further], log_prob[further])
                results["n_above"][further] = ranks
        return results

    def _count_above(
        self, log_probs: Any, n_rows: int, row: np.ndarray, log_prob: np.ndarray
    ) -> np.ndarray:
        """How many tokens are more probable than each target.

        Whatever the number of targets, no step takes much more memory than `log_probs` does.
        """
        n_above, model = np.empty(len(row), np.float32), (self.architecture, self.weights)
        is_crowded = np.bincount(row)[row] > self.setup.device.max_compared_targets
        is_crowded &= "compared-ranks" not in self.setup.tunings
        if is_crowded.any():
            rows, place = np.unique(row[is_crowded], return_inverse=True)
            starts = (place * self.architecture.n_logits).astype(np.int32)
            feed = {"sorted_rows": rows, "row_starts": starts, "thresholds": log_prob[is_crowded]}
            found = self._session(head.RanksBySorting(*model)).run(feed | {"log_probs": log_probs})
            n_above[is_crowded] = found["n_above"]
        others, lot = np.flatnonzero(~is_crowded), max(n_rows, _LEAST_BATCH)
        for some in (others[at : at + lot] for at in range(0, len(others), lot)):
            feed = {"target_rows": row[some], "thresholds": log_prob[some, None]}
            found = self._session(head.RanksByComparing(*model)).run(
                feed | {"log_probs": log_probs}
            )
            n_above[some] = found["n_above"]
        return n_above

    def _session(self, graph: Graph) -> Session:
        with self._opening:
            if graph not in self._sessions and type(graph) is Body:
                self._close_old_bodies()
            session = self._sessions.pop(graph, None) or self._backend.open(
                graph, self.concurrent_batches
            )
            self._sessions[graph] = session
        return session

    def _close_old_bodies(self) -> None:
        has_room = psutil.virtual_memory().available > 3 * self.weights.path.stat().st_size
        n_kept = self.setup.device.max_open_bodies - 1 if has_room else 0
        bodies = [graph for graph in self._sessions if type(graph) is Body]
        for graph in bodies[::-1][n_kept:]:
            del self._sessions[graph]
