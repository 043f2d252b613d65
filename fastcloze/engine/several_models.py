"""The models that a command is given, which are loaded one at a time."""

import glob
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from fastcloze.engine.cluster.executor import RayExecutor, check_cluster_options
from fastcloze.engine.executor import Executor
from fastcloze.engine.model import load_model
from fastcloze.engine.options import EngineConfig
from fastcloze.errors import FastclozeError
from fastcloze.paths import as_glob, natural_order


def load_executor(name: str, config: EngineConfig, progress: bool = False) -> Executor:
    if config.workers is None and config.ray_address is None:
        return Executor(load_model(name, config), config, shows_progress=progress)
    check_cluster_options(config)
    return RayExecutor(load_model(name, config), config, shows_progress=progress)


def model_names(given: str) -> list[str]:
    """Return the names in `A,B`, with each pattern such as `run/checkpoint-*` as its folders."""
    if Path(given).is_dir():
        return [given]
    if "," in given:
        return [name for part in given.split(",") for name in model_names(part.strip())]
    if glob.escape(given) == given:
        return [given]
    folders = [name for name in glob.glob(as_glob(given)) if Path(name).is_dir()]  # noqa: PTH207
    if not folders:
        raise FastclozeError(f"No folder matches the model pattern {given}.", "Check the path.")
    return sorted(folders, key=natural_order)


class Models:
    """A command's models, by the names that the `model` column is to have."""

    def __init__(
        self,
        given: Sequence[str | Executor],
        config: EngineConfig,
        *,
        progress: bool = False,
        as_list: bool = False,
    ) -> None:
        """A name is loaded with `config`. An executor is an Engine's, and has its own settings."""
        named: list[tuple[str, Callable[[], Executor]]] = []
        for model in given:
            if isinstance(model, str):
                named += [
                    (n, partial(load_executor, n, config, progress)) for n in model_names(model)
                ]
            else:
                revision = model.config.revision
                name = f"{model.model.name}@{revision}" if revision else model.model.name
                named.append((name, partial(_lent, model)))
        self.names = [name for name, _ in named]
        is_distinct = len(set(map(str.casefold, self.names))) == len(named)
        if not (named and is_distinct and (all(self.names) or self.names == given)):
            raise FastclozeError(
                "The models need different names, as in A,B@REVISION, and none empty."
            )
        is_one = len(given) == 1 and (isinstance(given[0], Executor) or self.names == [*given])
        self.are_listed = as_list or not is_one  # If so, even a table of one has a `model` column.
        self._stays_loaded = len(named) == 1 and isinstance(given[0], Executor)
        # Of several, none is kept, so that a hundred checkpoints take no more memory than one.
        self._loaders = {name: load if len(named) > 1 else cache(load) for name, load in named}

    @contextmanager
    def loaded(self, name: str) -> Iterator[Executor]:
        """Yield a model, and take it off the device afterwards. An error is given its name."""
        try:
            executor = self._loaders[name]()
            try:
                yield executor
            finally:
                if not self._stays_loaded:
                    executor.close()
        except FastclozeError as error:
            if len(self.names) > 1:
                error.cause = f"{name} failed: {error.cause}"
            raise


def _lent(executor: Executor) -> Executor:
    return executor
