"""`predict` as a function, for those who have no Engine yet."""

import polars as pl

from fastcloze.engine.api import ModelLike, ModelList, models_in, run_to_frame
from fastcloze.engine.options import PredictOptions
from fastcloze.options import DEFAULT_MODEL
from fastcloze.paths import PathLike
from fastcloze.tables.read.in_memory import Data, as_table
from fastcloze.tables.read.options import ReadOptions


def predict(
    data: Data,
    *,
    top_k: int = 10,
    context_column: str = "context",
    context_template: str | None = None,
    prefix: str | None = None,
    chat: bool = False,
    bos: bool = True,
    leading_space: bool = False,
    window: int | None = None,
    model: ModelLike = DEFAULT_MODEL,
    models: ModelList = (),
    as_written: bool = False,
    read: ReadOptions | None = None,
    parse_numbers: bool | None = None,
    out: PathLike | None = None,
    shard_rows: int | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    max_batch_tokens: int | None = None,
    threads: int | None = None,
    gpu_tuning: str | None = None,
    self_check: bool = True,
    workers: int | None = None,
    ray_address: str | None = None,
    progress: bool = False,
) -> pl.DataFrame | pl.LazyFrame:
    """The most probable whole words for each context's blank, as `Engine.predict` gives them.

    A masked model's words have one token.

    Parameters:
        data, top_k, context_column, context_template, bos, leading_space: As for `Engine.predict`.
        prefix, chat, window, as_written, read, parse_numbers: As for `Engine.predict`.
        out, shard_rows, overwrite: As for `Engine.predict`.
        model: A name or an Engine.
        models: Repeatable in its place, as for `Engine.score`.
        device, precision, revision, trust_remote_code, max_batch_tokens, threads, gpu_tuning,
        self_check, workers, ray_address, progress: As for `Engine`, for models given by name.

    Example:
        >>> context = "At the zoo we saw elephants, zebras and a very tall ___."
        >>> fastcloze.predict([context], top_k=2, model="openai-community/gpt2")["word"].to_list()
        ['elephant', 'giraffe']
    """
    keywords = dict(locals())
    data = as_table(data, context_column, "predict([{}])")
    return run_to_frame(models_in(keywords), PredictOptions.among(keywords), data, keywords)
