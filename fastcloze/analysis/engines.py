"""A study loads a model only when it needs one."""

import os
from collections.abc import Callable

from fastcloze.engine.core import Core

ModelLike = str | os.PathLike[str] | Core | Callable[[], Core]


def load_engine(model: ModelLike) -> Core:
    if isinstance(model, Core):
        return model
    return model() if callable(model) else Core(model)
