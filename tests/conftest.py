import functools
import os

import pytest

from fastcloze import Engine
from fastcloze.limits import SizeLimits
from fastcloze.runtime.network import Network
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import BASE, SMALL


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FASTCLOZE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small random checkpoint of the given architecture."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return functools.cache(lambda kind="bert": write_checkpoint(folder / f"{kind}", kind))


@pytest.fixture(scope="session")
def tiny_model(checkpoint):
    return checkpoint("bert")


@pytest.fixture(scope="session")
def tiny(tiny_model):
    return Engine(tiny_model, device="cpu")


@pytest.fixture(scope="session")
def small():
    return Engine(SMALL, device="cpu")


@pytest.fixture(scope="session")
def base():
    return Engine(BASE, device="cpu")


@pytest.fixture
def sequences_run(monkeypatch):
    """The token ids of every batch that reaches the model."""
    seen, run = [], Network.run

    def noting(network, batch, *arguments, **options):
        seen.append(batch.ids)
        return run(network, batch, *arguments, **options)

    monkeypatch.setattr(Network, "run", noting)
    return seen


@pytest.fixture
def set_limits(monkeypatch):
    """Give an engine other `SizeLimits`, for the rest of a test."""
    return lambda engine, **sizes: monkeypatch.setattr(
        engine.encoder, "limits", SizeLimits(**sizes)
    )
