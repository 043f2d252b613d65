"""From the options' scores to a decision for each row, a batch of whole rows at a time."""

from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from fastcloze.engine.options import ChoiceOptions
from fastcloze.engine.tasks.choice_table import for_comparing
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import finished_shards
from fastcloze.tables.read.columns import text_column
from fastcloze.tables.read.parquet import open_parquet
from fastcloze.tables.read.source import Source

RESULTS = ["model", "option_index", "option", "surprisal_bits", "n_pieces", "probability"]
RESULTS += ["chosen", "is_answer", "status", "note"]
MEAN = "mean_surprisal_bits"

TIE_BITS = 1e-4  # Equal texts that are scored in different batches may differ by rounding.
_BATCH_OPTIONS = 65_536


def result_columns(options: ChoiceOptions) -> list[str]:
    return [*RESULTS, MEAN] if options.per_token_mean else RESULTS


def scored_rows(source: Source, shards: AnyPath) -> Iterator[tuple[pa.Table, pl.DataFrame]]:
    """Consecutive rows of the input, each time with the scores of all of their options."""
    tables, held = source.tables(), source.no_rows()
    for scores in _whole_rows(shards):
        while len(scores):  # The input comes in tables of bounded size.
            held = held if len(held) else next(filter(len, tables))
            first = scores["row"][0]
            count = min(scores["row"][-1] - first + 1, len(held))
            n_options = scores["row"].search_sorted(first + count, "left")
            yield held[:count], scores[:n_options]
            held, scores = held[count:], scores[n_options:]


def _whole_rows(shards: AnyPath) -> Iterator[pl.DataFrame]:
    """Join small batches, and never part the options of one row."""
    held = pl.DataFrame()
    for path in finished_shards(shards):
        with open_parquet(path) as file:
            for batch in map(pl.DataFrame, file.iter_batches(_BATCH_OPTIONS)):
                held = pl.concat([held, batch]) if len(held) else batch
                last = held["row"].search_sorted(held["row"][-1], "left")
                if len(held) >= _BATCH_OPTIONS and last:
                    yield held[:last].rechunk()
                    held = held[last:]
    yield held.rechunk()


def decide(
    given: pa.Table, scores: pl.DataFrame, model: str, options: ChoiceOptions
) -> pl.DataFrame:
    """`row` and the results. If one of a row's options has no score, the row has no choice."""
    status = pl.col("status")
    is_answer = pl.col("option_index") == 0 if options.has_answers else pl.lit(None, pl.Boolean)
    faults = [pl.when(status != "ok").then(status)]
    faults.append(pl.when(pl.len().over("row") < 2).then(pl.lit("single_option")))
    if options.answer_column is not None:
        cells = text_column(given, options.answer_column).to_arrow(), scores["option"].to_arrow()
        answers, written = (pl.Series(for_comparing(each, options)) for each in cells)
        answers = answers[scores["row"] - scores["row"][0]]
        is_answer = pl.lit((written == answers) & (answers != ""))
        faults.append(
            pl.when(~pl.col("is_answer").any().over("row")).then(pl.lit("answer_not_found"))
        )
    scores = scores.with_columns(is_answer=is_answer, model=pl.lit(model))
    scores = scores.with_columns(status=pl.coalesce(*faults, status))

    is_ok = status == "ok"
    scores = scores.with_columns(
        *(pl.when(is_ok).then(name) for name in ("surprisal_bits", "n_pieces", "note")),
        is_decided=is_ok.all().over("row"),
    )
    bits = pl.col("surprisal_bits") / (pl.col("n_pieces") if options.per_token_mean else 1)
    scores = scores.with_columns(bits.alias(MEAN), behind=bits - bits.min().over("row"))
    odds, is_best = (-np.log(2) * pl.col("behind")).exp(), pl.col("behind") < TIE_BITS
    when_decided = pl.when("is_decided")
    is_tied = is_best & (is_best.sum().over("row") > 1)
    unscored = pl.when(is_ok & ~pl.col("is_decided")).then(pl.lit("other_option_unscored"))
    extra_note = unscored.when(is_ok & is_tied).then(pl.lit("tie"))
    return scores.with_columns(
        probability=when_decided.then(odds / odds.sum().over("row")),
        chosen=when_decided.then(is_best & ~is_tied),
        note=pl.concat_str("note", extra_note, separator=",", ignore_nulls=True).replace("", None),
    ).select("row", *result_columns(options))
