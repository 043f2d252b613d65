"""A job's share of a node: made-up cgroup files, Slurm's variable, and each session's threads."""

import os
from types import SimpleNamespace

import onnxruntime as ort
import psutil
import pytest

from fastcloze import Engine, FastclozeError
from fastcloze.runtime import cgroups
from fastcloze.runtime.device import count_cores
from fastcloze.runtime.network import Network
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import cloze_rows

GB = 10**9
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def in_cgroup(tmp_path, monkeypatch):
    """Put the process in a made-up group, on a node with 96 cores and 500 of 512 GB free."""
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(96)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 96)
    memory = SimpleNamespace(total=512 * GB, available=500 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(cgroups, "PROC", tmp_path / "proc")

    def write(version, files, own="/job/step", root="/"):
        groups, mounts = f"0::{own}\n", "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        if version == 1:
            groups = f"4:memory:{own}\n2:cpu,cpuacct:{own}\n0::/\n"
            for name, controllers in {"memory": "memory", "cpu": "cpu,cpuacct"}.items():
                mounts += (
                    f"31 20 0:3 {root} {tmp_path / name} rw - cgroup cgroup rw,{controllers}\n"
                )
        mounts += f"30 20 0:2 {root} {tmp_path / 'v2'} rw shared:4 - cgroup2 cgroup2 rw\n"
        for name, text in ({"proc/cgroup": groups, "proc/mountinfo": mounts} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")

    return write


def memory_files(version, group, limit, used, cached=0):
    """Two thirds of the page cache are active. In v1, a parent has no pages of its own."""
    prefix = "active_file 0\ninactive_file 0\ntotal_" if version == 1 else ""
    stat = f"{prefix}active_file {cached * 2 // 3}\n{prefix[-6:]}inactive_file {cached // 3}"
    if version == 1:
        files = {"limit_in_bytes": limit or V1_UNLIMITED, "usage_in_bytes": used, "stat": stat}
        return {f"memory/{group}/memory.{name}": text for name, text in files.items()}
    files = {"max": limit or "max", "current": used, "stat": stat}
    return {f"v2/{group}/memory.{name}": text for name, text in files.items()}


def cpu_files(version, group, quota):
    if version == 1:
        files = {"quota": quota or -1, "period": 100_000}
        return {f"cpu/{group}/cpu.cfs_{name}_us": text for name, text in files.items()}
    return {f"v2/{group}/cpu.max": f"{quota or 'max'} 100000"}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("job", "step", "total", "free"),
    [
        ((None, 9 * GB), (None, 2 * GB), 512, 500),
        ((16 * GB, 15 * GB, 12 * GB), (None, 2 * GB), 16, 13),
        ((16 * GB, 3 * GB), (8 * GB, 2 * GB), 8, 6),
        ((16 * GB, 15 * GB), (8 * GB, 2 * GB), 8, 1),  # Another step has taken the job's memory.
        ((16 * GB, 17 * GB), (None, 2 * GB), 16, 0),
        ((900 * GB, 2 * GB), (None, 2 * GB), 512, 500),
    ],
)
def test_the_tightest_memory_limit_binds(in_cgroup, version, job, step, total, free):
    in_cgroup(
        version, memory_files(version, "job", *job) | memory_files(version, "job/step", *step)
    )
    assert (cgroups.total_memory(), cgroups.free_memory()) == (total * GB, free * GB)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("own", "root"), [("/", "/"), ("/docker/abc", "/docker/abc")])
def test_a_container_sees_its_group_at_the_mount_point(in_cgroup, version, own, root):
    files = memory_files(version, ".", 4 * GB, GB) | cpu_files(version, ".", 200_000)
    in_cgroup(version, files, own, root)
    assert (cgroups.free_memory(), count_cores()) == (3 * GB, 2)


def test_a_system_without_cgroups_gives_the_whole_machine(in_cgroup):
    assert (cgroups.total_memory(), cgroups.free_memory(), count_cores()) == (
        512 * GB,
        500 * GB,
        96,
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("job", "step", "slurm", "cores"),
    [
        (None, None, "", 96),
        (400_000, None, "", 4),
        (400_000, 250_000, "8", 3),
        (None, 10_000, "", 1),
        (400_000, None, "2", 2),
        (None, None, "128", 96),
        (None, None, "0", 96),
    ],
)
def test_the_fewest_cores_bind(in_cgroup, monkeypatch, version, job, step, slurm, cores):
    in_cgroup(version, cpu_files(version, "job", job) | cpu_files(version, "job/step", step))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    assert count_cores() == cores


def test_a_model_beyond_the_jobs_memory_is_refused(in_cgroup, tmp_path):
    in_cgroup(2, memory_files(2, "job", GB // 2, 0))
    with pytest.raises(FastclozeError, match=r"job has 0\.5 GB of memory"):
        Engine(write_checkpoint(tmp_path / "m", "gpt2"), device="cpu", threads=1)


@pytest.mark.parametrize(("used", "concurrent_batches"), [(0, 2), (8 * GB, 1)])
def test_a_nearly_full_job_runs_one_batch_at_a_time(
    in_cgroup, tiny_model, monkeypatch, used, concurrent_batches
):
    in_cgroup(2, memory_files(2, "job", 8 * GB, used))
    seen, expect = [], Network.expect
    monkeypatch.setattr(Network, "expect", lambda self, n: seen.append(n) or expect(self, n))
    Engine(tiny_model, device="cpu", threads=2).score(cloze_rows(600, longest=30))
    assert seen[-1] == concurrent_batches


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(("threads", "slurm"), [(1, "64"), (None, "1")])
def test_every_session_of_an_export_keeps_to_the_threads(
    in_cgroup, tmp_path, monkeypatch, precision, threads, slurm
):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    monkeypatch.setenv("FASTCLOZE_CACHE", str(tmp_path / "cache"))
    counts, open_session = [], ort.InferenceSession

    def noting(graph, options, **others):
        counts.append(options.intra_op_num_threads)
        return open_session(graph, options, **others)

    monkeypatch.setattr(ort, "InferenceSession", noting)
    model = write_checkpoint(tmp_path / "m", "gpt2")
    Engine(model, device="cpu", precision=precision, threads=threads).score(cloze_rows(2))
    assert set(counts) == {1}
