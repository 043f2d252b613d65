"""An executor puts a model on a device, and computes a job's shards. This one works in the calling
process, and `cluster/executor.py` has the one for Ray."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import TypeVar

from fastcloze import kernels
from fastcloze.bundles.bundle import PROBES
from fastcloze.bundles.probes import read_probes
from fastcloze.engine.checks.accuracy import Error
from fastcloze.engine.model import Model
from fastcloze.engine.pipeline import Advance, Write, stream
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import log, option
from fastcloze.models.architectures.base import Architecture
from fastcloze.models.batch import Outputs
from fastcloze.models.precisions import PRECISIONS
from fastcloze.models.weights import PrecisionError, Weights
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.batching import first_concurrency
from fastcloze.runtime.device import Device, DeviceError, faster_precision, parse_device
from fastcloze.runtime.network import Network
from fastcloze.runtime.runner import Runner
from fastcloze.runtime.self_check import needs_self_check, self_check
from fastcloze.tables.footer import Footer
from fastcloze.tables.read.source import Block, Source, blocks
from fastcloze.tables.write.shards import ShardWriter

T = TypeVar("T")
MakeNetwork = Callable[[Architecture, Weights, Setup], Network]

_SAMPLED_ROWS = 100


class Executor:
    """The weights reach the device when a runner is first asked for, and stay until `close`.

    `make_network` is the place to put in another back end, or a network that computes nothing.
    """

    def __init__(
        self, model: Model, *, shows_progress: bool = False, make_network: MakeNetwork = Network
    ) -> None:
        self.model, self.shows_progress = model, shows_progress
        self.setup = model.setup_on(parse_device(model.config.device))
        self.error: Error | None = None  # Of a reduced precision, once it is measured.
        self._make_network = make_network
        self._has_run = False  # Once it has, the device and the precision no longer change.
        self._runner: Runner | None = None
        self._lens_errors: dict[tuple[int, ...], dict[int, Error]] = {}
        self._checked: set[Outputs] = set()
        self._has_advised, self._introduction = False, ""

    @property
    def place(self) -> str:
        """Say where the work is done, for a report: `cuda:0`, or `4 x cuda`."""
        return str(self.setup.device)

    def prepare(self, task: Task, source: Source) -> None:
        """Load the model, so that its faults show before the output is touched."""
        concurrency = 1 if self._runner else self._guess_concurrency(task, source)
        self.runner(task.outputs(self.model.encoder.sizes), concurrency)

    def fill(
        self, writer: ShardWriter, task: Task, source: Source, advance: Advance
    ) -> dict[str, float]:
        """Add every missing shard to `writer.finished`, and give the stages' seconds if known."""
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
        self._checked.clear()

    def runner(self, outputs: Outputs, concurrency: int = 1) -> Runner:
        """Give a runner that has passed the self-check. `concurrency` is a first guess."""
        if self._runner is None or self._runner.outputs != outputs:
            open_runner = partial(self._open_runner, outputs, concurrency)
            self._runner = self.with_fallback(self.setup, open_runner)
        return self._runner

    def _open_runner(self, outputs: Outputs, concurrency: int, setup: Setup) -> Runner:
        model = self.model
        if self._runner and self._runner.network.setup == setup:
            network = self._runner.network
        else:
            self.close()
            network = self._make_network(model.bundle.architecture, model.weights_for(setup), setup)
            if not setup.device.batches_in_flight:
                network.expect(concurrency)
        network.prepare(outputs)
        runner = Runner(network, outputs, model.config.max_batch_tokens)
        if model.config.self_check and needs_self_check(setup) and outputs not in self._checked:
            self_check(read_probes(model.bundle.folder / PROBES), setup, outputs, runner.run_batch)
            if not self._checked and not setup.precision.is_exact:
                level = logging.WARNING if model.config.precision else logging.INFO
                self.error = model.held_out.measure(network, logging.DEBUG if self.error else level)
            if outputs.lens and not setup.precision.is_exact:
                self._lens_errors[outputs.lens] = model.held_out.measure_lens(network, outputs.lens)
            self._checked.add(outputs)
        return runner

    def with_fallback(self, setup: Setup, attempt: Callable[[Setup], T]) -> T:
        """Keep the first setup on which `attempt` works. Only what the user left open changes."""
        config = self.model.config
        while True:
            try:
                result = attempt(setup)
                self.setup, self._has_run = setup, True
                return result
            except (DeviceError, PrecisionError) as error:
                if self._has_run:
                    raise
                is_free = config.precision is None and self.model.has_exact_weights
                fallback = setup.precision.fallback
                if isinstance(error, PrecisionError) and is_free and fallback:
                    cause = error.message.partition(". ")[0]
                    log.warning(f"{cause}. This run goes on in {fallback}, which is slower.")
                    setup = replace(setup, precision=PRECISIONS[fallback])
                elif config.device == "auto" and not setup.device.is_reference:
                    cause = error.message
                    log.warning(f"There is an NVIDIA driver, but this run is on the CPU. {cause}")
                    setup = self.model.setup_on(Device())
                else:
                    raise

    def _guess_concurrency(self, task: Task, source: Source) -> int:
        first = next(source.tables(), source.no_rows())[:_SAMPLED_ROWS]
        n_bytes = sum(len(texts.data) for texts in task.examples(first).values())
        n_text_bytes = n_bytes * source.n_rows / max(len(first), 1)
        return first_concurrency(source.n_rows, n_text_bytes, self.setup.n_threads)

    @property
    def arithmetic(self) -> Footer:
        """Give the part of a footer that only the process which runs the model knows."""
        record: Footer = {"kernels": kernels.instruction_set()} if self.setup.uses_kernels else {}
        if self._runner and (errors := self._lens_errors.get(self._runner.outputs.lens)):
            record["lens_error"] = {str(layer): asdict(error) for layer, error in errors.items()}
        return record | ({"precision_error": asdict(self.error)} if self.error else {})

    def introduce(self, start_token: str | None) -> None:
        """Name the model, its kind and its start token, unless the last run has done so."""
        start = f"the start token {start_token}" if start_token else "no start token"
        kind = self.model.encoder.objective
        line = f"{self.model.bundle.model} is a {kind} model, and runs with {start}."
        if line != self._introduction:
            log.info(line)
        self._introduction = line

    def advise_a_faster_precision(self) -> None:
        """Speak once, if the user chose no precision and this CPU has a faster one."""
        if self._has_advised or needs_self_check(self.setup) or self.model.config.precision:
            return
        self._has_advised = True
        if (name := faster_precision()) and self.model.bundle.architecture.is_hand_built:
            log.warning(
                f"This CPU is faster with {option('precision', name)}, at a small error that is "
                f"measured and shown. Give {option('precision', 'fp32')} to keep to exact scores "
                "without this notice."
            )
