"""The steps of `make gpu-report`, without a GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.cuda.test_gpu import has_gpu
from tests.support.dry_run import dry_run, needs_dry_run
from tests.support.helpers import ROOT

# The stand-in device returns zeros, which no gpu test passes. So that step is taken as done.
AFTER_THE_TESTS = """
import sys
from tests.cuda import report
report.run_tests = lambda folder, options: 7
report.BENCHMARKS = {sys.argv.pop(): report.BENCHMARKS["bert-base-uncased"]}
report.main()
"""


@pytest.mark.skipif(has_gpu(), reason="the gpu tests would run here")
def test_skipped_gpu_tests_fail_the_report(tmp_path):
    command = [sys.executable, "-m", "tests.cuda.report", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "gpu tests were skipped" in done.stderr) == (1, True)
    assert not (tmp_path / "report.md").exists()


@needs_dry_run
def test_the_table_has_the_sweep_and_the_tuned_loop_and_needs_no_polars(tiny_model, tmp_path):
    (absent := tmp_path / "absent").mkdir()
    (absent / "polars.py").write_text("raise ModuleNotFoundError('There is no polars here.')")
    config = json.loads((tiny_model / "config.json").read_text()) | {"vocab_size": 500}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--out", tmp_path, "--rows", "12", "--repeats", "1", "--seconds", "0.01", tmp_path]
    command = [*dry_run(), sys.executable, "-c", AFTER_THE_TESTS, *options]
    subprocess.check_call(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(absent)})
    text = (tmp_path / "report.md").read_text()
    assert "All 7 gpu tests pass" in text
    assert text.count("| cloze | fastcloze, fp16") == 7
    assert "summed-entropy" in text
    assert "tuned loop, fp16" in text  # Timed, or else named as not timed.
