"""A node without a network, after a login node has filled the hub's cache from a loopback hub."""

import errno
import fcntl
import hashlib
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub.constants
import huggingface_hub.errors
import pytest
from filelock import FileLock
from safetensors.numpy import load_file, save_file

from fastcloze import Engine, FastclozeError, locks
from fastcloze.export.cache import ModelSource
from fastcloze.export.checkpoint import Checkpoint
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import EXAMPLES, assert_same_rows, cloze_rows, fastcloze, wait_for
from tests.support.internals import bundle_of

NAME, COMMIT = "lab/model", "a" * 40
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
# What transformers fetches for a sharded model and its tokenizer.
LOADED = ["config.json", "tokenizer.json", "tokenizer_config.json", INDEX, *SHARDS]


class Hub(BaseHTTPRequestHandler):
    """The part of the hub's interface that a download uses, for the files in `server.folder`."""

    def do_GET(self):
        path = urlsplit(self.path).path
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if "/resolve/" in path:
            body = files[path.rpartition("/")[2]]
        elif "/tree/" in path:
            listed = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            body = json.dumps(listed).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCLOZE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = write_checkpoint(tmp_path / "repository", "gpt2")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: SHARDS[number % 2] for number, name in enumerate(tensors)}
    for shard in SHARDS:
        save_file({name: tensors[name] for name in places if places[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "LICENSE.txt").write_text("MIT")
    (folder / "model-00001-of-00001.safetensors").write_text("Left from an earlier upload.")
    return folder


@contextmanager
def serving(folder, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def download_and_go_offline(folder, names, monkeypatch):
    with serving(folder, monkeypatch) as address:
        huggingface_hub.snapshot_download(NAME, allow_patterns=names, endpoint=address, token=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_the_modules_of_sentence_transformers_need_not_be_cached(repository, monkeypatch):
    (repository / "modules.json").write_text("[]")
    download_and_go_offline(repository, LOADED, monkeypatch)
    assert not Checkpoint(NAME).is_sentence_encoder()


def test_what_transformers_has_cached_is_enough(repository, monkeypatch):
    download_and_go_offline(repository, LOADED, monkeypatch)
    (repository / "model-00001-of-00001.safetensors").unlink()
    offline, local = (Engine(model, device="cpu") for model in (NAME, repository))
    assert bundle_of(offline).revision == COMMIT
    assert_same_rows(offline.score(cloze_rows(4)), local.score(cloze_rows(4)), 0)


@pytest.mark.skipif(
    not hasattr(huggingface_hub.errors, "IncompleteSnapshotError"),
    reason="this huggingface_hub keeps no list of a repository's files",
)
@pytest.mark.parametrize("absent", [["tokenizer_config.json"], SHARDS[1:], [INDEX, *SHARDS]])
def test_a_needed_file_that_is_not_cached_is_blamed_on_the_connection(
    repository, monkeypatch, absent
):
    download_and_go_offline(
        repository, [name for name in LOADED if name not in absent], monkeypatch
    )
    with pytest.raises(FastclozeError, match=r"^lab/model is not a folder.*offline machine"):
        Engine(NAME, device="cpu")


class RefusingProxy(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(403)

    do_GET = do_HEAD = do_CONNECT

    def log_message(self, *arguments):
        pass


@pytest.fixture
def refused(tmp_path):
    """Run `score` in a process whose every request is answered 403, by a proxy or by the hub."""

    def run(name, *, by_a_proxy, ok):
        with ThreadingHTTPServer(("127.0.0.1", 0), RefusingProxy) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            address = f"http://127.0.0.1:{server.server_port}"
            env = {k: v for k, v in os.environ.items() if not re.search("(?i)proxy|^HF_", k)}
            env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": address}
            if by_a_proxy:
                env |= {"HTTPS_PROXY": address, "HF_ENDPOINT": address.replace("http", "https")}
            try:
                return fastcloze("score", EXAMPLES / "cloze.csv", "-m", name, env=env, ok=ok)
            finally:
                server.shutdown()

    return run


def test_a_cached_model_runs_behind_a_proxy_that_refuses_the_hub(repository, monkeypatch, refused):
    download_and_go_offline(repository, LOADED, monkeypatch)
    assert "surprisal_bits" in refused(NAME, by_a_proxy=True, ok=True).stdout


@pytest.mark.parametrize("by_a_proxy", [False, True])
def test_a_refusal_says_whose_it_is(repository, refused, by_a_proxy):
    message = refused(NAME, by_a_proxy=by_a_proxy, ok=False).stderr
    assert "403" in message
    assert ("the proxy said" in message, "hf auth login" in message) == (by_a_proxy, not by_a_proxy)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def test_a_disk_without_locks_takes_the_download_the_cache_and_the_output(
    repository, tmp_path, monkeypatch, number
):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    (repository / "model-00001-of-00001.safetensors").unlink()
    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".lock").touch()  # As a killed run leaves it.
    with serving(repository, monkeypatch) as address:
        download = partial(huggingface_hub.snapshot_download, endpoint=address, token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        engine = Engine(NAME, device="cpu", precision="fp16")
        found = engine.score(cloze_rows(4), out=tmp_path / "out")
    assert found.collect()["status"].to_list() == ["ok"] * 4


def test_two_exports_take_turns_on_a_disk_without_locks(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FASTCLOZE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(locks, "has_locks", lambda folder: False)
    source = ModelSource(str(write_checkpoint(tmp_path / "m")))
    with ThreadPoolExecutor(1) as pool:
        with locks.cache_lock(source.bundle().folder, "exporting"):
            export = pool.submit(source.bundle, refresh=True)
            wait_for(lambda: "Waiting" in caplog.text or export.done())
            assert not export.done()
        assert export.result(timeout=60).precisions == ["fp32"]


def test_a_wait_names_the_work_and_the_lock_whose_removal_ends_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FASTCLOZE_CACHE", str(tmp_path / "cache"))
    source = ModelSource(str(write_checkpoint(tmp_path / "m")))
    lock = Path(f"{source.bundle().folder}.lock")
    with ThreadPoolExecutor(1) as pool, FileLock(lock):
        export = pool.submit(source.bundle, refresh=True)
        wait_for(lambda: "Waiting" in caplog.text or export.done())
        assert f"is exporting {source.name}." in caplog.text
        assert f"remove {lock}." in caplog.text
        assert not export.done()
        lock.unlink()
        assert export.result(timeout=60).precisions == ["fp32"]
