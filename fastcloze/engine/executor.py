"""The executor owns a model's device: its weights, its open graphs and their self-check.

This one works in the calling process, and `cluster/executor.py` has the one for Ray.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from fastcloze import kernels
from fastcloze.engine.model import Model
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.pipeline import Advance, Write, stream
from fastcloze.engine.setups import SetupChoice
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import log
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Outputs
from fastcloze.models.precisions import EXACT
from fastcloze.models.weights import Weights
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.batching import first_concurrency
from fastcloze.runtime.device import Device
from fastcloze.runtime.network import Network
from fastcloze.runtime.runner import Runner
from fastcloze.runtime.self_check import SelfCheck
from fastcloze.tables.footer import Footer
from fastcloze.tables.read.source import Block, Source, blocks
from fastcloze.tables.write.shards import ShardWriter

MakeNetwork = Callable[[Architecture, Weights, Setup], Network]

_SAMPLED_ROWS = 100


class Executor:
    """The weights reach the device when a runner is first asked for, and stay until `close`."""

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        *,
        shows_progress: bool = False,
        make_network: MakeNetwork = Network,
        weights: Iterable[Weights] = (),
        error_level: int | None = None,
    ) -> None:
        """`make_network` puts in another back end, and `weights` are some that are open already."""
        self.model, self.config, self.shows_progress = model, config, shows_progress
        self.choice = SetupChoice(config, model.bundle, has_exact_weights=model.has_exact_weights)
        self.self_check = SelfCheck(
            model.bundle,
            partial(_open_exact, model, config.threads) if model.has_exact_weights else None,
            is_asked=config.self_check,
            error_level=error_level or (logging.WARNING if config.precision else logging.INFO),
        )
        self._make_network = make_network
        self._weights = {each.precision: each for each in weights}
        self._runner: Runner | None = None
        self._introduction = ""

    @property
    def setup(self) -> Setup:
        """The device and the precision of the latest run."""
        return self.choice.latest

    @property
    def place(self) -> str:
        """Where the work is done, for a report: `cuda:0`, or `4 x cuda`."""
        return str(self.setup.device)

    def prepare(self, task: Task, source: Source, begun_in: str | None = None) -> None:
        """Load the model, so that its faults show before the output is touched.

        `begun_in` is the precision of the stored shards that this run adds to.
        """
        self.choice.keep_to(begun_in)
        self._load(task, source)

    def _load(self, task: Task, source: Source) -> None:
        concurrency = 1 if self._runner else self._guess_concurrency(task, source)
        self.runner(task.outputs(self.model.encoder.sizes), concurrency)

    def fill(
        self, writer: ShardWriter, task: Task, source: Source, advance: Advance
    ) -> dict[str, float]:
        """Add every missing shard to `writer.finished`, and return the stages' seconds if known."""
        limits, finished = self.model.encoder.limits, set(writer.finished)
        missing = blocks(source, writer.shard_rows, finished, limits=limits)
        return self.compute(missing, task, writer.write, advance)

    def compute(
        self, rows: Iterable[Block], task: Task, sink: Write, advance: Advance
    ) -> dict[str, float]:
        """Hand the output of some blocks to `sink`."""
        encoder = self.model.encoder
        return stream(rows, task, encoder, self.runner(task.outputs(encoder.sizes)), sink, advance)

    def close(self) -> None:
        self._runner = None
        self.self_check.forget()

    def weights(self, setup: Setup) -> Weights:
        precision = setup.precision
        if precision.weights not in self._weights:
            opened = self.model.source.weights(self.model.bundle, precision.name, setup.threads)
            self._weights[precision.weights] = opened
        return self._weights[precision.weights]

    def runner(self, outputs: Outputs, concurrency: int = 1) -> Runner:
        """Return a runner that has passed the self-check. `concurrency` is a first guess."""
        runner, setup = self._runner, self.choice.next_for(outputs)
        if runner is None or (runner.outputs, runner.network.setup) != (outputs, setup):
            open_runner = partial(self._open_runner, outputs, concurrency)
            runner = self._runner = self.choice.first_that_works(outputs, open_runner)
        self.choice.latest = runner.network.setup
        if self.model.bundle.architecture.backend:
            from fastcloze.runtime.backends.pytorch import release_threads

            release_threads()
        return runner

    def _open_runner(self, outputs: Outputs, concurrency: int, setup: Setup) -> Runner:
        if self._runner and self._runner.network.setup == setup:
            network = self._runner.network
        else:
            self.close()
            network = self._open_network(setup)
            if not (setup.device.batches_in_flight or network.architecture.backend):
                network.expect(concurrency)
        network.prepare(outputs)
        runner = Runner(network, outputs, self.config.max_batch_tokens)
        if self.self_check.is_due(setup, outputs):
            self.self_check.run(runner)
        return runner

    def _open_network(self, setup: Setup) -> Network:
        return self._make_network(self.model.bundle.architecture, self.weights(setup), setup)

    def _guess_concurrency(self, task: Task, source: Source) -> int:
        first = next(source.tables(), source.no_rows())[:_SAMPLED_ROWS]
        n_bytes = sum(len(texts.data) for texts in task.texts(first).values())
        n_text_bytes = n_bytes * source.n_rows / max(len(first), 1)
        return first_concurrency(source.n_rows, n_text_bytes, self.setup.n_threads)

    def how_computed(self, task: Task) -> Footer:
        """Return the part of a footer that says how the prepared task is computed."""
        setup, lens = self.setup, task.outputs(self.model.encoder.sizes).lens
        record: Footer = {
            "precision": setup.precision.name,
            "weights_checksum": self.weights(setup).checksum,
            "device": str(setup.device),
        }
        if self.choice.is_default:
            record["precision_is_default"] = True
        if setup.precision.uses_kernels and (name := kernels.instruction_set()):
            record["kernels"] = name
        return record | self.self_check.record(setup, lens)

    def introduce(self, start_token: str | None) -> None:
        """Name the model, its kind and its start token, unless the last run has done so."""
        start = f"the start token {start_token}" if start_token else "no start token"
        kind = self.model.encoder.objective
        line = f"{self.model.bundle.model} is a {kind} model, and runs with {start}."
        if self.model.bundle.architecture.backend:
            line += " No other route takes it here, so it runs in PyTorch, which is the slow route."
        if line != self._introduction:
            log.info(line)
        self._introduction = line


def _open_exact(model: Model, threads: int | None) -> Network:
    setup = Setup(Device(), EXACT, threads, skips_prepacking=True)
    weights = model.source.weights(model.bundle, EXACT.weights, threads)
    return Network(model.bundle.architecture, weights, setup)
