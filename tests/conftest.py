import functools
import os

import pytest

from fastcloze import Engine
from fastcloze.engine.executor import Executor
from fastcloze.options import SizeLimits
from fastcloze.runtime.backends import onnx_cpu
from fastcloze.runtime.network import Network
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import BASE, SMALL
from tests.support.internals import encoder_of, executor_of


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """A new model cache for each run. Its xdist workers share it, so a model is exported once."""
    folder = tmp_path_factory.getbasetemp()
    run_folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    (cache := run_folder / "cache").mkdir(exist_ok=True)
    os.environ["FASTCLOZE_CACHE"] = str(cache)


@pytest.fixture(scope="session", autouse=True)
def _no_spinning():
    """Under xdist, an idle thread of ONNX Runtime would spin on a core that another test needs."""
    usual = onnx_cpu.session_options

    def without_spinning(*arguments):
        options = usual(*arguments)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr(onnx_cpu, "session_options", without_spinning)
        yield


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
    return Engine(tiny_model, device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def small():
    return Engine(SMALL, device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def base():
    return Engine(BASE, device="cpu", precision="fp32")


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
def set_network(monkeypatch):
    """Make an engine run on another kind of `Network`, for the rest of a test."""

    def replace_network(engine, make_network):
        model, config = executor_of(engine).model, executor_of(engine).config
        monkeypatch.setattr(engine, "_executor", Executor(model, config, make_network=make_network))

    return replace_network


@pytest.fixture
def set_limits(monkeypatch):
    """Give an engine other `SizeLimits`, for the rest of a test."""
    return lambda engine, **sizes: monkeypatch.setattr(
        encoder_of(engine), "limits", SizeLimits(**sizes)
    )
