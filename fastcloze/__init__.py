"""High-throughput surprisal and hidden layers from masked and causal language models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastcloze.engine.checks import forks  # It must see a fork before the first Engine, too.
from fastcloze.errors import FastclozeError
from fastcloze.version import __version__

if TYPE_CHECKING:
    from fastcloze.analysis.choice.study import choose
    from fastcloze.analysis.predict import predict
    from fastcloze.analysis.priming.stimuli import stimuli
    from fastcloze.analysis.priming.study import prime
    from fastcloze.analysis.similarity.metrics import change_metrics, rating_metrics
    from fastcloze.analysis.similarity.study import similarity
    from fastcloze.engine.api import Engine
    from fastcloze.tables.footer import provenance, scan
    from fastcloze.tables.read.options import ReadOptions

# ONNX Runtime reports its use to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `fastcloze --help` loads no heavy module.
_HOMES = {
    "predict": "analysis.predict",
    "choose": "analysis.choice.study",
    "prime": "analysis.priming.study",
    "stimuli": "analysis.priming.stimuli",
    "similarity": "analysis.similarity.study",
    "change_metrics": "analysis.similarity.metrics",
    "rating_metrics": "analysis.similarity.metrics",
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
