"""What was released keeps working: its interface, and the runs that it left unfinished.

The files in stored/v1 were written by commit 9ca3d5d. Each unfinished run was stopped by a
failing disk just before it committed its second shard. Those in stored/dee1f87 were written by
that commit. The runs of commit 5581cae are in test_stored_runs.py.
"""

import json
import shutil
from functools import partial
from importlib import import_module

import polars as pl
import pyarrow.csv
import pytest

import fastcloze
from fastcloze import Engine, FastclozeError, choose, prime, scan, similarity, stimuli
from tests.support import odd_causal as odd
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import (
    EXAMPLES,
    ROOT,
    assert_same_rows,
    largest_difference,
    reference,
    shard_states,
)
from tests.support.interface import commands, parameters

STORED = ROOT / "tests/stored/v1"
EXPECTED = [row["l2r"] for row in reference("scores")["bert"][:6]]  # From plain transformers.
FP16_BITS = 0.05
LATER = ROOT / "tests/stored/dee1f87"
CAUSAL = json.loads((LATER / "expected.json").read_text())["gpt2"]  # From plain transformers.
CHOICE = {"option_columns": ["target", "other"], "context_column": "context"}
INTERFACES = {
    folder.name: json.loads((folder / "interface.json").read_text(encoding="utf-8"))
    for folder in (STORED, LATER, ROOT / "tests/stored/5581cae")
}


def each_released(part):
    """Pair each release with each name in one part of its interface."""
    return [(release, name) for release, found in INTERFACES.items() for name in found[part]]


@pytest.fixture(scope="module")
def engine():
    return Engine(STORED / "bundle", device="cpu")


@pytest.mark.parametrize(("release", "command"), each_released("commands"))
def test_every_flag_of_every_command_is_kept(release, command):
    found, flags = commands()[command], INTERFACES[release]["commands"][command]
    for flag, released in flags.items():
        assert flag in found
        assert found[flag]["takes_a_value"] == released["takes_a_value"], flag
        assert found[flag]["takes_several"] >= released["takes_several"], flag
        assert released["default"] in {"required", found[flag]["default"]}, flag
    added = found.keys() - flags.keys()
    assert not [flag for flag in added if found[flag]["default"] == "required"]


@pytest.mark.parametrize("release", INTERFACES)
def test_every_name_is_kept_also_in_the_module_that_defined_it(release):
    assert set(fastcloze.__all__) >= set(INTERFACES[release]["names"])
    for name, module in INTERFACES[release]["modules"].items():
        assert getattr(import_module(module), name) is getattr(fastcloze, name)


@pytest.mark.parametrize(("release", "name"), each_released("functions"))
def test_every_parameter_keeps_its_name_place_and_default(release, name, engine):
    owner, _, attribute = name.rpartition(".")
    found = parameters(getattr(engine if owner else fastcloze, attribute))
    keywords = INTERFACES[release]["functions"][name]
    for keyword, released in keywords.items():
        assert keyword in found
        assert released["place"] in {None, found[keyword]["place"]}, keyword
        assert released["default"] in {"required", found[keyword]["default"]}, keyword
    added = found.keys() - keywords.keys()
    assert not [keyword for keyword in added if found[keyword]["default"] == "required"]


@pytest.mark.parametrize("release", INTERFACES)
def test_every_attribute_of_an_engine_is_kept(release, engine):
    attributes = INTERFACES[release]["engine_attributes"]
    assert [name for name in attributes if not hasattr(engine, name)] == []


def test_every_field_of_a_result_is_kept(engine):
    results = {
        "Priming": prime(STORED / "stimuli.csv", models=engine, scenarios="word"),
        "Similarity": similarity(EXAMPLES / "pairs.tsv", model=engine, layers="last"),
        "Stimuli": stimuli(EXAMPLES / "triples.csv", EXAMPLES / "corpus.txt", models=engine),
        "Choices": choose(LATER / "rows.csv", models=engine, **CHOICE),
    }
    results["Report"] = results["Priming"].reports[0]
    for release, kind in each_released("fields"):
        fields = INTERFACES[release]["fields"][kind]
        assert [name for name in fields if not hasattr(results[kind], name)] == [], kind


def resume(name, folder, run):
    """Finish a copy of a stored run, and make sure that its shards are left as they were."""
    out = shutil.copytree(STORED / "unfinished" / name, folder / name)
    before = shard_states(out)
    result = run(out)
    assert before
    assert before.items() < shard_states(out).items()
    return result


