"""Ordinary inputs that could exhaust memory, hang or crash. The benchmarks measure the memory."""

import re
import shutil
import subprocess
import sys

import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastcloze import Engine, FastclozeError, choose, scan
from fastcloze.bench.plan import Plan
from fastcloze.engine import options as engine_options
from fastcloze.options import NUMBERS, Writing, described_fields
from fastcloze.studies import options as study_options
from fastcloze.tables.read import workbook
from fastcloze.tables.read.options import ReadOptions
from fastcloze.text import patterns
from tests.support.helpers import EXAMPLES, ROOT, assert_same_rows, fastcloze, read

TEXT = " ".join(["the dog saw her with a cat ."] * 30)
COPY = "".join(map(str, range(3000)))
OWN = {"copy": [COPY, "short", None], "pieces": [list(COPY), [], None]}
REPEATING = {
    "words": ("words", {"text": TEXT}, {}),
    "tokens": ("words", {"text": TEXT}, {"per_token": True}),
    "embed": ("embed", {"text": TEXT.replace("dog", "<strong>dog</strong>")}, {}),
    "predict": ("predict", {"context": "the dog saw a ___ ."}, {"top_k": 30}),
}


@pytest.mark.parametrize("case", REPEATING)
def test_repeated_cells_are_written_in_bounded_parts(tiny, set_limits, tmp_path, case):
    method, columns, options = REPEATING[case]
    expected = getattr(tiny, method)(columns | OWN, **options)
    set_limits(tiny, slice_bytes=1 << 20, text_bytes=1000)
    found = getattr(tiny, method)(columns | OWN, out=tmp_path / "out", **options)
    assert_same_rows(found, expected)
    assert expected["copy"].to_list() == [OWN["copy"][row] for row in expected["row"]]
    file = pq.ParquetFile(next((tmp_path / "out").glob("part-*")))
    groups = [file.read_row_group(n, ["copy", "pieces"]) for n in range(file.num_row_groups)]
    assert max(group.nbytes for group in groups) < 1 << 20 < sum(group.nbytes for group in groups)


def test_a_repeated_cell_is_stored_once(tiny, tmp_path):
    tiny.words({"text": TEXT, "copy": COPY}, out=tmp_path / "x.parquet")
    stored = pq.read_metadata(tmp_path / "x.parquet").row_group(0).column(1)
    assert (stored.path_in_schema, stored.num_values) == ("copy", 210)
    assert stored.total_uncompressed_size < 2 * len(COPY)


def test_a_nested_cell_is_counted_by_its_own_size_and_stored_once(tiny, set_limits, tmp_path):
    copies = [COPY] + [""] * 200
    rows = {"text": [TEXT] + ["a dog ."] * 200, "record": [{"copy": copy} for copy in copies]}
    rows["entries"] = pa.array([[("copy", copy)] for copy in copies], pa.map_("string", "string"))
    set_limits(tiny, slice_bytes=1 << 20)
    tiny.words(pa.table(rows), out=tmp_path / "x.parquet")
    file = pq.ParquetFile(tmp_path / "x.parquet")
    assert max(file.read_row_group(n).nbytes for n in range(file.num_row_groups)) < 1.1 * 2**20
    assert (tmp_path / "x.parquet").stat().st_size < 30 * len(COPY)


