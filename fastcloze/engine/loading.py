"""Load a model, and give it the executor that its config asks for."""

from dataclasses import replace
from typing import Any

from fastcloze.engine.cluster.executor import RayExecutor, check_cluster_options
from fastcloze.engine.executor import Executor
from fastcloze.engine.model import load_model
from fastcloze.engine.options import EngineConfig


def load_executor(model: str, config: EngineConfig, progress: bool = False) -> Executor:
    if config.workers is None and config.ray_address is None:
        return Executor(load_model(model, config), shows_progress=progress)
    check_cluster_options(config)
    return RayExecutor(load_model(model, config), shows_progress=progress)


class Setting:
    """An attribute of an Engine that stands for the field of its config with the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, engine: Any, owner: type) -> Any:
        return self if engine is None else vars(engine.executor.model.config)[self._name]

    def __set__(self, engine: Any, value: Any) -> None:
        executor = engine.executor
        config = replace(executor.model.config, **{self._name: value})
        if config != executor.model.config:
            executor.close()  # What is loaded was made for the old value.
            executor.model = replace(executor.model, config=config)
            executor.setup = replace(executor.setup, threads=config.threads)
