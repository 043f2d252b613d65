import json

import pytest

from tests.support.helpers import ROOT


@pytest.fixture(scope="session")
def results():
    """The folder for figures and charts, which git ignores."""
    folder = ROOT / ".benchmarks"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def record(request, results, capsys):
    """Print figures and keep them as JSON, before any assertion about them can fail."""

    def keep(figures):
        name = request.node.name.replace("/", "-")
        (results / f"{name}.json").write_text(json.dumps(figures, indent=1))
        with capsys.disabled():
            print(f"\n{request.node.name}: {json.dumps(figures)}")

    return keep