def test_choose_cuts_its_table_by_each_rows_own_size(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fastcloze.studies.choice.study._WRITE_BYTES", 3 * len(COPY))
    rows = {"context": "a ___ .", "options": "dog|cat|key|door|her", "copy": [COPY] + [""] * 50}
    choose(rows, out=tmp_path, options_column="options", models=tiny)
    file = pq.ParquetFile(tmp_path / "choices.parquet")
    sizes = [file.read_row_group(n, ["copy"]).nbytes for n in range(file.num_row_groups)]
    assert max(sizes) < 3 * len(COPY) < sum(sizes)


def test_a_printed_table_has_a_limit_in_bytes(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("fastcloze.cli.engine_commands._MAX_PRINTED_BYTES", 3 * len(COPY))
    pl.DataFrame({"text": [TEXT], "copy": [COPY]}).write_csv(tmp_path / "in.csv")
    assert "Only 2 of 210 rows" in fastcloze("words", tmp_path / "in.csv", "-m", tiny_model).stderr


def test_a_styled_cell_far_to_the_right_does_not_widen_the_rows(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in ["context", "target"], *([f"{n} ___", "dog"] for n in range(9)):
        book.active.append(row)
        book.active.cell(book.active.max_row, 16_384).font = openpyxl.styles.Font(bold=True)
    book.active["C9"] = "late"
    book.save(tmp_path / "wide.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "wide.xlsx", read_only=True).active
    assert next(workbook._rows(sheet)) == {0: "context", 1: "target", 16_383: None}
    monkeypatch.setattr(workbook, "_PART_ROWS", 4)
    assert read(tmp_path / "wide.xlsx").rows() == [
        (f"{n} ___", "dog", "late" * (n == 7)) for n in range(9)
    ]


@pytest.mark.parametrize(
    "options",
    [
        ["words", "--word-pattern"],
        ["words", "--ignore"],
        ["words", "--one-text", "--as-written", "--ignore"],
        ["score", "--context-column", "text", "--target-pattern"],
        ["check", "--for", "words", "--word-pattern"],
    ],
)
def test_a_pattern_that_backtracks_is_refused_with_its_row(
    tiny_model, tmp_path, monkeypatch, options
):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)
    pl.DataFrame({"text": ["a dog.", "a" * 99 + " ."]}).write_csv(tmp_path / "in.csv")
    command = options[0], tmp_path / "in.csv", "-m", tiny_model, *options[1:], r"((?:\w|\w\w)+)\."
    message = fastcloze(*command, ok=False).stderr
    assert f"{options[-1]} takes too long" in message
    assert "on row 1 (counting from 0)" in message


def test_a_pattern_that_is_slow_on_every_row_is_refused_too(tiny, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)
    with pytest.raises(FastclozeError, match="takes too long on row"):
        tiny.words(["a" * 23 + " ."] * 2000, word_pattern=r"((?:\w|\w\w)+)\.")


@pytest.mark.filterwarnings("ignore:Possible")
@pytest.mark.parametrize(
    "written",
    [
        *(
            r"\w+",
            r"\W+",
            r"\b\w+\b",
            r"\B.",
            r"[^\W\d_]+",
            r"[\w'-]+",
            r"[\W_]",
            r"(?a)\w+\b",
            r"\S+",
        ),
        *(
            r"um{s}",
            r"{sil}|\{BR\}",
            r"u{1,2}m{,3}",
            r"[][]",
            r"[|~&&a]+",
            r"[+--]",
            r"[^]\\]+",
            r"\\w",
        ),
        *(r"(?i)STRASSE|co", r"\N{VULGAR FRACTION ONE HALF}", r"(?<=\b\w)\w", r"[\b]|(\w)\1"),
    ],
)
def test_a_pattern_means_what_it_does_in_python(written):
    text = "add ½ cup of CO₂ in m², um{s} {sil} {BR} [a|b] ~ && x_1-y it's नमस्ते straße \\w, 東京"
    found = patterns.Pattern("ignore", written).matches(text)
    assert [match.span() for match in found] == [m.span() for m in re.finditer(written, text)] != []


@pytest.mark.parametrize("name", ["Study [2026]", "run:1", "~lab"])
def test_a_folders_name_is_never_a_pattern_or_an_address(tiny_model, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLES, name)
    shutil.copytree(tiny_model, f"{name}/step-1")
    model = "-m", f"{name}/step-*"
    fastcloze("score", f"{name}/clo*.csv", "--out", f"{name}/scores", *model)
    assert len(scan(f"{name}/scores").collect()) == 10
    pl.DataFrame({"target": ["dog"], "related": "cat", "unrelated": "key"}).write_csv("in.csv")
    fastcloze("prime", "in.csv", "--out", f"{name}/priming", *model)
    text = "a <strong>dog</strong> saw a <strong>cat</strong>"
    pl.DataFrame({"context1": [text], "context2": text}).write_csv("in.csv")
    fastcloze("similarity", "in.csv", "--out", f"{name}/pairs", "--layers", "last", *model)
    assert all(any((tmp_path / name / out).glob("*.parquet")) for out in ("priming", "pairs"))


def test_every_number_has_a_range():
    kinds = [*vars(engine_options).values(), *vars(study_options).values()]
    kinds = [kind for kind in kinds if hasattr(kind, "among")] + [Plan, Writing, ReadOptions]
    numbers = [(k, n) for k in kinds for n, f in described_fields(k).items() if f[0] in NUMBERS]
    assert len(numbers) > 20
    for kind, name in numbers:
        for value in 99999999999999999999, -1, float("nan"), float("inf"):
            with pytest.raises(
                FastclozeError, match=rf"{name}.* number from [\d.]+ to [\d,]+, not"
            ):
                kind(**{name: value})


def test_the_largest_numbers_work(tiny, tiny_model, tmp_path):
    most = {"max_batch_tokens": 10**9}
    engine = Engine(tiny_model, device="cpu", precision="fp32", **most)
    found = engine.words([TEXT[:28]], context_words=10**9, shard_rows=10**12, out=tmp_path)
    assert_same_rows(found, tiny.words([TEXT[:28]]))


FORKING = """
import multiprocessing, sys, time
import polars, fastcloze

def child():
    print(fastcloze.Engine(sys.argv[1]).score({"context": "a ___ .", "target": "dog"})["status"][0])

time.sleep(0.2)  # Its threads name themselves.
if sys.argv[2] == "used":
    polars.DataFrame({"a": [2, 1]}).select(polars.col("a") + 1)
if sys.argv[2] == "read":
    polars.read_parquet_schema(sys.argv[3])
time.sleep(0.2)
multiprocessing.get_context("fork").Process(target=child).start()
"""


@pytest.mark.parametrize("state", ["imported", "used", "read"])
def test_a_child_is_refused_only_once_polars_has_its_threads(tiny_model, tmp_path, state):
    pl.DataFrame({"a": [1]}).write_parquet(tmp_path / "a.parquet")
    command = [sys.executable, "-c", FORKING, tiny_model, state, tmp_path / "a.parquet"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    is_refused = "would hang" in done.stderr
    assert done.stdout == ("" if is_refused else "ok\n")
    assert is_refused == (state == "used") or state == "read"  # polars 1 starts no thread for that.
