import polars as pl

from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import EXAMPLES, fastcloze


def test_check_needs_no_weights_and_shows_what_a_run_would_find(tmp_path):
    (write_checkpoint(tmp_path / "model") / "model.safetensors").unlink()
    rows = [("a ___ .", "dog"), ("[b]no gap", "dog"), ("a ___ ran .", "hummingbird")]
    rows += [("a " * 99 + "___ .", "dog"), ("the ___ .", "🦩")]
    pl.DataFrame(rows, ["context", "target"], orient="row").write_csv(tmp_path / "a.csv")
    printed = fastcloze("check", tmp_path / "a.csv", "-m", tmp_path / "model").stdout
    lines = {" ".join(line.split()) for line in printed.splitlines()}
    assert {
        *("ok 3", "no_blank 1", "unknown_target 1", "ok, windowed 1"),
        *("no_blank 1 [b]no gap dog", "unknown_target 4 the ___ . 🦩", "hummingbird 2 1"),
        "To run: about 5 sequences and 91 tokens.",  # 5 + 66, and 7 + 7 + 6 for the two pieces.
        "Lengths: 5 to 66 tokens, median 7, 95% within 66.",
    } <= lines


def test_check_for_running_text(tiny_model):
    printed = fastcloze("check", EXAMPLES / "texts.csv", "-m", tiny_model, "--for", "words").stdout
    assert "ok 25" in " ".join(printed.split())
