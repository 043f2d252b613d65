"""Installed outside the checkout, it scores the example."""

import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import EXAMPLES, ROOT, SMALL


@pytest.mark.full
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_scores_the_example(tmp_path, route):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)

    run(sys.executable, "-m", "venv", "venv")
    pip, package = tmp_path / "venv/bin/pip", f"git+{ROOT.as_uri()}"
    if route == "wheel":
        run(pip, "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(pip, "install", package)
    shutil.copy(EXAMPLES / "cloze.csv", tmp_path)
    command = tmp_path / "venv/bin/fastcloze", "score", "cloze.csv", "-m", SMALL
    assert "ok 9" in run(*command).stderr
    assert "ok 9" in run(*command, "--precision", "int16").stderr
    assert "torch" not in run(pip, "freeze").stdout
