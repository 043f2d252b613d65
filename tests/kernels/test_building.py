"""Building the library, and what is left to a user without it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, kernels
from fastcloze.kernels import build
from tests.support.causal_variants import largest_errors, open_network
from tests.support.helpers import SMALL, cloze_rows, reference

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
def old_assembler(tmp_path_factory, monkeypatch):
    """gcc finds it first. Like binutils 2.35, it knows no AVX-VNNI, which gcc marks with {vex}."""
    if build.unsupported_platform() or not shutil.which("gcc"):
        pytest.skip("it needs gcc, on a system that the kernels are for")
    program = tmp_path_factory.mktemp("tools") / "as"
    program.write_text(
        "#!/bin/sh\nfor last; do :; done\n"
        """if grep -q '{vex}' "$last"; then\n"""
        """echo "$last:9: Error: unsupported instruction vpdpwssd" >&2; exit 1; fi\n"""
        f'exec {shutil.which("as")} "$@"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("CC", f"gcc -B {program.parent}")


def test_a_set_that_the_assembler_lacks_is_left_out(tmp_path, old_assembler):
    library, (notice,) = build.build(tmp_path, ["-O0"])
    assert re.search("avx_vnni are left out.*unsupported instruction vpdpwssd", notice)
    symbols = subprocess.check_output(["nm", "--defined-only", library], text=True).split()
    assert build.INSTRUCTION_SETS.keys() - set(symbols) == {"avx_vnni"}


def test_no_set_is_left_out_where_warnings_are_errors(tmp_path, old_assembler):
    with pytest.raises(build.BuildError, match="unsupported instruction vpdpwssd"):
        build.build(tmp_path, ["-O0", "-Werror"])


@pytest.fixture
def no_library(tmp_path_factory, monkeypatch):
    build.library_name()  # It is worked out once, from the real source.
    monkeypatch.setattr(build, "SOURCES", tmp_path_factory.mktemp("kernels"))
    monkeypatch.setattr(build, "unsupported_platform", lambda: None)
    (build.SOURCES / build.FAILURE).write_text("there was no C compiler")


def test_int16_is_refused_without_the_library_before_any_download(no_library):
    with pytest.raises(FastclozeError, match=r"no C compiler.*python -m fastcloze\.kernels"):
        Engine("no/such-model", precision="int16")


def test_the_default_is_fp32_without_the_library_and_says_why(tiny_model, no_library, caplog):
    caplog.set_level("INFO", "fastcloze")
    engine = Engine(tiny_model, device="cpu")
    for _ in range(2):
        engine.score(cloze_rows(2))
    (line,) = [line for line in caplog.messages if "fp32" in line]
    assert (engine.precision, "no C compiler" in line) == ("fp32", True)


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
