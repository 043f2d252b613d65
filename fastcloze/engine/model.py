"""A loaded model: its bundle, its tokenizer, and its graphs on a device."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastcloze import kernels
from fastcloze.bundles.bundle import PROBES, Bundle
from fastcloze.bundles.cache import ModelSource
from fastcloze.engine.checks.accuracy import Error, HeldOutText
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.tasks.base import Task
from fastcloze.errors import FastclozeError, log, option
from fastcloze.models.batch import Outputs
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.models.weights import PrecisionError, Weights
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.cores import first_concurrency
from fastcloze.runtime.device import Device, DeviceError, faster_precision, parse_device
from fastcloze.runtime.network import Network
from fastcloze.runtime.runner import Runner
from fastcloze.runtime.self_check import needs_self_check, self_check

T = TypeVar("T")


class LoadedModel:
    """The weights reach the device when a runner is first asked for."""

    def __init__(self, name: str, config: EngineConfig) -> None:
        self.config, device = config, parse_device(config.device)
        self._source = ModelSource(
            name, config.revision, trust_remote_code=config.trust_remote_code
        )
        self.bundle = self._source.bundle(self._setup(device, device.precision))
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.encoder = Encoder(*self.bundle.vocabulary())
        self.has_exact_weights = self._source.can_give_fp32(self.bundle)
        self.setup = self.setup_on(device)
        self.weights: dict[str, Weights] = {}  # By precision.
        self.is_fixed = False  # Once it is, the device and the precision no longer change.
        self._network: Network | None = None
        self._runner: Runner | None = None
        self.input_size = 0, 0.0  # The rows and the bytes of text that the next run has.
        self._checked: set[Outputs] = set()
        # It must not refer back to this object, or deleting an engine would not free its GPU.
        exact = partial(_exact_network, self._source, self.bundle, config.threads)
        self.held_out = HeldOutText(self.encoder, self.bundle, exact)
        self.error: Error | None = None  # Of a reduced precision, once it is measured.
        self._has_suggested, self._introduction = False, ""
        for caution in self.bundle.cautions:
            log.warning(caution)

    def setup_on(self, device: Device) -> Setup:
        """A bundle without fp32 weights runs in the precision that it has."""
        return self._setup(
            device, device.precision if self.has_exact_weights else self.bundle.precisions[0]
        )

    def _setup(self, device: Device, default_precision: str) -> Setup:
        name = self.config.precision or default_precision
        if not PRECISIONS[name].is_for_gpus:
            if self.config.device not in {"auto", "cpu"}:
                raise FastclozeError(
                    f"{option('precision', name)} is for the CPU. On a GPU, use fp16."
                )
            device = Device()
        setup = Setup(device, PRECISIONS[name], self.config.threads, self.config.tunings)
        setup.require_kernels()  # Before the model is downloaded.
        return setup

    def weights_for(self, setup: Setup) -> Weights:
        if (name := setup.precision.weights) not in self.weights:
            self.weights[name] = self._source.weights(self.bundle, setup.precision.name)
        return self.weights[name]

    def runner(self, outputs: Outputs) -> Runner:
        if self._runner is None or self._runner.outputs != outputs:
            self._runner = None
            self._runner = self.settle(self.setup, lambda setup: self._open(setup, outputs))
        return self._runner

    def settle(self, setup: Setup, attempt: Callable[[Setup], T]) -> T:
        """Keep the first setup on which `attempt` works. Only what the user left open changes."""
        while True:
            try:
                result = attempt(setup)
                self.setup, self.is_fixed = setup, True
                return result
            except (DeviceError, PrecisionError) as error:
                if self.is_fixed:
                    raise
                is_free = self.config.precision is None and self.has_exact_weights
                fallback = setup.precision.fallback
                if isinstance(error, PrecisionError) and is_free and fallback:
                    cause = error.message.partition(". ")[0]
                    log.warning(f"{cause}. This run goes on in {fallback}, which is slower.")
                    setup = replace(setup, precision=PRECISIONS[fallback])
                elif self.config.device == "auto" and not setup.device.is_reference:
                    cause = error.message
                    log.warning(f"There is an NVIDIA driver, but this run is on the CPU. {cause}")
                    setup = self.setup_on(Device())
                else:
                    raise

    def start_token(self, task: Task) -> str | None:
        """Give the token that goes before each of the task's texts, if one does."""
        before = self.encoder.special.before if getattr(task, "bos", True) else []
        return self.encoder.written(before) or None

    def introduce(self, task: Task) -> None:
        """Name the model, its kind and its start token, unless the last run has done so."""
        token = self.start_token(task)
        start = f"the start token {token}" if token else "no start token"
        line = f"{self.bundle.model} is a {self.encoder.objective} model, and runs with {start}."
        if line != self._introduction:
            log.info(line)
        self._introduction = line

    def suggest_a_faster_precision(self) -> None:
        """For a run that has turned out long. It speaks once, and only if the CPU has one."""
        if self._has_suggested or needs_self_check(self.setup) or self.config.precision:
            return
        self._has_suggested = True
        if (name := faster_precision()) and self.bundle.architecture.is_hand_built:
            log.warning(
                f"This CPU is faster with {option('precision', name)}, at a small error that is "
                f"measured and shown. Give {option('precision', 'fp32')} to keep to exact scores "
                "without this notice."
            )

    @property
    def error_record(self) -> dict[str, Any]:
        """For the footers of shards."""
        record: dict[str, Any] = (
            {"kernels": kernels.instruction_set()} if self.setup.uses_kernels else {}
        )
        return record | ({"precision_error": asdict(self.error)} if self.error else {})

    @property
    def is_open(self) -> bool:
        return self._network is not None

    def unload(self) -> None:
        self._network = self._runner = None
        self._checked.clear()

    def open_network(self, setup: Setup) -> Network:
        return Network(self.bundle.architecture, self.weights_for(setup), setup)

    def _open(self, setup: Setup, outputs: Outputs) -> Runner:
        if self._network is None or self._network.setup != setup:
            self.unload()
            self._network = self.open_network(setup)
            if not setup.device.batches_in_flight:
                self._network.expect(first_concurrency(*self.input_size, setup.n_threads))
        self._network.prepare(outputs)
        runner = Runner(self._network, outputs, self.config.max_batch_tokens)
        if self.config.self_check and needs_self_check(setup) and outputs not in self._checked:
            self_check(self.bundle.folder / PROBES, setup, outputs, runner.run_batch)
            if not self._checked and not setup.precision.is_exact:
                self._measure_error(self._network)
            self._checked.add(outputs)
        return runner

    def _measure_error(self, network: Network) -> None:
        precision = network.setup.precision
        if not (self.has_exact_weights or self.held_out.is_stored):
            log.warning(f"The bundle has no fp32 weights to measure {precision.name}'s error by.")
            return
        if not (error := self.held_out.error(network)):
            return
        found = (
            f"{precision.name} moves the scores of {self.bundle.model} by {error.mean_bits:.2g} "
            f"bit on average in short English test sentences, where the largest of "
            f"{error.n_tokens:,} changes was {error.max_bits:.2g}"
        )
        if not error.mean_bits <= precision.max_mean_error_bits:  # Written so that NaN fails too.
            raise PrecisionError(
                f"{found}, and so the average is over the limit of "
                f"{precision.max_mean_error_bits}. Use {option('precision', 'fp32')}. "
                f"{option('self_check', False)} would accept the error, as a run that was begun in "
                "this precision needs."
            )
        if self.error is None:
            log.log(logging.WARNING if self.config.precision else logging.INFO, f"{found}.")
        self.error = error


def _exact_network(source: ModelSource, bundle: Bundle, threads: int | None) -> Network:
    weights = source.weights(bundle, EXACT.weights)
    return Network(
        bundle.architecture, weights, Setup(Device(), EXACT, threads, skips_prepacking=True)
    )
