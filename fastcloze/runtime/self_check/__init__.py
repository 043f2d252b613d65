"""Before a model scores anything on a GPU or in a reduced precision, it is tested against fp32.

`probes.py` makes the test batches, which the export stores with their results. `comparison.py`
compares a device's results with those, and `accuracy.py` measures a precision's error.
`fused_head.py` tests the GPU's own kernel.
"""

import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from fastcloze.models.batch import Outputs
from fastcloze.models.bundles.bundle import PROBES, Bundle
from fastcloze.models.head import FusedHead
from fastcloze.models.precisions import DEFAULT_INT16
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.network import Network
from fastcloze.runtime.runner import Runner
from fastcloze.runtime.self_check.accuracy import (
    Error,
    HeldOutText,
    Lens,
    require_within_when_tempered,
)
from fastcloze.runtime.self_check.comparison import require_same_results
from fastcloze.runtime.self_check.fused_head import require_sound_kernel
from fastcloze.runtime.self_check.probes import read_probes


def needs_self_check(setup: Setup) -> bool:
    """The stored results are from fp32 on the CPU, so that one setup needs no check."""
    return not (setup.device.is_reference and setup.precision.is_exact)


class SelfCheck:
    """The tests of one model, and the errors that they have measured."""

    def __init__(
        self,
        bundle: Bundle,
        open_exact: Callable[[], Network] | None,
        *,
        is_asked: bool,
        error_level: int,
    ) -> None:
        """`open_exact` opens the model in fp32. A measured error is logged at `error_level`."""
        self.held_out = HeldOutText(bundle, open_exact)
        self._probes, self._is_asked, self._level = bundle.folder / PROBES, is_asked, error_level
        self._passed: set[tuple[Setup, Outputs]] = set()
        self._errors: dict[str, Error | None] = {}  # By precision.
        self._lens_errors: dict[tuple[str, Lens], dict[int, Error]] = {}

    def is_due(self, setup: Setup, outputs: Outputs) -> bool:
        return needs_self_check(setup) and (setup, outputs) not in self._passed

    def run(self, runner: Runner) -> None:
        """Raise a PrecisionError unless the runner passes. The CPU's default is always measured."""
        network, outputs = runner.network, runner.outputs
        precision, lens = network.setup.precision, outputs.lens
        if self._is_asked:
            if outputs.log_prob and isinstance(network.head, FusedHead):
                network.try_head(partial(require_sound_kernel, network.head))
            probes = read_probes(self._probes)
            require_same_results(probes, network.setup, outputs, runner.run_together)
        if not precision.is_exact and (self._is_asked or precision == DEFAULT_INT16):
            if not self._passed:
                level = logging.DEBUG if precision.name in self._errors else self._level
                self._errors[precision.name] = self.held_out.measure(network, level)
            if outputs.least_temperature < 1 and (error := self._errors.get(precision.name)):
                require_within_when_tempered(error, precision, outputs.least_temperature)
            if lens:
                self._lens_errors[precision.name, lens] = self.held_out.measure_lens(network, lens)
        self._passed.add((network.setup, outputs))

    def forget(self) -> None:
        """Call this when the model leaves the device, so that it is tested when it is back."""
        self._passed.clear()

    def record(self, setup: Setup, lens: Lens) -> dict[str, Any]:
        """Return what a shard's footer says of the check."""
        verdict = "passed" if self._is_asked else "skipped"
        record: dict[str, Any] = {
            "self_check": verdict if needs_self_check(setup) else "not_needed"
        }
        if errors := self._lens_errors.get((setup.precision.name, lens)):
            record["lens_error"] = {str(layer): asdict(error) for layer, error in errors.items()}
        if error := self._errors.get(setup.precision.name):
            record["precision_error"] = asdict(error)
        return record
