"""High-throughput surprisal and hidden layers from masked and causal language models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastcloze import forks  # It must see a fork before the first Engine, too.
from fastcloze.errors import FastclozeError
from fastcloze.version import __version__

if TYPE_CHECKING:
    from fastcloze.engine.api import Engine
    from fastcloze.studies.choice.study import choose
    from fastcloze.studies.predict import predict
    from fastcloze.studies.priming.stimuli import stimuli
    from fastcloze.studies.priming.study import prime
    from fastcloze.studies.similarity.metrics import change_metrics, rating_metrics
    from fastcloze.studies.similarity.study import similarity
    from fastcloze.tables.footer import provenance, scan
    from fastcloze.tables.read.options import ReadOptions

# ONNX Runtime reports its use to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `fastcloze --help` loads no heavy module.
_HOMES = {
    "predict": "studies.predict",
    "choose": "studies.choice.study",
    "prime": "studies.priming.study",
    "stimuli": "studies.priming.stimuli",
    "similarity": "studies.similarity.study",
    "change_metrics": "studies.similarity.metrics",
    "rating_metrics": "studies.similarity.metrics",
    "Engine": "engine.api",
    "ReadOptions": "tables.read.options",
    "provenance": "tables.footer",
    "scan": "tables.footer",
}
__all__ = ["FastclozeError", "__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastcloze' has no attribute {name!r}")
    return getattr(import_module(f"fastcloze.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
