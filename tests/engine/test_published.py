"""Scores against those that Misra, Ettinger and Rayz published."""

import numpy as np
import polars as pl
import pytest

from fastcloze import Engine, scan
from tests.support.helpers import BASE, fastcloze, largest_difference, research_data

SIZES = [60, pytest.param(2000, marks=pytest.mark.full)]


def published_rows(count):
    table = pl.read_csv(research_data("priming/published_bert-base-uncased.csv"))
    table = table.sample(count, seed=0)
    return pl.concat(
        table.select(
            "target",
            context=f"{kind}_context",
            their_bits=-pl.col(f"{kind}_probability").log(2),
            their_rank=f"{kind}_rank",
        )
        for kind in ("isolated", "related", "unrelated")
    )


@pytest.mark.parametrize("count", SIZES)
def test_surprisal_and_rank_match_and_fp16_is_close(base, count):
    found = base.score(published_rows(count))
    half = Engine(BASE, device="cpu", precision="fp16").score(found.select("context", "target"))
    errors = (
        largest_difference(found["surprisal_bits"], found["their_bits"]),
        largest_difference(half["surprisal_bits"], found["surprisal_bits"]),
    )
    off = np.abs(found["rank"].to_numpy() - found["their_rank"].to_numpy())
    print(f"fp32 {errors[0]:.5f} bit, fp16 {errors[1]:.4f} bit, {(off > 0).sum()} ranks differ")
    assert errors[0] < 1e-3
    assert 0 < errors[1] < 0.05
    assert off.max() <= 2
    assert (off > 0).mean() < 0.02


@pytest.mark.full
def test_constraint_and_entropy_match_on_all_stimuli(tmp_path):
    fastcloze("score", research_data("priming/stimuli.csv"), "--out", tmp_path, "--device", "cpu")
    published = pl.read_csv(research_data("priming/published_constraints_bert-base-uncased.csv"))
    found = scan(tmp_path).collect()
    assert dict(found["status"].value_counts().rows()) == {"ok": 23_230, "multiple_blanks": 2}
    both = found.filter(status="ok").join(published.unique("context"), "context", how="left")
    assert largest_difference(both["top_prob"], both["constraint"]) < 1e-3
    assert largest_difference(both["entropy_bits"], both["entropy"]) < 1e-3
