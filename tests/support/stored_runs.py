"""The runs whose results are in tests/stored/5581cae. Their names are relative to that folder.

To record a release, run this file in a folder that has the inputs and the bundles, with that
release's fastcloze on the path. An export records its checkpoint's whole path, so these bundles
were exported with `Checkpoint.name` shortened to the folder's name.
"""

import errno
from contextlib import suppress
from itertools import count
from unittest import mock

from fastcloze import Engine, FastclozeError, choose, predict
from fastcloze.tables.write.shards import ParquetFile

MASKED, CAUSAL = "bert-bundle", "gpt2-bundle"


def _run(model, method, file="rows.csv", **options):
    def run(out):
        engine = Engine(model, device="cpu")
        return getattr(engine, method)(file, out=out, shard_rows=3, **options).collect()

    return run


def _predict(out):
    engine = Engine(MASKED, device="cpu")
    return predict("rows.csv", out=out, model=engine, top_k=3, shard_rows=3).collect()


def _choose(out):
    columns = {"option_columns": ["target", "other"], "context_column": "context"}
    return choose("rows.csv", out, models=Engine(CAUSAL, device="cpu"), shard_rows=3, **columns)


RUNS = {
    "score": _run(MASKED, "score"),
    "words-by": _run(CAUSAL, "words", "words.csv", text_column="word", by="item"),
    "per-token": _run(CAUSAL, "words", per_token=True),
    "per-text": _run(MASKED, "words", per_text=True),
    "predict": _predict,
    "embed": _run(MASKED, "embed", word_column="target"),
    "models": _run(MASKED, "score", models=[MASKED, CAUSAL]),
    "choose": _choose,
}
FINISHED = ["score", "models"]


def _stop(run, out, n_shards):
    """Make a run whose disk is full after `n_shards` shards."""
    commit, commits = ParquetFile.commit, count()

    def commit_or_fail(file, footer):
        if next(commits) >= n_shards:
            raise OSError(errno.ENOSPC, "The disk is full.")
        commit(file, footer)

    with mock.patch.object(ParquetFile, "commit", commit_or_fail), suppress(FastclozeError):
        run(out)


if __name__ == "__main__":
    for name in FINISHED:
        RUNS[name](f"finished/{name}")
    for name, run in RUNS.items():
        _stop(run, f"unfinished/{name}", 3 if name == "models" else 1)
