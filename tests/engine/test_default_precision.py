"""With no precision, the CPU takes int16 where that is accurate, and resumed runs keep theirs."""

import shutil

import numpy as np
import polars as pl
import pytest

import fastcloze as package
from fastcloze import Engine, FastclozeError, kernels, provenance, scan
from fastcloze.runtime.self_check.accuracy import Error, HeldOutText
from tests.support.checkpoints import sharpen_head, write_checkpoint
from tests.support.helpers import (
    EXAMPLES,
    ROOT,
    SMALL,
    assert_same_rows,
    cloze_rows,
    fastcloze,
    largest_difference,
    reference,
    shard_states,
)

pytestmark = pytest.mark.skipif(bool(kernels.why_unavailable()), reason="no kernels are built")

ROWS = cloze_rows(9)
TRIPLES = ROWS.with_columns(related=pl.lit("cat"), unrelated=pl.lit("door"))
OPTIONS = ["--option-column=good", "--option-column=bad"]


def precisions_in(folder):
    runs = {path.parent for path in folder.rglob("part-*.parquet")}
    return {footer["precision"] for run in runs for footer in provenance(run)}


@pytest.mark.parametrize(
    ("command", "file", "options", "column"),
    [
        ("score", "cloze.csv", [], "surprisal_bits"),
        ("words", "texts.csv", [], "surprisal_bits"),
        ("embed", "spans.csv", ["--layers=2"], "layer_2"),
        ("predict", "cloze.csv", ["--top-k=1"], "surprisal_bits"),
        ("choose", "minimal_pairs.csv", OPTIONS, "surprisal_bits"),
        ("similarity", "pairs.tsv", [], "layer_2"),
        ("prime", None, [], "surprisal_bits"),
    ],
)
def test_each_command_runs_in_int16_and_stays_near_fp32(command, file, options, column, tmp_path):
    TRIPLES.write_csv(tmp_path / "triples.csv")
    given = [command, EXAMPLES / file if file else tmp_path / "triples.csv", *options]
    given += ["-m", SMALL, "--device=cpu", "-o"]
    assert "cpu (int16)" in fastcloze(*given, tmp_path / "int16").stderr
    fastcloze(*given, tmp_path / "fp32", "--precision=fp32")
    values = {}
    for name in "int16", "fp32":
        assert precisions_in(tmp_path / name) == {name}
        first_run = min((tmp_path / name).rglob("part-*.parquet")).parent
        values[name] = scan(first_run).collect()[column].drop_nulls().to_numpy()
    assert 0 < largest_difference(*values.values()) < 0.02


@pytest.mark.parametrize("top_k", [1, 3])
def test_every_column_of_the_default_is_near_transformers(top_k):
    expected = pl.DataFrame(reference("scores")[SMALL])
    found = Engine(SMALL, device="cpu").score(expected.select("context", "target"), top_k=top_k)
    assert largest_difference(found["surprisal_bits"], expected["l2r"]) < 0.02
    assert largest_difference(found["entropy_bits"], expected["entropy_bits"]) < 0.005
    tokens, probs = (expected[n].list.head(top_k).to_list() for n in ("top_tokens", "top_probs"))
    assert found["top_tokens"].to_list() == tokens
    assert largest_difference(found["top_probs"].to_list(), probs) < 0.002
    ranks = expected["rank"].drop_nulls().to_list()
    assert found["rank"].drop_nulls().to_list() == pytest.approx(ranks, rel=0.01)


def test_corrected_surprisals_are_near_those_of_fp32(checkpoint):
    found, exact = (
        Engine(checkpoint("gpt2"), device="cpu", precision=name).words(
            EXAMPLES / "texts.csv", correct_boundaries=True
        )
        for name in (None, "fp32")
    )
    name = "corrected_surprisal_bits"
    assert 0 < largest_difference(found[name].drop_nulls(), exact[name].drop_nulls()) < 0.02


@pytest.mark.parametrize("self_check", [True, False])
def test_a_model_that_int16_moves_too_far_runs_in_fp32(tmp_path, caplog, self_check):
    model = write_checkpoint(tmp_path / "model", edit=sharpen_head)
    engine = Engine(model, device="cpu", self_check=self_check)
    found = engine.score(ROWS, out=tmp_path / "out")
    engine.score(ROWS, top_k=3)  # It does not try int16 again.
    assert_same_rows(found, Engine(model, device="cpu", precision="fp32").score(ROWS))
    (footer,) = provenance(tmp_path / "out")
    assert (footer["precision"], footer.keys() & {"kernels", "precision_error"}) == ("fp32", set())
    (line,) = caplog.messages
    assert (
        "over the limit of 0.005 bit on average or 0.05 at most. This run goes on in fp32" in line
    )


@pytest.mark.parametrize(
    ("mean", "largest", "taken"),
    [(0.005, 0.05, "int16"), (0.0051, 0.02, "fp32"), (0.001, 0.051, "fp32"), (np.nan, 0, "fp32")],
)
def test_both_limits_hold_for_the_default_alone(tiny_model, monkeypatch, mean, largest, taken):
    monkeypatch.setattr(HeldOutText, "_errors", lambda *_: [Error(mean, largest, 80)])
    (engine := Engine(tiny_model, device="cpu")).score(ROWS)
    assert engine.precision == taken
    if not np.isnan(mean):
        assert len(Engine(tiny_model, precision="int16").score(ROWS)) == len(ROWS)


