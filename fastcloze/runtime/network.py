"""Run one batch through a model: its layers, and then its head."""

import ctypes
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fastcloze.errors import Option, log
from fastcloze.kernels.cuda import KernelError
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.models.body_variants import FirstTokens, find_first_tokens
from fastcloze.models.graph import Body, Graph
from fastcloze.models.head import Head
from fastcloze.models.weights import Weights
from fastcloze.runtime.backends import Backend, OutOfMemoryError, Session, Setup, backend_for
from fastcloze.runtime.cgroups import free_memory
from fastcloze.runtime.device import DeviceError
from fastcloze.runtime.head import HeadRunner, head_graph

_SCORES = Outputs(log_prob=True)


class Network:
    """A model's graphs on one back end. Each is opened when it is first needed, and kept open."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        setup: Setup,
        backend: Backend | None = None,
    ) -> None:
        self.architecture, self.weights, self.setup = architecture, weights, setup
        self.sessions: dict[Graph, Session] = {}  # The least recently used comes first.
        self.concurrent_batches = 1  # The batches that the open graphs expect at once.
        self._backend = backend or backend_for(setup, architecture.backend)
        self._opening = threading.Lock()
        self.head = head_graph(architecture, weights, setup)
        self._first_tokens: tuple[object, Results] = None, {}  # The last ones, and their values.

    def run(self, batch: Batch, outputs: Outputs, max_head_rows: int = 256) -> Results:
        """Give the batch's outputs, with one row for each readout."""
        body = self.body(outputs)
        inputs = body.feed(batch)
        if self.weights.keeps_first_token_exact:
            inputs |= self._exact_first_tokens(body, inputs)
        results, pieces = self.session(body).run(inputs), inputs["pieces"]
        if not outputs.log_prob:
            return results
        features, rows = results.pop("features"), pieces[:, 0]
        head = HeadRunner(self.head, self.setup, self.session)
        results |= head.run(features, rows, batch, outputs, max_head_rows)
        if outputs.lens:  # The logit lens is the head, run on the rows of further layers.
            by_layer = {body.depth: results["log_prob"]}
            if layers := body.lens_layers:
                firsts = np.arange(1, len(layers) + 1)[:, None] * (pieces.max() + 1)
                again = replace(batch, target=np.tile(batch.target, len(layers)))
                scores = head.run(features, (firsts + rows).ravel(), again, _SCORES, max_head_rows)
                by_layer |= zip(layers, scores["log_prob"].reshape(len(layers), -1), strict=True)
            results["lens"] = np.stack([by_layer[layer] for layer in outputs.lens], axis=1)
        return results

    def _exact_first_tokens(self, body: Body, inputs: Results) -> Results:
        tokens, offsets = find_first_tokens(inputs)
        key, values = self._first_tokens
        if key != (body, tokens.tolist()):
            graph = FirstTokens(self.architecture, self.weights, body.outputs)
            values = self.session(graph).run(graph.feed_of(tokens))
            self._first_tokens = (body, tokens.tolist()), values
        return offsets | values

    def body(self, outputs: Outputs) -> Body:
        return Body(self.architecture, self.weights, outputs)

    def prepare(self, outputs: Outputs) -> None:
        """Open the graphs with weights, so that what is wrong with the device shows at once."""
        if outputs.segments:
            self.architecture.second_segment()  # A model that lacks it is refused here.
        with self._fitting():
            self.session(self.body(outputs))
        if outputs.log_prob:
            self.try_head(lambda session: None)

    def try_head(self, test: Callable[[Session], None]) -> None:
        """Open the head and test it. A fused one that fails gives way to the plain one."""
        with self._fitting():
            try:
                test(self.session(self.head))
            except KernelError as error:
                log.warning(
                    f"The fused head cannot be used on {self.setup.device}: {error}. This run goes "
                    "on with the plain head, which is slower."
                )
                self.sessions.pop(self.head, None)
                self.head = Head(self.architecture, self.weights)
                self.session(self.head)

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            yield
        except OutOfMemoryError as error:
            raise DeviceError(
                f"The model does not fit in the free memory of {self.setup.device}.",
                f"Free some, or use a smaller model or another {Option('device')}.",
            ) from error

    def session(self, graph: Graph) -> Session:
        with self._opening:
            if graph not in self.sessions and type(graph) is Body:
                self._close_old_bodies()
            was_open = self.sessions.pop(graph, None)
            self.sessions[graph] = was_open or self._backend.open(graph, self.concurrent_batches)
            return self.sessions[graph]

    def _close_old_bodies(self) -> None:
        has_free_memory = free_memory() > 3 * self.weights.n_bytes
        n_kept = self.setup.device.max_open_bodies - 1 if has_free_memory else 0
        bodies = [graph for graph in self.sessions if type(graph) is Body]
        for graph in bodies[::-1][n_kept:]:
            del self.sessions[graph]

    def close_graphs(self) -> None:
        """An open graph keeps all the memory that it ever took, which can starve the next one."""
        with self._opening:
            self.sessions.clear()
        # glibc would keep the freed weights, so each reopening would add a copy of the model.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL("libc.so.6").malloc_trim(0)

    def expect(self, concurrent_batches: int) -> None:
        """Get ready for that many batches at once. A graph's threads are set when it is opened."""
        if concurrent_batches != self.concurrent_batches:
            self.concurrent_batches = concurrent_batches
            self.close_graphs()
