"""`predict` as a function, for those who have no Engine yet."""

import polars as pl

from fastcloze.analysis.common import ModelLike, load_engine, with_keywords
from fastcloze.engine.options import EngineConfig, PredictOptions
from fastcloze.engine.tasks.predict import Predict
from fastcloze.options import DEFAULT_MODEL
from fastcloze.paths import PathLike
from fastcloze.tables.read.in_memory import Data
from fastcloze.tables.read.notebook import as_table
from fastcloze.tables.read.options import ReadOptions


@with_keywords
def predict(
    data: Data,
    out: PathLike | None = None,
    *,
    options: PredictOptions,
    model: ModelLike = DEFAULT_MODEL,
    read: ReadOptions | None = None,
    shard_rows: int | None = None,
    overwrite: bool = False,
    config: EngineConfig,
    progress: bool = False,
) -> pl.DataFrame | pl.LazyFrame:
    """The most probable whole words for each context's blank. A masked model's have one token.

    Parameters:
        data: A list of contexts, or anything that `Engine.score` takes.
        top_k: How many words to give for each context.
        model: A name or an Engine.
        context_column, context_template, bos, leading_space, window: As for `Engine.score`.
        read, out, shard_rows, overwrite: As for `Engine.score`.
        progress: As for `Engine`, for a model given by name.

    Returns:
        A polars DataFrame, or with `out` a LazyFrame, with a row for each context and word: `row`,
        your columns, `status`, `note`, `rank`, `word`, `probability`, `surprisal_bits` and
        `n_pieces`.

    Example:
        >>> context = "At the zoo we saw elephants, zebras and a very tall ___."
        >>> fastcloze.predict([context], top_k=2, model="openai-community/gpt2")["word"].to_list()
        ['elephant', 'giraffe']
    """
    task, data = Predict(**vars(options)), as_table(data, options.context_column, "predict([{}])")
    given = {"read": read, "out": out, "shard_rows": shard_rows, "overwrite": overwrite}
    return load_engine(model, config, progress).frame(task, data, given)
