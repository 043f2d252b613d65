"""Full disks, network mounts, Windows and S3 addresses, each stood in for on this machine."""

import errno
import ntpath
import os
import resource
import stat
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fastcloze import Engine, FastclozeError, files, prime, scan, similarity, stimuli
from fastcloze.engine.cluster.connect import loopback_only
from fastcloze.paths import S3Path, as_path
from tests.support.helpers import EXAMPLES, ROOT, cloze_rows
from tests.support.internals import write_rows

ROWS = cloze_rows(4)
STIMULI = ROOT / "tests/stored/inputs/stimuli.csv"
RUNS = {
    "prime": lambda model, out: prime(STIMULI, out, models=model, scenarios="word"),
    "similarity": lambda model, out: similarity(
        EXAMPLES / "pairs.tsv", out, model=model, layers="last", submission=True
    ),
    "stimuli": lambda model, out: stimuli(
        EXAMPLES / "triples.csv", EXAMPLES / "corpus.txt", out, models=model
    ),
    "score": lambda model, out: write_rows(model, ROWS, out),
}


@contextmanager
def disk_full_from(name):
    """From the file of this name on, the system itself refuses to let any file grow."""
    limits, sound = resource.getrlimit(resource.RLIMIT_FSIZE), files.temporary_name

    def filling(path):
        if path.name == name:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
        return sound(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "temporary_name", filling)
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "out", "name"),
    [
        ("prime", "out", "stimuli.parquet"),
        ("prime", "out", "trials.parquet"),
        ("prime", "out", "summary.csv"),
        ("prime", "out", "facilitation.png"),
        ("similarity", "out", "pairs.parquet"),
        ("similarity", "out", "last_subtask1.tsv"),
        ("similarity", "out", "predictions.svg"),
        ("stimuli", "x.parquet", "x.parquet"),
        ("score", "x.csv", "x.csv"),
    ],
)
def test_a_full_disk_is_named_as_the_cause(tiny, tmp_path, command, out, name):
    with pytest.raises(FastclozeError) as caught, disk_full_from(name):
        RUNS[command](tiny, tmp_path / out)
    assert f"Cannot write to {tmp_path / out}: File too large." in str(caught.value)
    assert not [*tmp_path.rglob(name), *tmp_path.rglob("*-tmp")]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_full_cache_disk_blames_the_cache(tiny_model, tmp_path, monkeypatch, precision):
    monkeypatch.setenv("FASTCLOZE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(FastclozeError) as caught, disk_full_from(f"weights.{precision}.bin"):
        Engine(tiny_model, device="cpu", precision=precision).score(ROWS, out=tmp_path / "out")
    assert f"the model cache {tmp_path / 'cache'}: File too large. Make room" in str(caught.value)
    assert not list(tmp_path.rglob("*-tmp"))


def test_a_study_removes_the_temporary_files_of_a_killed_run(tiny, tmp_path):
    for path in tmp_path / "pairs.parquet", tmp_path / "submission/last_subtask1.tsv":
        path.parent.mkdir(exist_ok=True)
        files.temporary_name(path).touch()
    RUNS["similarity"](tiny, tmp_path)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_mount_that_cannot_sync_folders(tiny, tmp_path, monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    if number == errno.EIO:  # That is a failing disk, and must not be passed over.
        with pytest.raises(FastclozeError, match="Input/output error"):
            tiny.score(ROWS, out=tmp_path / "out")
    else:
        tiny.score(ROWS, out=tmp_path / "out")
        assert len(scan(tmp_path / "out").collect()) == 4


@pytest.mark.parametrize("paths", [os.path, ntpath], ids=["here", "windows"])
def test_ray_finds_the_scratch_home(paths, monkeypatch):
    """Ray's usage_stats_head.py looks for this file by `os.path.expanduser`."""
    monkeypatch.setenv("USERPROFILE", "C:\\Users\\ann")
    with loopback_only():
        assert Path(paths.expanduser("~/ray_bootstrap_config.yaml")).is_file()
    assert os.environ["USERPROFILE"] == "C:\\Users\\ann"


def test_an_s3_address_is_never_a_local_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s3:/lab").mkdir(parents=True)  # Version 0.1 made this for `export --out s3://lab`.
    assert as_path("s3://lab/rows") == as_path(Path("s3://lab/rows")) == S3Path("lab/rows")
    with pytest.raises(FastclozeError, match="A model cannot be on S3"):
        Engine("s3://lab")
    Path("s3:/lab/corpus.txt").touch()
    with pytest.raises(FastclozeError, match="The corpus cannot be on S3"):
        stimuli(EXAMPLES / "triples.csv", "s3://lab/corpus.txt", models=tiny)


class BucketInFrankfurt(BaseHTTPRequestHandler):
    """As S3 does, it answers a request that is signed for another region with 301 and its own."""

    def do_HEAD(self):
        self.send_response(200 if "/eu-central-1/s3/" in self.headers["Authorization"] else 301)
        self.send_header("x-amz-bucket-region", "eu-central-1")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def test_a_bucket_in_another_region_is_found(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), BucketInFrankfurt) as server:
        settings = {
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.server_port}",
            "AWS_REGION": "us-west-2",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            path = as_path("s3://lab/rows.parquet")
            assert path.is_file()
            assert path.file_system.region == "eu-central-1"
        finally:
            server.shutdown()
