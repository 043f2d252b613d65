"""What a thousand one-token targets for each context cost, against a single one."""

from statistics import median

import polars as pl
import pytest

from fastcloze import Engine
from fastcloze.bench.measure import file_to_shards
from fastcloze.bench.workloads import Sentences
from fastcloze.engine.options import ScoreOptions
from fastcloze.engine.tasks.score import Score
from tests.support.helpers import BASE
from tests.support.internals import encoder_of, executor_of

N_CONTEXTS, N_TARGETS, ROUNDS = 200, 1000, 3


@pytest.mark.parametrize(
    ("surprisal_only", "least_ratio"), [(True, 0.75), (False, 0.5)], ids=["surprisal", "ranks"]
)
@pytest.mark.parametrize("precision", ["fp32", None], ids=["fp32", "default"])
def test_a_thousand_targets(record, tmp_path, precision, surprisal_only, least_ratio):
    """The host's work for each target is held against the model's time in fp32."""
    engine = Engine(BASE, device="cpu", precision=precision)
    task = Score(ScoreOptions(surprisal_only=surprisal_only))
    sentences, files = (
        Sentences(encoder_of(engine)),
        [tmp_path / "one.parquet", tmp_path / "many.parquet"],
    )
    sentences.write("cloze", files[0], N_CONTEXTS)
    targets = pl.DataFrame({"target": sentences.words[:N_TARGETS].to_pylist()})
    contexts = pl.read_parquet(files[0]).select("context")
    contexts.join(targets, how="cross", maintain_order="left_right").write_parquet(files[1])

    _, warm_up = file_to_shards(executor_of(engine), task, files[1])
    assert warm_up.statuses == {"ok": N_CONTEXTS * N_TARGETS}
    rounds = [
        [file_to_shards(executor_of(engine), task, file)[0] for file in files]
        for _ in range(ROUNDS)
    ]
    one, many = (N_CONTEXTS / median(seconds) for seconds in zip(*rounds, strict=True))
    record({"contexts_per_second": {"one": one, "thousand": many}, "ratio": many / one})
    if not precision and many / one < least_ratio:
        pytest.xfail(f"the same work is a larger share of the default's time: {many / one:.2f}")
    assert many / one >= least_ratio
