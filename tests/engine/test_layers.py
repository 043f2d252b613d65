"""Word vectors, the logit lens and limited contexts, against plain transformers."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest

from fastcloze import Engine, FastclozeError, predict, provenance
from fastcloze.models.precisions import PRECISIONS
from tests.support import layers as given
from tests.support.helpers import ROOT, assert_same_rows, fastcloze, largest_difference, reference
from tests.support.internals import encoder_of, executor_of

WORDS = given.SHORT.split()
CELLS = {"item": 1, "word": WORDS}
BY = {"text_column": "word", "by": "item"}
UNSTOPPED = {"as_written": True}  # The stored texts have no full stop.
BLANKS = {
    "context": [" ".join([*WORDS[:at], "___", *WORDS[at + 1 :]]) for at in range(len(WORDS))],
    "target": WORDS,
}
POOLS = {"mean": lambda x: np.mean(x, 0), "first": lambda x: x[0], "last": lambda x: x[-1]}


@pytest.fixture(scope="module")
def engine(request, checkpoint):
    name = request.param
    return Engine(
        name if "/" in name else checkpoint(name), device="cpu", precision="fp32"
    ), reference("layers")[name]


def with_models(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


def lens_of(table):
    return table.select(pl.col(r"^surprisal_bits_layer_\d+$")).to_numpy()


def vectors_of(table):
    layers = (table[name].to_numpy() for name in table.columns if name.startswith("layer_"))
    return np.stack([layer[:, given.STORED_COLUMNS] for layer in layers], axis=1)


def assert_matches(table, expected, pool="mean"):
    assert largest_difference(lens_of(table), [word["lens"] for word in expected]) < 0.01
    assert lens_of(table)[:, -1].tolist() == table["surprisal_bits"].to_list()
    vectors = [POOLS[pool](word["tokens"]) for word in expected]
    assert largest_difference(vectors_of(table), vectors) < 0.001


@with_models(*given.MODELS)
def test_every_family_matches_transformers(engine):
    engine, expected = engine
    everything = {"layers": "all", "lens": "all"} | UNSTOPPED
    short = engine.words([given.SHORT], **everything)
    assert short["n_pieces"].max() > 1
    assert_matches(short, expected["short"])
    assert_matches(engine.score(BLANKS, vector_at="target", **everything), expected["short"])

    limited = engine.words([given.SHORT], context_words=given.N_CONTEXT_WORDS, **UNSTOPPED)
    assert largest_difference(limited["surprisal_bits"], expected["limited"]) < 0.001

    words, is_causal = given.LONG.split(), encoder_of(engine).objective == "causal"
    windows = {"window": given.WINDOW, "stride": given.STRIDE} if is_causal else {}
    pattern = "|".join(rf"(?<=^.{{{len(' '.join(words[:at])) + 1}}})\S+" for at in given.LONG_WORDS)
    long = engine.words([given.LONG], word_pattern=pattern, **windows, **everything)
    assert_matches(long, expected["long"])


@with_models("bert", "llama")
@pytest.mark.parametrize("pool", POOLS)
def test_cells_tokens_and_texts_pool_their_own_tokens(engine, pool, set_limits):
    engine, expected = engine
    set_limits(engine, slice_bytes=9000)  # A text then spans several slices.
    options, short = {"layers": "all", "lens": "all"} | UNSTOPPED, expected["short"]
    assert_matches(engine.words(CELLS, pool=pool, **BY, **options), short, pool)
    tokens = [token for word in short for token in word["tokens"]]
    whole = {"lens": np.sum([word["lens"] for word in short], 0), "tokens": tokens}
    texts = engine.words([given.SHORT, "", given.SHORT], per_text=True, pool=pool, **options)
    assert_matches(texts.filter(status="ok"), [whole] * 2, pool)
    for data, more in ([given.SHORT], {}), (CELLS, BY):
        by_token = engine.words(data, per_token=True, **more, **options)
        assert largest_difference(vectors_of(by_token), tokens) < 0.001
        assert largest_difference(lens_of(by_token).sum(0), whole["lens"]) < 0.01


@with_models("bert", "gpt2")
def test_limited_contexts_by_every_route(engine, set_limits):
    engine, expected = engine
    set_limits(engine, block_bytes=400)
    options = {"context_words": given.N_CONTEXT_WORDS} | UNSTOPPED
    tokens = engine.words(CELLS, per_token=True, **BY, **options)
    by_cell = tokens.group_by("row", maintain_order=True).agg(pl.sum("surprisal_bits"))
    for found in engine.score(BLANKS, **options), engine.words(CELLS, **BY, **options), by_cell:
        assert largest_difference(found["surprisal_bits"], expected["limited"]) < 0.001
    texts = ["", given.SHORT, "a ___", f"[CLS] {given.SHORT} [SEP]"]
    assert_same_rows(engine.words(texts, context_words=99), engine.words(texts))


@with_models("gpt2")
@pytest.mark.parametrize("more", [{}, {"per_text": True}, {"context_words": 2}])
def test_corrected_boundaries_and_vectors_leave_each_other_alone(engine, more):
    run = partial(engine[0].words, [given.SHORT], **more)
    both = run(correct_boundaries=True, layers="all")
    for alone in run(correct_boundaries=True), run(layers="all"):
        assert_same_rows(both.select(alone.columns), alone)


@with_models("llama")
def test_combined_vectors_stream_and_resume(engine, tmp_path):
    engine, expected = engine
    options = {"layers": "1-2", "combine": "sum", "lens": 1, "shard_rows": 3, "out": tmp_path, **BY}
    engine.words(CELLS, **options)
    (tmp_path / "part-000001.parquet").unlink()
    found = engine.words(CELLS, **options).collect()
    summed = [np.mean(word["tokens"], 0)[1:3].sum(0) for word in expected["short"]]
    assert largest_difference(found["vector"].to_numpy()[:, given.STORED_COLUMNS], summed) < 0.001
    with pytest.raises(FastclozeError, match="differs in: pool"):
        engine.words(CELLS, pool="last", **options)


@with_models("gpt2")
def test_a_row_for_each_word_of_one_text_shares_a_pass(engine, sequences_run):
    engine, expected = engine
    ends = np.cumsum([len(word) + 1 for word in WORDS]) - 1
    rows = {"text": given.SHORT, "start": ends - list(map(len, WORDS)), "end": ends}
    found = engine.embed(rows, layers="all")
    assert [len(ids) for ids in sequences_run] == [1]
    assert sequences_run[0].shape[1] % 8 == 0
    vectors = [np.mean(word["tokens"], 0) for word in expected["short"]]
    assert largest_difference(vectors_of(found), vectors) < 0.001


@pytest.mark.parametrize("precision", ["fp16", "int16", "int8"])
def test_the_error_of_the_lens_is_measured_and_limited(
    checkpoint, precision, tmp_path, monkeypatch
):
    found = Engine(checkpoint("llama"), precision=precision).words(
        [given.SHORT], lens="all", out=tmp_path
    )
    stated = provenance(tmp_path)[0]["lens_error"]
    expected = [word["lens"] for word in reference("layers")["llama"]["short"]]
    errors = np.abs(lens_of(found.collect()) - expected).mean(0)
    assert list(stated) == ["0", "1", "2", "3"]
    assert all(0.2 < error / stated[str(n)]["mean_bits"] < 8 for n, error in enumerate(errors))

    engine = Engine(checkpoint("llama"), precision=precision)
    engine.words([given.SHORT])  # The top layer has passed.
    strict = replace(PRECISIONS[precision], max_mean_error_bits=stated["1"]["mean_bits"] * 0.9)
    executor_of(engine).choice.usual = replace(executor_of(engine).setup, precision=strict)
    executor_of(engine)._runner.network.setup = executor_of(engine).choice.usual
    with pytest.raises(FastclozeError, match=r"layer 1 by .* Leave those layers out"):
        engine.words([given.SHORT], lens=1)


@pytest.mark.parametrize(
    ("method", "options", "reason"),
    [
        ("score", {"vector_at": "target"}, "needs `layers`"),
        ("score", {"layers": 1, "pool": "last"}, "a blank has one token"),
        ("score", {"lens": 1, "target": False}, "`lens` has no meaning with target=False"),
        ("score", {"lens": 9}, 'lens="9" does not fit'),
        ("score", {"context_words": 0}, "from 1 to"),
        ("score", {"context_words": 2, "segments": True}, "no meaning with `context_words`"),
        ("words", {"pool": "last"}, "needs `layers`"),
        ("words", {"context_words": 2, "stride": 4}, "no meaning with `context_words`"),
        ("words", {"context_words": 2, "per_text": True}, "has no words"),
        ("words", {"layers": 1, "pool": "last", "per_token": True}, "no meaning with per_token"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(tiny, method, options, reason):
    with pytest.raises(FastclozeError, match=reason):
        getattr(tiny, method)(BLANKS | {"text": "a dog"}, **options)


def test_the_lens_needs_the_direct_route():
    with pytest.raises(FastclozeError, match="`lens` needs the direct route"):
        Engine(ROOT / "tests/stored/v1/traced").score(BLANKS, lens=1)


def test_predict_takes_several_models(checkpoint, tmp_path):
    models, contexts = [str(checkpoint(kind)) for kind in ("bert", "gpt2")], ["she saw a ___ ."]
    alone = (predict(contexts, model=m).with_columns(model=pl.lit(m)) for m in models)
    expected = pl.concat(alone)
    assert_same_rows(predict(contexts, models=models), expected)
    pl.DataFrame({"context": contexts}).write_csv(file := tmp_path / "rows.csv")
    fastcloze("predict", file, "--models", ",".join(models), "--out", tmp_path / "out.parquet")
    assert_same_rows(pl.read_parquet(tmp_path / "out.parquet"), expected)


def test_check_takes_the_new_options(tiny_model, tmp_path):
    pl.DataFrame({"text": [given.SHORT]}).write_csv(file := tmp_path / "rows.csv")
    options = "--layers", "all", "--lens", "1", "--context-words", "2", "--pool", "last"
    assert "ok" in fastcloze("check", file, "--for", "words", "-m", tiny_model, *options).stdout