@pytest.mark.parametrize("form", ["csv", "parquet", "table"])
def test_an_unfinished_score_resumes(form, engine, tmp_path):
    with pytest.raises(FastclozeError, match="unfinished"):
        scan(STORED / "unfinished" / form)
    in_memory = pyarrow.csv.read_csv(STORED / "rows.csv").to_pydict()
    data = in_memory if form == "table" else STORED / f"rows.{form}"
    found = resume(form, tmp_path, lambda out: engine.score(data, out=out)).collect()
    assert largest_difference(found["surprisal_bits"], EXPECTED) < FP16_BITS


@pytest.mark.parametrize(
    ("command", "options"), [("words", {}), ("embed", {"word_column": "related"})]
)
def test_unfinished_words_and_vectors_resume(command, options, engine, tmp_path):
    def run(out=None):
        method = getattr(engine, command)
        return method(STORED / "stimuli.csv", text_column="related", out=out, **options)

    assert_same_rows(resume(command, tmp_path, run), run(), FP16_BITS)


def test_a_checkpoint_folder_is_still_the_same_model(tiny, tmp_path):
    def with_engine(engine):
        return lambda out: engine.score(STORED / "rows.csv", out=out).collect()

    found = resume("checkpoint", tmp_path / "same", with_engine(tiny))
    assert largest_difference(found["surprisal_bits"], EXPECTED) < 0.001
    other = Engine(write_checkpoint(tmp_path / "bert", seed=1), device="cpu")
    with pytest.raises(FastclozeError, match="overwrite"):
        resume("checkpoint", tmp_path / "other", with_engine(other))


def test_an_unfinished_priming_study_resumes(engine, tmp_path):
    def run(out=None):
        return prime(STORED / "stimuli.csv", out, models=engine, scenarios="word")

    found = resume("prime", tmp_path, run)
    # The study had finished the unprimed condition, and half of the related one.
    assert [report.resumed_rows for report in found.reports] == [4, 2, 0]
    assert_same_rows(found.trials, run().trials, FP16_BITS)


@pytest.mark.parametrize("name", ["causal", "corrected"])
def test_an_unfinished_causal_run_resumes(name, tmp_path, caplog):
    out = shutil.copytree(LATER / "unfinished" / name, tmp_path / name)
    before, engine = shard_states(out), Engine(LATER / "gpt2-bundle", device="cpu")
    found = engine.score(LATER / "rows.csv", out=out, correct_boundaries=name == "corrected")
    assert before.items() < shard_states(out).items()
    assert largest_difference(found.collect()["surprisal_bits"], CAUSAL["target"]) < 0.001
    assert not caplog.text


def test_a_folder_of_choices_opens_whole():
    (shards,) = (LATER / "choose/scores").iterdir()
    expected = [bits for row in zip(CAUSAL["target"], CAUSAL["other"], strict=True) for bits in row]
    assert largest_difference(scan(shards).collect()["surprisal_bits"], expected) < 0.001
    assert [footer["command"] for footer in fastcloze.provenance(shards)] == ["choose"] * 2


@pytest.mark.parametrize(("by", "groups"), [([], []), (["target"], [1, 1, 2, 1, 1])])
def test_a_folder_of_choices_is_summarised_again_from_its_stored_scores(by, groups, tmp_path):
    out = shutil.copytree(LATER / "choose", tmp_path / "choose")
    before, engine = shard_states(out), Engine(LATER / "gpt2-bundle", device="cpu")
    found = choose(LATER / "rows.csv", out, models=engine, by=by, **CHOICE)
    assert shard_states(out) == before
    assert [report.resumed_rows for report in found.reports] == [6]
    assert_same_rows(found.choices.collect(), pl.read_parquet(LATER / "choose/choices.parquet"))
    summary, released = (pl.read_csv(each / "summary.csv") for each in (out, LATER / "choose"))
    assert_same_rows(summary.drop(by).head(1), released)
    assert sorted(summary["n"][1:]) == sorted(groups)
    assert (out / "accuracy.png").exists()


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("start", {}, "their start token was '<pad>', and it is now '<go>'"),
        ("start-unused", {"bos": False}, None),
        ("spaces", {"correct_boundaries": True}, "missed some of the tokens that begin with"),
        ("spaces-plain", {}, None),
    ],
)
def test_a_run_is_refused_with_the_reason_only_if_its_scores_are_now_corrected(
    name, options, reason, tmp_path
):
    if name.startswith("start"):
        folder = odd.write_odd(tmp_path / "m", *odd.STARTS["only in the template"][:4])
    else:
        folder = odd.write_with_runs_of_spaces(tmp_path / "m")
    out = shutil.copytree(LATER / "unfinished" / name, tmp_path / name)
    run = partial(Engine(folder, device="cpu").score, LATER / "rows.csv", **options)
    if reason:
        with pytest.raises(FastclozeError, match=reason):
            run(out=out)
        assert len(shard_states(out)) == 1
    else:
        assert_same_rows(run(out=out), run())
