"""A token that overflows in a causal model spoils only what follows it."""

import numpy as np
import pytest

from fastcloze import Engine
from tests.support.checkpoints import CAUSAL_VOCABULARY, write_checkpoint
from tests.support.helpers import assert_same_rows

BAD = CAUSAL_VOCABULARY.index("~")


def huge_embedding(tensors):
    """Its first channel is so far from their mean that the first norm overflows fp32."""
    table = tensors["gpt_neox.embed_in.weight"]
    table[BAD], table[BAD, 0] = 3e38, -3e38


def huge_value(tensors):
    """No weight overflows fp16, but the first layer's value does, for that token alone."""
    table = tensors["model.embed_tokens.weight"]
    table[:, 0], table[BAD, 0] = 0, 3
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 6e4


@pytest.fixture(scope="module", params=["fp32", None, "int8", "fp16"])
def engine(request, tmp_path_factory):
    kind, edit = ("llama", huge_value) if request.param == "fp16" else ("gpt_neox", huge_embedding)
    model = write_checkpoint(tmp_path_factory.mktemp("overflow") / "m", kind, edit=edit)
    return Engine(model, device="cpu", precision=request.param, self_check=False)


def test_each_row_of_a_tree_is_as_it_is_alone(engine):
    random, words = np.random.default_rng(0), ["a", "dog", "saw", "~"]
    contexts = [" ".join(random.choice(words, random.integers(1, 6))) for _ in range(40)]
    rows = [{"context": f"the dog saw her with {text} ___", "target": "cat"} for text in contexts]
    together = engine.score(rows, layers="last").drop("row")
    assert together["status"].to_list() == ["non_finite" if "~" in c else "ok" for c in contexts]
    for at, row in enumerate(rows):
        alone = engine.score([row], layers="last").drop("row")
        assert_same_rows(together[at].drop("rank"), alone.drop("rank"), 0.03)


def test_the_words_before_it_keep_their_scores_at_the_cost_of_few_passes(engine, sequences_run):
    before = "the dog saw her with a cat and a key"
    expected = engine.words([before])["surprisal_bits"]
    sequences_run.clear()
    found = engine.words([f"{before} a~a {before} {before} {before}"])
    assert found["status"].to_list() == ["ok"] * 10 + ["non_finite"] * 31
    assert found["surprisal_bits"][:10].to_numpy() == pytest.approx(expected.to_numpy(), abs=0.03)
    assert len(sequences_run) < 16
