"""A model as it is loaded from its bundle. `executor.py` puts it on a device and runs it."""

from copy import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fastcloze.bundles.bundle import Bundle
from fastcloze.bundles.cache import ModelSource
from fastcloze.bundles.warnings import TextWarnings
from fastcloze.engine.checks.accuracy import HeldOutText
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.options import EngineConfig
from fastcloze.errors import FastclozeError, log, option
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.models.weights import Weights
from fastcloze.options import USUAL_LIMITS, SizeLimits
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Device, parse_device
from fastcloze.runtime.network import Network


@dataclass(frozen=True)
class Model:
    name: str  # A hub name, or a folder's whole path.
    config: EngineConfig
    source: ModelSource
    bundle: Bundle
    encoder: Encoder
    held_out: HeldOutText
    has_exact_weights: bool
    weights: dict[str, Weights] = field(default_factory=dict)  # Those opened so far, by precision.

    def setup_on(self, device: Device) -> Setup:
        """Give a device's setup. A bundle without fp32 weights runs in those that it has."""
        usual = device.precision if self.has_exact_weights else self.bundle.precisions[0]
        return _setup(self.config, device, usual)

    def weights_for(self, setup: Setup) -> Weights:
        name, stored_as = setup.precision.name, setup.precision.weights
        if stored_as not in self.weights:
            self.weights[stored_as] = self.source.weights(self.bundle, name, setup.threads)
        return self.weights[stored_as]


def load_model(name: str, config: EngineConfig, limits: SizeLimits = USUAL_LIMITS) -> Model:
    """Open a model's bundle and tokenizer. If the cache lacks the bundle, it is exported first."""
    device = parse_device(config.device)
    source = ModelSource(name, config.revision, trust_remote_code=config.trust_remote_code)
    bundle = source.bundle(_setup(config, device, device.precision))
    for warning in bundle.model_warnings:
        log.warning(warning)
    encoder = Encoder(*bundle.vocabulary(), limits)
    held_out_encoder = copy(encoder)  # That text is not the user's, and draws no warning.
    encoder.text_warnings = TextWarnings(
        bundle.text_warnings, encoder.tokenizer, bundle.configured_steps
    )
    in_fp32 = partial(_in_fp32, source, bundle, config.threads)
    has_exact_weights = source.has_fp32(bundle)
    held_out = HeldOutText(held_out_encoder, bundle, in_fp32 if has_exact_weights else None)
    name = str(Path(source.name).resolve()) if Path(source.name).is_dir() else source.name
    return Model(name, config, source, bundle, encoder, held_out, has_exact_weights)


def _setup(config: EngineConfig, device: Device, usual_precision: str) -> Setup:
    precision = PRECISIONS[config.precision or usual_precision]
    if not precision.is_for_gpus:
        if config.device not in {"auto", "cpu"}:
            raise FastclozeError(
                f"{option('precision', precision.name)} is for the CPU. On a GPU, use fp16."
            )
        device = Device()
    setup = Setup(device, precision, config.threads, config.tunings)
    setup.require_kernels()  # Before the model is downloaded.
    return setup


def _in_fp32(source: ModelSource, bundle: Bundle, threads: int | None) -> Network:
    setup = Setup(Device(), EXACT, threads, skips_prepacking=True)
    return Network(bundle.architecture, source.weights(bundle, EXACT.weights, threads), setup)
