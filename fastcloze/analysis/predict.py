"""`predict` as a function, for those who have no Engine yet."""

import functools
from collections.abc import Callable
from typing import Any

import polars as pl

from fastcloze.analysis.common import with_keywords
from fastcloze.engine.api import Engine, ModelLike, Models, engine_of
from fastcloze.engine.options import EngineConfig, PredictOptions
from fastcloze.engine.several_models import model_names
from fastcloze.errors import log
from fastcloze.options import DEFAULT_MODEL, as_list
from fastcloze.paths import PathLike
from fastcloze.tables.read.in_memory import Data
from fastcloze.tables.read.options import ReadOptions


def _warning_of_out_by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """That place is released, but a reader would expect the model there."""

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > 1 and arguments[1] is not None:
            model = keywords.get("model", DEFAULT_MODEL)
            log.warning(
                f"predict's second argument is `out`, not the model: the words of {model} will be "
                f"written to {str(arguments[1])!r}. Name it as out=..., or give model=... instead."
            )
        return function(*arguments, **keywords)

    return checked


@_warning_of_out_by_position
@with_keywords
def predict(
    data: Data,
    out: PathLike | None = None,
    *,
    options: PredictOptions,
    model: ModelLike = DEFAULT_MODEL,
    models: Models = (),
    read: ReadOptions | None = None,
    parse_numbers: bool = False,
    shard_rows: int | None = None,
    overwrite: bool = False,
    config: EngineConfig,
    progress: bool = False,
) -> pl.DataFrame | pl.LazyFrame:
    """The most probable whole words for each context's blank, as `Engine.predict` gives them.

    A masked model's words have one token.

    Parameters:
        data, top_k, context_column, context_template, bos, leading_space: As for `Engine.predict`.
        window, read, parse_numbers, out, shard_rows, overwrite: As for `Engine.predict`.
        model: A name or an Engine.
        models: Several in its place, as for `Engine.score`.
        progress: As for `Engine`, for a model given by name.

    Example:
        >>> context = "At the zoo we saw elephants, zebras and a very tall ___."
        >>> fastcloze.predict([context], top_k=2, model="openai-community/gpt2")["word"].to_list()
        ['elephant', 'giraffe']
    """
    if listed := as_list(models):  # The first lends the others its settings, and no more is loaded.
        model = listed[0] if isinstance(listed[0], Engine) else model_names([str(listed[0])])[0]
    return engine_of(model, config, progress).predict(
        data,
        models=models,
        read=read,
        parse_numbers=parse_numbers,
        out=out,
        shard_rows=shard_rows,
        overwrite=overwrite,
        **vars(options),
    )
