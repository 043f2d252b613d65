"""Run one batch through a model: its layers, and then its head."""

from dataclasses import replace

import numpy as np

from fastcloze.errors import option
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.models.body_variants import FirstTokens, find_first_tokens
from fastcloze.models.graph import Body
from fastcloze.models.weights import Weights
from fastcloze.runtime.backends import Backend, OutOfMemoryError, Sessions, Setup, backend_for
from fastcloze.runtime.device import DeviceError
from fastcloze.runtime.head import HeadRunner

_SCORES = Outputs(log_prob=True)


class Network:
    """A model's graphs on one back end."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        setup: Setup,
        backend: Backend | None = None,
    ) -> None:
        self.architecture, self.weights, self.setup = architecture, weights, setup
        self.sessions = Sessions(backend or backend_for(setup), setup.device.max_open_bodies)
        self._head = HeadRunner(architecture, weights, setup, self.sessions)
        self._first_tokens: tuple[object, Results] = None, {}  # The last ones, and their values.

    def run(self, batch: Batch, outputs: Outputs, max_head_rows: int = 256) -> Results:
        """Give the batch's outputs, with one row for each readout."""
        body = self.body(outputs)
        inputs = body.feed(batch)
        if self.weights.keeps_first_token_exact:
            inputs |= self._exact_first_tokens(body, inputs)
        results, pieces = self.sessions.open(body).run(inputs), inputs["pieces"]
        if not outputs.log_prob:
            return results
        features, rows = results.pop("features"), pieces[:, 0]
        results |= self._head.run(features, rows, batch, outputs, max_head_rows)
        if outputs.lens:  # The logit lens is the head, run on the rows of further layers.
            by_layer = {body.depth: results["log_prob"]}
            if layers := body.lens_layers:
                firsts = np.arange(1, len(layers) + 1)[:, None] * (pieces.max() + 1)
                again = replace(batch, target=np.tile(batch.target, len(layers)))
                scores = self._head.run(
                    features, (firsts + rows).ravel(), again, _SCORES, max_head_rows
                )
                by_layer |= zip(layers, scores["log_prob"].reshape(len(layers), -1), strict=True)
            results["lens"] = np.stack([by_layer[layer] for layer in outputs.lens], axis=1)
        return results

    def _exact_first_tokens(self, body: Body, inputs: Results) -> Results:
        tokens, offsets = find_first_tokens(inputs)
        key, values = self._first_tokens
        if key != (body, tokens.tolist()):
            graph = FirstTokens(self.architecture, self.weights, body.outputs)
            values = self.sessions.open(graph).run(graph.feed_of(tokens))
            self._first_tokens = (body, tokens.tolist()), values
        return offsets | values

    def body(self, outputs: Outputs) -> Body:
        return Body(self.architecture, self.weights, outputs)

    def prepare(self, outputs: Outputs) -> None:
        """Open the graphs with weights, so that what is wrong with the device shows at once."""
        if outputs.segments:
            self.architecture.second_segment()  # A model that lacks it is refused here.
        try:
            self.sessions.open(self.body(outputs))
            if outputs.log_prob:
                self.sessions.open(self._head.graph)
        except OutOfMemoryError as error:
            raise DeviceError(
                f"The model does not fit in the free memory of {self.setup.device}. Free some, or "
                f"use a smaller model or another {option('device')}."
            ) from error

    def close_graphs(self) -> None:
        """An open graph keeps all the memory that it ever took, which can starve the next one."""
        self.sessions.close()

    @property
    def concurrent_batches(self) -> int:
        return self.sessions.concurrent_batches

    def expect(self, concurrent_batches: int) -> None:
        """Get ready for that many batches at once. A graph's threads are set when it is opened."""
        if concurrent_batches != self.concurrent_batches:
            self.sessions.concurrent_batches = concurrent_batches
            self.close_graphs()
