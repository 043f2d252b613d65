"""Join a Ray cluster, or start a local Ray that contacts nothing outside the machine."""

import atexit
import logging
import os
import secrets
import shutil
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastcloze.errors import FastclozeError, Option
from fastcloze.lazy import ray

# Ray would otherwise look for a TPU, which means asking a cloud's metadata address.
NO_TPU = {"TPU": 0}

_TOKEN = secrets.token_hex(32)  # Ray reads it once in a process.
_started: dict[str, Any] = {}  # What we connected to. Ray allows one connection in a process.


@contextmanager
def loopback_only() -> Iterator[None]:
    """The environment in which to import and start Ray.

    With statistics and the dashboard off, Ray still asks cloud metadata addresses what it runs on,
    unless its home has a cluster config. So it gets a scratch home, and pointers to the real one.
    """
    home = Path(tempfile.mkdtemp(prefix="fastcloze-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    defaults = {
        "RAY_AUTH_TOKEN": _TOKEN,
        "PYTHONUSERBASE": site.getuserbase(),
        "AWS_CONFIG_FILE": str(Path.home() / ".aws" / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(Path.home() / ".aws" / "credentials"),
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
    }
    before = dict(os.environ)
    os.environ.update(
        defaults | before,
        HOME=str(home),
        USERPROFILE=str(home),  # On Windows, Python finds the home folder by this and not by HOME.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    try:
        yield
    finally:
        for name in set(os.environ) - set(before):
            del os.environ[name]
        os.environ.update(before)


def connect(address: str | None, n_cpus: int, n_gpus: int) -> bool:
    """Returns whether the Ray is our own local one. One that the program has started is used."""
    if address is None:
        with loopback_only():
            if not ray.is_initialized() or _outgrown(n_cpus, n_gpus):
                ray.shutdown()
                sizes = {"num_cpus": n_cpus, "num_gpus": n_gpus, "resources": NO_TPU}
                _init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **sizes)
    else:
        if ray.is_initialized() and _started.get("address", address) != address:
            ray.shutdown()
        if not ray.is_initialized():
            _init(address)
    return _started == {"address": "local", "node": ray.get_runtime_context().get_node_id()}


def _outgrown(n_cpus: int, n_gpus: int) -> bool:
    have = ray.cluster_resources()
    is_small = have.get("CPU", 0) < n_cpus or have.get("GPU", 0) < n_gpus
    return _started.get("node") == ray.get_runtime_context().get_node_id() and (
        is_small or _started["address"] != "local"
    )


def _init(address: str, **options: Any) -> None:
    on_term = signal.getsignal(signal.SIGTERM)
    is_terminated = False
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except SystemExit:  # Ray's answer to SIGTERM, which the program should answer.
        is_terminated = True
        raise
    except (OSError, RuntimeError, ValueError) as error:
        hint = f"Check {Option('ray_address')} with `ray status`."
        hint = f"Drop {Option('workers')}." if address == "local" else hint
        cause = " ".join(str(error).split())[:800].rstrip(" .")
        raise FastclozeError(f"Cannot use Ray at {address}: {cause}.", hint) from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)  # Ray puts its own in.
        if is_terminated:
            signal.raise_signal(signal.SIGTERM)
    _started.update(address=address, node=ray.get_runtime_context().get_node_id())
