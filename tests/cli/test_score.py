import subprocess
import sys

import polars as pl

from tests.support.helpers import EXAMPLES, assert_same_rows, cloze_rows, fastcloze
from tests.support.internals import bundle_of


def test_the_example_prints_as_a_table_with_a_report(small):
    done = fastcloze(
        "score",
        EXAMPLES / "cloze.csv",
        "-m",
        bundle_of(small).model,
        "--precision=fp32",
        "--device",
        "cpu",
    )
    first = small.score(EXAMPLES / "cloze.csv")["surprisal_bits"][0]
    assert f"{first:.4f}" in done.stdout.splitlines()[2]
    assert "rows/s on cpu (fp32)" in done.stderr
    assert "ok 9, no_blank 1" in done.stderr


def test_users_text_is_not_markup_or_control_codes(tiny_model, tmp_path):
    (tmp_path / "a.csv").write_text("context,target,[/x]\n[bold]a \x1b[2J ___ :smile:,key,1\n")
    printed = fastcloze("score", tmp_path / "a.csv", "-m", tiny_model).stdout
    assert "[bold]a \\x1b[2J ___ :smile:" in printed
    assert "[/x]" in printed


def test_csv_output_keeps_the_numbers_and_disarms_formulas(tiny, tiny_model, tmp_path):
    rows = cloze_rows(4).with_columns(mine=pl.Series(["=1+1", "-1.5", "007", "@x"]))
    rows.write_csv(tmp_path / "in.csv")
    command = ["score", tmp_path / "in.csv", "-m", tiny_model, "--device", "cpu", "--shard-rows", 3]
    command.append("--precision=fp32")
    assert "2 cells" in fastcloze(*command, "-o", tmp_path / "a.tsv").stderr
    found = pl.read_csv(tmp_path / "a.tsv", separator="\t")
    assert found["mine"].to_list() == ["'=1+1", "-1.5", "007", "'@x"]
    assert_same_rows(found.select("surprisal_bits"), tiny.score(rows).select("surprisal_bits"))
    fastcloze(*command, "-o", tmp_path / "b.csv", "--no-escape")
    assert pl.read_csv(tmp_path / "b.csv")["mine"].equals(rows["mine"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tsv", "b.csv", "in.csv"]


def test_a_run_with_no_scorable_row_fails(tiny_model, tmp_path):
    (tmp_path / "a.csv").write_text("context,target\nno gap,key\n")
    assert (
        "No row could" in fastcloze("score", tmp_path / "a.csv", "-m", tiny_model, ok=False).stderr
    )


def test_a_large_input_needs_out(tmp_path):
    cloze_rows(501).write_csv(tmp_path / "a.csv")
    assert "Add --out" in fastcloze("score", tmp_path / "a.csv", ok=False).stderr


def test_help_imports_nothing_heavy():
    code = "import sys, fastcloze.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in loaded
    assert not loaded & {"numpy", "pyarrow", "polars", "onnxruntime", "transformers"}
