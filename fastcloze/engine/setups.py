"""Choose a run's device and precision, and what to fall back to when they fail."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from fastcloze import kernels
from fastcloze.engine.options import EngineConfig
from fastcloze.errors import OVERWRITE, FastclozeError, Option, OptionError, log
from fastcloze.models.batch import Outputs
from fastcloze.models.bundles.bundle import Bundle
from fastcloze.models.precisions import DEFAULT_INT16, EXACT, PRECISIONS, Precision
from fastcloze.models.weights import PrecisionError
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Device, DeviceError, parse_device
from fastcloze.runtime.self_check import needs_self_check

T = TypeVar("T")


def first_setup(config: EngineConfig) -> Setup:
    """Return the setup that a config asks for, before anything is known of the model."""
    device = parse_device(config.device)
    return _setup(config, device, _default_on(device))


def _default_on(device: Device) -> Precision:
    if device.precision != DEFAULT_INT16.name:
        return PRECISIONS[device.precision]
    return EXACT if kernels.why_unavailable() else DEFAULT_INT16


def _setup(config: EngineConfig, device: Device, default: Precision) -> Setup:
    precision = PRECISIONS[config.precision] if config.precision else default
    if not precision.is_for_gpus:
        if config.device not in {"auto", "cpu"}:
            named = Option("precision", precision.name)
            raise OptionError(named, "is for the CPU.", "On a GPU, use fp16.")
        device = Device()
    setup = Setup(device, precision, config.threads, config.tunings)
    setup.require_kernels()  # Before the model is downloaded.
    return setup


class SetupChoice:
    """One model's setups, from run to run. Only what the user has left open ever changes."""

    def __init__(self, config: EngineConfig, bundle: Bundle, *, has_exact_weights: bool) -> None:
        self._config, self._bundle, self._has_exact_weights = config, bundle, has_exact_weights
        # Each run starts from the usual setup, which a fallback changes for good.
        self.usual = self.latest = self.on(parse_device(config.device))
        self.has_run = False  # Once the usual setup has run, only the CPU's default may give way.
        self._begun_in: str | None = None  # The precision of the shards that this run adds to.
        self._too_sensitive: set[Outputs] = set()  # The CPU's default has failed for these alone.

    @property
    def is_default(self) -> bool:
        """Whether neither the user nor stored shards chose the latest run's precision."""
        return not (self._config.precision or self._begun_in)

    def on(self, device: Device) -> Setup:
        """Return the model's usual setup on a device."""
        default = _default_on(device)
        if not self._has_exact_weights:
            default = PRECISIONS[self._bundle.precisions[0]]
        elif default == DEFAULT_INT16 and not self._bundle.architecture.is_hand_built:
            default = EXACT
        return _setup(self._config, device, default)

    def keep_to(self, begun_in: str | None) -> None:
        """Run next in the precision of some stored shards, unless the user chose one."""
        begun_in = None if self._config.precision else begun_in
        if begun_in:
            self._require_resumable(PRECISIONS[begun_in])
        self._begun_in = begun_in

    def _require_resumable(self, precision: Precision) -> None:
        if not precision.is_for_gpus and self._config.device not in {"auto", "cpu"}:
            obstacle = f"is for the CPU. Resume it with {Option('device', 'cpu')}."
        elif precision.needs_kernels and (cause := kernels.why_unavailable()):
            obstacle = f"needs the compiled kernels, but {cause}"
        else:
            return
        raise FastclozeError(
            f"This run was begun in {precision.name}, which {obstacle}",
            f"To compute all of it again in another precision, add {OVERWRITE}.",
        )

    def next_for(self, outputs: Outputs) -> Setup:
        """Return the setup to try first for a run with these outputs."""
        if self._begun_in:
            precision = PRECISIONS[self._begun_in]
            device = self.usual.device if precision.is_for_gpus else Device()
            return replace(self.usual, device=device, precision=precision)
        if outputs in self._too_sensitive and self.usual.precision == DEFAULT_INT16:
            return replace(self.usual, precision=EXACT)
        return self.usual

    def first_that_works(self, outputs: Outputs, attempt: Callable[[Setup], T]) -> T:
        """Return what `attempt` gives for the first setup on which it does not fail."""
        while True:
            setup = self.next_for(outputs)
            try:
                result = attempt(setup)
            except (DeviceError, PrecisionError) as error:
                if not self._gives_way(setup, outputs, error):
                    raise
                continue
            self._explain(setup)
            self.latest = setup
            self.has_run |= not self._begun_in
            return result

    def _gives_way(self, setup: Setup, outputs: Outputs, error: FastclozeError) -> bool:
        """Change to what should be tried after `setup` has failed. Return False if nothing is."""
        fallback = setup.precision.fallback
        if self.has_run and setup.precision != DEFAULT_INT16:
            return False
        is_free = self.is_default and self._has_exact_weights
        if isinstance(error, PrecisionError) and is_free and fallback:
            log.warning(f"{error.cause} This run goes on in {fallback}, which is slower.")
            if setup.precision == DEFAULT_INT16 and (outputs.lens or outputs.least_temperature < 1):
                self._too_sensitive.add(outputs)
            else:
                self.usual = replace(setup, precision=PRECISIONS[fallback])
            return True
        if self._config.device == "auto" and not setup.device.is_reference:
            log.warning(f"There is an NVIDIA driver, but this run is on the CPU. {error}")
            self.usual = self.on(Device())
            return True
        return False

    def _explain(self, setup: Setup) -> None:
        """Say why a run that was given no precision does not take the device's default."""
        if self._begun_in and self._begun_in != self.usual.precision.name:
            log.info(f"This run keeps to {self._begun_in}, in which it was begun.")
        elif (
            self.has_run
            or not self.is_default
            or needs_self_check(setup)
            or self._bundle.architecture.backend
        ):
            return
        elif not self._bundle.architecture.is_hand_built:
            log.info(
                "This run is in fp32, because int16 needs the direct route, and this model is "
                "traced with optimum."
            )
        elif cause := kernels.why_unavailable():
            log.info(f"This run is in fp32, because int16 needs the compiled kernels, but {cause}")
