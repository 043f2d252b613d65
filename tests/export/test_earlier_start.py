"""Bundles from the release that took Qwen's piece <s> for its start token."""

import json

import pytest

from fastcloze import Engine
from fastcloze.export.cache import ModelSource
from tests.support import odd_causal as odd
from tests.support.helpers import largest_difference, reference
from tests.support.internals import bundle_of
from tests.support.stored_runs import rewrite_as_version_2

RIGHT = reference("odd_causal")["starts"]
ROWS = {"context": [odd.CONTEXT] * 2, "target": odd.TARGET}
GUESS = "The model's files name no special token as the start of a text, so <s> is taken. If the"


@pytest.mark.parametrize("case", [case for case in odd.STARTS if "piece" in case])
def test_a_bundle_gets_the_start_of_a_new_export(case, tmp_path):
    checkpoint = odd.write_odd(tmp_path / "m", *odd.STARTS[case][:4])
    new = ModelSource(str(checkpoint)).export(tmp_path / "bundle", ["fp32"])
    stated = json.loads((checkpoint / "config.json").read_text()).get("bos_token_id")
    extras = {"checks": 2, "former_marks": [[] if stated is None else [stated], []]}
    rewrite_as_version_2(
        new.folder, extras, [GUESS], before=[new.load_tokenizer().token_to_id("<s>")]
    )
    engine = Engine(new.folder, device="cpu", precision="fp32")
    assert largest_difference(engine.score(ROWS)["surprisal_bits"], [RIGHT[case]] * 2) < 1e-3
    assert bundle_of(engine).warnings == new.warnings
