"""Building the library, and what is left to a user without it."""

import os
import re
import subprocess
from pathlib import Path

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, kernels
from fastcloze.kernels import build
from tests.support.causal_variants import largest_errors, open_network
from tests.support.helpers import SMALL, reference

HERE = Path(__file__).parent


def test_our_declarations_agree_with_onnx_runtimes_header(tmp_path):
    if not (header := os.environ.get("FASTCLOZE_TEST_ORT_HEADER")):
        pytest.skip("FASTCLOZE_TEST_ORT_HEADER does not name an onnxruntime_c_api.h")
    checks = []
    declared = (build.SOURCES / "onnxruntime.h").read_text()
    for fields, name in re.findall(r"typedef struct \{([^}]*)\} (Api|CustomOp);", declared):
        checks += [
            f"SAME({name}, Ort{name}, {f});" for f in re.findall(r"\(\*([A-Z]\w+)\)", fields)
        ]
    assert len(checks) > 20
    (tmp_path / "fields.h").write_text("\n".join(checks))
    includes = [f'-DREAL_HEADER="{header}"', "-I", tmp_path, "-I", build.SOURCES]
    subprocess.run(["cc", "-fsyntax-only", *includes, HERE / "check_interface.c"], check=True)


@pytest.mark.skipif(bool(build.unsupported_platform()), reason="nothing is built here")
@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-cc", "there was no C compiler"), ("false", "false failed")]
)
def test_a_failed_build_names_its_cause(tmp_path, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(build.BuildError, match=cause):
        build.build(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def no_library(tmp_path_factory, monkeypatch):
    build.library_name()  # It is worked out once, from the real source.
    monkeypatch.setattr(build, "SOURCES", tmp_path_factory.mktemp("kernels"))
    monkeypatch.setattr(build, "unsupported_platform", lambda: None)
    (build.SOURCES / build.FAILURE).write_text("there was no C compiler")


def test_int16_is_refused_without_the_library_before_any_download(no_library):
    with pytest.raises(FastclozeError, match=r"no C compiler.*python -m fastcloze\.kernels"):
        Engine("no/such-model", precision="int16")


def test_int16_is_refused_on_arm64(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(FastclozeError, match=r'x86-64, and this is \w+ on aarch64.*"fp32"'):
        Engine("no/such-model", precision="int16")


def test_int8_runs_without_the_library(no_library, checkpoint):
    assert kernels.instruction_set() is None
    expected = pl.DataFrame(reference("scores")[SMALL])
    found = Engine(SMALL, precision="int8").score(expected.select("context", "target"))
    errors = (found["surprisal_bits"] - expected["l2r"]).abs() / expected["n_pieces"]
    assert 0.001 < errors.mean() < 0.1
    assert max(largest_errors(open_network(checkpoint("llama"), "int8"), "llama")) < 0.3


def test_a_mistyped_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FASTCLOZE_INSTRUCTION_SET", "AVX2")
    with pytest.raises(FastclozeError, match=r"cannot be 'AVX2'\. Choose from avx2"):
        kernels.instruction_set()
