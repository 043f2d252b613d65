"""Ten times the rows of a hard input take about ten times as long, and little more memory."""

import subprocess
import sys
import time

import numpy as np
import openpyxl
import polars as pl
import pytest

from tests.support.helpers import FASTCLOZE

WORDS = ["the", "dog", "saw", "her", "with", "key."]
# A child's peak starts from its parent's, so a small process starts it.
PEAK = """
import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def long_texts(n_words):
    def write(folder, n_rows):
        random = np.random.default_rng(0)
        texts = [" ".join(random.choice(WORDS, n_words)) for _ in range(n_rows)]
        pl.DataFrame({"text": texts, "copy": texts}).write_csv(folder / "in.csv")
        return "words", folder / "in.csv"

    return write


def wide_workbook(folder, n_rows):
    book, bold = openpyxl.Workbook(), openpyxl.styles.Font(bold=True)
    random = np.random.default_rng(0)
    book.active.append(["context", "target"])
    for row in range(2, n_rows + 2):
        book.active.append([f"{' '.join(random.choice(WORDS, 8))} a ___ .", "dog"])
        book.active.cell(row, 16_384).font = bold
    book.save(folder / "in.xlsx")
    return "score", folder / "in.xlsx"


INPUTS = {"one": (long_texts(20_000), 1), "sixty": (long_texts(3000), 60)}
INPUTS["workbook"] = wide_workbook, 20_000


@pytest.mark.parametrize("name", INPUTS)
def test_ten_times_the_rows(checkpoint, tmp_path, name):
    def seconds_and_bytes(n_rows):
        options = "-m", checkpoint("gpt2"), "--out", tmp_path / "out", "--overwrite"
        command, started = [*FASTCLOZE, *write(tmp_path, n_rows), *options], time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK, *command]))
        return np.array([time.perf_counter() - started, peak << 10])

    write, n_rows = INPUTS[name]
    seconds_and_bytes(1)  # It exports the model.
    few, many = seconds_and_bytes(n_rows), seconds_and_bytes(10 * n_rows)
    print(
        f"{name}: {few[0]:.1f} and {many[0]:.1f} s, {few[1] / 1e6:.0f} and {many[1] / 1e6:.0f} MB"
    )
    assert (many / few < [12, 1.3]).all()
