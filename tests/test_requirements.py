"""What is installed on each platform, and what the `gpu` tests can do without."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize("extra", [None, "cuda", "cuda12"])
@pytest.mark.parametrize(
    ("system", "machine", "runtime"),
    [
        ("linux", "x86_64", "onnxruntime-gpu"),
        ("win32", "AMD64", "onnxruntime-gpu"),
        ("linux", "aarch64", "onnxruntime"),
        ("win32", "ARM64", "onnxruntime"),
        ("darwin", "arm64", "onnxruntime"),
        ("darwin", "x86_64", "onnxruntime"),
    ],
)
def test_exactly_one_runtime_is_installed(system, machine, runtime, extra):
    listed = PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, [])
    platform = {"sys_platform": system, "platform_machine": machine}
    names = {
        r.name for r in map(Requirement, listed) if not r.marker or r.marker.evaluate(platform)
    }
    assert names & {"onnxruntime", "onnxruntime-gpu"} == {runtime}


def test_the_oldest_versions_that_are_tested_are_the_floors():
    floors = {r.name: str(r.specifier) for r in map(Requirement, PROJECT["dependencies"])}
    lines = (ROOT / "tests/floors.txt").read_text().splitlines()
    tested = dict(line.split("==") for line in lines if not line.startswith("#"))
    assert set(tested) == {"numpy", "onnxruntime-gpu", "polars", "pyarrow"}
    assert all(floors[name] == f">={version}" for name, version in tested.items())


def test_a_tokenizers_without_encode_is_kept_out():
    (tokenizers,) = (r for r in map(Requirement, PROJECT["dependencies"]) if r.name == "tokenizers")
    assert list(tokenizers.specifier.filter(["0.22.0", "0.23.3", "1.0.0", "1.0.1"])) == [
        "0.22.0",
        "0.23.3",
    ]


def test_the_gpu_tests_are_collected_without_the_packages_that_a_gpu_machine_may_lack():
    absent = ["polars", "hypothesis", "pandas", "duckdb", "openpyxl", "spacy", "ray"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import pytest; "
        "sys.exit(pytest.main(['-m', 'gpu', '--collect-only', '-q', '--disable-plugin-autoload']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_gpu.py::test_scores_match_the_cpu" in done.stdout
