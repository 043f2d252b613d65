"""What the command line does with its options, tried in this process."""

from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer.main

from fastcloze import FastclozeError
from fastcloze.cli import app
from fastcloze.errors import Option
from tests.support.helpers import EXAMPLES


@pytest.fixture
def run(capsys):
    """Run a command, and return its printed lines with single spaces."""

    def run(*arguments):
        app(list(map(str, arguments)), standalone_mode=False)
        return {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}

    return run


@pytest.fixture
def check(run, tiny_model, tmp_path):
    def check(columns, *options):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet")
        return run("check", tmp_path / "in.parquet", "-m", tiny_model, *options)

    return check


CLOZE = {"context": ["the ___ ran ."], "target": ["dog"]}


def test_a_repeated_option_warns_only_where_its_values_differ(run, tiny_model, caplog):
    command = "score", EXAMPLES / "cloze.csv", "--device=cpu", "--device", "cpu"
    run(*command, "--top-k=1", "--top-k=2", "-m", tiny_model, "--overwrite", "--overwrite")
    (warning,) = [r.message for r in caplog.records if "takes one value" in r.message]
    assert warning.startswith("--top-k takes one value")
    assert warning.endswith("'2', not '1'.")


def test_an_option_that_takes_several_values_draws_no_warning(run, tiny_model, tmp_path, caplog):
    run("export", tiny_model, "-o", tmp_path / "b", "--precision=fp32", "--precision=fp16")
    assert (tmp_path / "b/weights.fp16.bin").exists()
    assert "takes one value" not in caplog.text


@pytest.mark.parametrize("command", ["score", "embed", "words"])
def test_check_has_every_option_of_the_commands_that_it_checks(command):
    commands = typer.main.get_command(app).commands
    its, checks = (
        {f for p in commands[name].params for f in p.opts} for name in (command, "check")
    )
    assert its <= checks


def test_check_follows_the_options_of_its_command(check, tmp_path):
    columns = {"text": ["the dog saw the hummingbird."], "mine": [["the dog saw", "the", "x"]]}
    columns |= {"noun": ["dog"], "start": [8], "end": [11]}
    assert "ok 5" in check(columns, "--for", "words")
    assert "ok 2" in check(columns, "--for", "words", "--word-pattern", "the")
    columns["mine"] = [["the dog saw", "the hummingbird"]]
    assert "the dog saw 3 1" in check(columns, "--for", "words", "--words-column", "mine")
    assert "ok 1" in check(columns, "--for", "words", "--per-text")
    assert "ok 1" in check(columns, "--for", "embed", "--spans", "offsets", "--layers", "all")
    columns["noun"] = ["hummingbird"]
    printed = check(columns, "--for", "embed", "--spans", "word", "--word-column", "noun")
    assert "hummingbird 2 1" in printed
    unused = "--out", tmp_path / "out", "--device", "cuda", "--shard-rows", 5
    assert "ok 1" in check(CLOZE, "--top-k", 3, "--layers", "last2", "--combine", "concat", *unused)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", ["--spans=word", "--per-text", "--word-pattern=x"])
def test_check_refuses_an_option_that_its_command_lacks(check, option):
    with mock.patch.object(Option, "shows_flags", True), pytest.raises(FastclozeError) as caught:
        check(CLOZE, option)
    assert f"score has no option {option.partition('=')[0]}." in str(caught.value)


def test_check_counts_each_note_of_a_row_that_has_several(check):
    contexts = ["a " * 99 + "___ 🦩.", "a " * 99 + "___ .", "🦩 ___ ."]
    printed = check({"context": contexts, "target": ["dog"] * 3})
    assert {"ok 3", "ok, windowed 2", "ok, unknown_context 2"} <= printed


def test_export_to_s3_is_refused_and_makes_no_folder(run, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FastclozeError, match="A bundle cannot be on S3, as s3://lab/bert is"):
        run("export", tiny_model, "--out", "s3://lab/bert")
    assert not list(tmp_path.iterdir())
