"""A model as it is loaded from its bundle. `executor.py` puts it on a device and runs it."""

from dataclasses import dataclass

from fastcloze.engine.options import EngineConfig
from fastcloze.engine.setups import first_setup
from fastcloze.errors import log
from fastcloze.export.cache import ModelSource
from fastcloze.models.bundles.bundle import Bundle
from fastcloze.options import GPU_LIMITS, USUAL_LIMITS, SizeLimits
from fastcloze.text.tokens import Encoder


@dataclass(frozen=True)
class Model:
    name: str  # As the user gave it.
    source: ModelSource
    bundle: Bundle
    encoder: Encoder

    @property
    def has_exact_weights(self) -> bool:
        return self.source.has_fp32(self.bundle)

    def start_token(self, *, bos: bool) -> str | None:
        """Return the token that goes before each text, if one does."""
        return self.encoder.written(self.encoder.special.before if bos else []) or None


def load_model(name: str, config: EngineConfig, limits: SizeLimits | None = None) -> Model:
    """Open a model's bundle and tokenizer. If the cache lacks the bundle, it is exported first."""
    source = ModelSource(name, config.revision, trust_remote_code=config.trust_remote_code)
    bundle = source.bundle(setup := first_setup(config))
    limits = limits or (USUAL_LIMITS if setup.device.is_reference else GPU_LIMITS)
    for warning in bundle.warnings:
        if warning.concerns_every_run:
            log.warning(warning)
    return Model(name, source, bundle, Encoder(*bundle.vocabulary(), limits))
