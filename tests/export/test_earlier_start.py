"""Bundles, cache entries and runs from the release that took Qwen's piece <s> for its start."""

import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from fastcloze import Engine, FastclozeError
from fastcloze.bundles.bundle import write_manifest
from fastcloze.bundles.cache import ModelSource
from tests.support import odd_causal as odd
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import largest_difference, reference

RIGHT = reference("odd_causal")["starts"]
ROWS = {"context": [odd.CONTEXT] * 2, "target": odd.TARGET}
QWEN = "qwen with a piece"
GUESS = "The model's files name no special token as the start of a text, so <s> is taken."


def write_model(tmp_path, case=QWEN):
    return str(odd.write_odd(tmp_path / "m", *odd.STARTS[case][:4]))


def as_released(bundle, start=None):
    """Rewrite a manifest as that release wrote it, with the start that it took wrongly."""
    config = bundle.config | {"fastcloze": bundle.config["fastcloze"] | {"checks": 2}}
    bundle = replace(bundle, config=config, warnings=[])
    if start:
        special = replace(bundle.special, before=[bundle.load_tokenizer().token_to_id(start)])
        bundle = replace(bundle, special=special, warnings=[GUESS])
    write_manifest(bundle)


def stored_checks(bundle):
    return json.loads((bundle.folder / "bundle.json").read_text())["config"]["fastcloze"]["checks"]


@pytest.mark.parametrize("case", [case for case in odd.STARTS if "piece" in case])
def test_a_bundle_gets_the_start_of_a_new_export(case, tmp_path):
    new = ModelSource(write_model(tmp_path, case)).export(tmp_path / "bundle", ["fp32"])
    as_released(new, "<s>")
    engine = Engine(new.folder, device="cpu")
    assert largest_difference(engine.score(ROWS)["surprisal_bits"], [RIGHT[case]] * 2) < 1e-3
    assert (engine.bundle.fingerprint, engine.bundle.warnings) == (new.fingerprint, new.warnings)


def test_a_cache_entry_is_made_again_only_if_it_may_be_wrong(tmp_path):
    source = ModelSource(write_model(tmp_path))
    as_released(source.bundle())
    assert stored_checks(source.bundle()) == 2
    as_released(source.bundle(), "<s>")
    assert stored_checks(source.bundle()) == 3
    source = ModelSource(str(write_checkpoint(tmp_path / "e", "gpt2", architectures=["GPT2Model"])))
    as_released(source.bundle())
    assert stored_checks(source.bundle()) == 3


def test_a_run_resumes_only_if_it_began_with_the_right_start(tmp_path):
    engine, out = Engine(write_model(tmp_path), device="cpu"), tmp_path / "out"
    engine.score(ROWS, out=out, shard_rows=1)
    first, second = sorted(out.glob("part-*"))
    second.unlink()
    footer, table = json.loads(pq.read_metadata(first).metadata[b"fastcloze"]), pq.read_table(first)

    def resume(footer):
        pq.write_table(table.replace_schema_metadata({"fastcloze": json.dumps(footer)}), first)
        return engine.score(ROWS, out=out, shard_rows=1).collect()["surprisal_bits"]

    with pytest.raises(FastclozeError, match="their start token was '<s>'"):
        resume(footer | {"start_token": "<s>"})
    del footer["start_token"], footer["model_kind"]  # As in version 0.1.
    assert largest_difference(resume(footer | {"rules": 2}), [RIGHT[QWEN]] * 2) < 1e-3
