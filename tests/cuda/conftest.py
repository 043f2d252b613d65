import json
import subprocess
import sys

import pytest

from tests.support.dry_run import dry_run
from tests.support.helpers import ROOT


@pytest.fixture(scope="session")
def trace(tmp_path_factory):
    """The dry run's events for each of several runs. A node left on the CPU fails the run."""

    def run(sm, runs):
        folder = tmp_path_factory.mktemp("trace")
        script = [sys.executable, "-m", "tests.cuda.trace", folder / "out.json"]
        command = [*dry_run("--sm", sm, "--log", folder / "log"), *script]
        done = subprocess.run(
            [*command, json.dumps(runs, default=str)], cwd=ROOT, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return json.loads((folder / "out.json").read_text())

    return run