def test_a_poor_lens_runs_in_fp32_and_leaves_other_runs_in_int16(
    tiny, tiny_model, monkeypatch, tmp_path, caplog
):
    measure = HeldOutText._errors
    monkeypatch.setattr(
        HeldOutText,
        "_errors",
        lambda *given: [Error(0.01, 0.02, 80)] if given[2:] else measure(*given),
    )
    engine = Engine(tiny_model, device="cpu")
    for number, lens in enumerate([None, 1, None, 1]):
        found = engine.score(ROWS, lens=lens, out=tmp_path / str(number))
        assert precisions_in(tmp_path / str(number)) == {"fp32" if lens else "int16"}
    assert_same_rows(found, tiny.score(ROWS, lens=1), 1e-5)
    (line,) = caplog.messages
    assert "layer 1 by 0.01 (largest 0.02). This run goes on in fp32" in line


def test_a_temperature_that_magnifies_the_error_too_far_runs_in_fp32(tiny_model, monkeypatch):
    monkeypatch.setattr(HeldOutText, "_errors", lambda *_: [Error(0.002, 0.01, 80)])
    engine = Engine(tiny_model, device="cpu")
    for temperature, taken in [([0.3, 2], "fp32"), (0.5, "int16"), (0.3, "fp32"), (None, "int16")]:
        engine.score(ROWS, temperature=temperature)
        assert engine.precision == taken


def test_a_traced_model_runs_in_fp32_and_says_why():
    done = fastcloze("score", EXAMPLES / "cloze.csv", "-m", ROOT / "tests/stored/v1/traced")
    assert done.stderr.count("This run is in fp32, because int16 needs the direct route") == 1
    assert "cpu (fp32)" in done.stderr


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_run_resumes_in_the_precision_of_its_shards(tiny_model, tmp_path, precision):
    begun = Engine(tiny_model, device="cpu", precision=precision, threads=1)
    expected = begun.score(ROWS, out=tmp_path, shard_rows=4).collect()
    (tmp_path / "part-000000.parquet").unlink()
    kept, engine = shard_states(tmp_path), Engine(tiny_model, device="cpu", threads=1)
    engine.score(ROWS)  # It has run in int16, and will again.
    assert_same_rows(engine.score(ROWS, out=tmp_path), expected, 1e-5)
    assert kept.items() < shard_states(tmp_path).items()
    assert precisions_in(tmp_path) == {precision} == {engine.precision}
    engine.score(ROWS, out=tmp_path, overwrite=True)
    assert precisions_in(tmp_path) == {"int16"}


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("out", ["folder", "file.parquet", "file.csv"])
def test_a_finished_run_in_fp32_is_still_finished(checkpoint, tmp_path, out, several):
    models = f"--models={checkpoint('bert')},{checkpoint('gpt2')}"
    command = ["score", EXAMPLES / "cloze.csv", "--device=cpu", "-o", tmp_path / out]
    command.append(models if several else f"--model={checkpoint('bert')}")
    fastcloze(*command, "--precision=fp32")
    assert fastcloze(*command).stderr.count("rows were already done") == 1 + several
    fastcloze(*command, "--precision=int16", ok=False)


def test_all_of_a_studys_runs_keep_the_precision_of_the_first(tiny, tiny_model, tmp_path):
    studies = [("prime", TRIPLES, "models"), ("similarity", EXAMPLES / "pairs.tsv", "model")]
    for name, data, keyword in studies:
        study, out = getattr(package, name), tmp_path / name
        study(data, out, **{keyword: tiny})
        runs = sorted({path.parent for path in out.rglob("part-*.parquet")})
        shutil.rmtree(runs[0])
        assert runs[1:]
        study(data, out, device="cpu", **{keyword: tiny_model})
        assert (precisions_in(out), runs[0].is_dir()) == ({"fp32"}, True)


@pytest.mark.parametrize("is_study", [False, True])
@pytest.mark.parametrize(("flags", "taken"), [(["--precision=fp32"], "fp32"), ([], "int16")])
def test_a_model_yet_to_begin_takes_a_chosen_precision_but_no_fallback(
    checkpoint, tmp_path, is_study, flags, taken
):
    TRIPLES.write_csv(file := tmp_path / "rows.csv")
    first = write_checkpoint(tmp_path / "poor", edit=sharpen_head)
    command = ["prime" if is_study else "score", file, "--device=cpu", "-o", tmp_path / "out"]
    both = [f"--models={first},{checkpoint('roberta')}"]
    if is_study:
        both = ["-m", first, "-m", checkpoint("roberta")]
    fastcloze(*command, *both, *flags)
    shutil.rmtree(second := next((tmp_path / "out").rglob("*roberta*")))
    fastcloze(*command, *both)
    assert precisions_in(second) == {taken}


@pytest.mark.parametrize(
    ("device", "obstacle"),
    [("cuda", 'is for the CPU.*device="cpu"'), ("cpu", "needs the compiled kernels")],
)
def test_where_int16_cannot_run_its_shards_are_left_as_they_are(
    tiny_model, tmp_path, monkeypatch, device, obstacle
):
    expected = Engine(tiny_model, device="cpu").score(ROWS, out=tmp_path, shard_rows=4).collect()
    if device == "cpu":
        monkeypatch.setattr(kernels, "why_unavailable", lambda: "this CPU lacks AVX2.")
    engine = Engine(tiny_model, device=device)
    assert_same_rows(engine.score(ROWS, out=tmp_path), expected, 0)
    (tmp_path / "part-000001.parquet").unlink()
    kept = shard_states(tmp_path)
    with pytest.raises(FastclozeError, match=f"begun in int16, which {obstacle}.*overwrite"):
        engine.score(ROWS, out=tmp_path)
    assert (shard_states(tmp_path), len(list(tmp_path.iterdir()))) == (kept, 2)
