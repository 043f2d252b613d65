"""The similarity study from input to tables and figures."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import polars as pl

from fastcloze.analysis import common
from fastcloze.analysis.options import DEFAULT_SPACY_MODEL, SimilarityOptions
from fastcloze.analysis.similarity import bert, dce
from fastcloze.analysis.similarity.design import USUAL_GOLD, Design, wanted_columns
from fastcloze.analysis.similarity.metrics import draw_layers, draw_predictions, metrics_table
from fastcloze.analysis.statistics import MIN_PAIRS
from fastcloze.engine.api import ModelLike, executor_of
from fastcloze.engine.job import Report
from fastcloze.engine.options import EngineConfig
from fastcloze.errors import FastclozeError, log, option
from fastcloze.files import writing_to
from fastcloze.options import DEFAULT_MODEL, Writing, as_list
from fastcloze.paths import AnyPath, PathLike, as_path
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.in_memory import Data, as_table
from fastcloze.tables.read.options import ReadOptions, reading_with
from fastcloze.tables.read.source import open_source
from fastcloze.tables.write.delimited import write_delimited
from fastcloze.tables.write.layout import keep_names

_FILES = ["pairs.parquet", "metrics.csv", "submission/*_subtask[12].tsv"]
_FILES += [f"{stem}.{kind}" for stem in ("predictions", "layers") for kind in ("png", "svg")]


@dataclass(frozen=True)
class Similarity:
    pairs: pl.DataFrame
    metrics: pl.DataFrame | None  # None without gold ratings.
    statuses: Counter[str]
    reports: list[Report]


@common.with_keywords
def similarity(
    data: Data,
    out: PathLike | None = None,
    *,
    options: SimilarityOptions,
    model: ModelLike = DEFAULT_MODEL,
    read: ReadOptions | None = None,
    parse_numbers: bool = False,
    writing: Annotated[Writing, "shard_rows", "overwrite"],
    config: EngineConfig,
    progress: bool = False,
) -> Similarity:
    """Rate how similar two words are within a text, or one word is across two texts.

    By default, the words are the two in <strong> tags in `context1`, and those in `context2`.

    Parameters:
        data: A table or paths, as for `Engine.score`. `sim1` and `sim2` are gold ratings, if any.
        out: A folder for the tables, figures and vectors. Without it, no file is kept.
        text_column: One or two other columns. Two that each have one word are compared across.
        word_column: The column with that word, or one for each text. Otherwise it is in tags.
        gold: The column with people's ratings, or two if each row has two similarities.
        method: "bert" for a language model's vectors, or "dce" for those of spaCy's dependencies.
        model: A name or an Engine.
        layers: The sets of layers to sum, each as for `Engine.embed`. By default the last 1, 2, 4.
        sweep: Add each single layer.
        from_shards: Use the vectors in this folder's context1 and context2, and no model.
        spacy_model, vectors, link_prepositions: For "dce": the parser, a word2vec or GloVe file,
            and whether words that a preposition links count as neighbours.
        submission: Also write the SemEval task's files.
        seed: Of the bootstrap.
        read, parse_numbers, shard_rows, overwrite: As for `Engine.score`.
        progress: As for `Engine`, for models given by name.

    Returns:
        `.pairs`, with `row`, `config`, `sim1`, `sim2`, `change`, `status` and your columns.
        `.metrics`, None without gold ratings: `config`, `n`, and `change_pearson`,
        `change_uncentered`, `rating_spearman` and `rating_harmonic` with `_low` and `_high`. Where
        a row has one similarity, they have `sim`, and `rating_spearman` and `rating_pearson`. Also
        `.statuses` and `.reports`.

    Example:
        >>> fastcloze.similarity("examples/pairs.tsv").metrics["config", "n"].rows()
        [('last1', 8), ('last2', 8), ('last4', 8)]
    """
    method, stored = options.method, options.from_shards
    if not isinstance(options.layers, str | int | None):
        options = replace(options, layers=list(options.layers))
    of_bert = {
        option("layers"): as_list(options.layers),
        option("sweep", True): options.sweep,
        option("from_shards"): stored,
        option("model"): model != DEFAULT_MODEL and not callable(model),
    }
    of_dce = {
        option("vectors"): options.vectors,
        option("link_prepositions", True): options.link_prepositions,
        option("spacy_model"): options.spacy_model != DEFAULT_SPACY_MODEL,
    }
    for named, value in (of_dce if method == "bert" else of_bert).items():
        if value:
            raise FastclozeError(
                f"{named} has no meaning with {option('method', method)}. Drop one."
            )
    texts, words, named_gold = map(list, (options.text_column, options.word_column, options.gold))
    data = as_table(data, None, 'similarity([{"context1": {}, ...}])')
    read = reading_with(read, parse_numbers=parse_numbers)
    source = open_source(data, wanted_columns(texts, words), read)
    common.find_columns(source.schema.names, named_gold, "gold")
    table = source.read_all()
    design = Design(table, texts, words)
    if options.submission and design.n_ratings != 2:
        raise FastclozeError(
            f"{option('submission', True)} needs two words in each of two contexts. Drop it."
        )
    human = design.gold(table, named_gold)
    if out is not None:
        source.mention_numbers()
    reports = []

    with common.given_or_temporary(out) as path:
        folder = common.StudyFolder(path, _FILES, source, method, writing.overwrite)
        if method == "bert" and stored is None:
            executor = executor_of(model, config, progress)
            reports = bert.embed_contexts(executor, source, design, options, folder.scores, writing)
        if method == "bert":
            scores = as_path(stored or folder.scores)
            pairs, provenance = bert.rate(scores, source, table, design, options)
        else:
            pairs, provenance = dce.rate(table, design, options)

        given = for_polars(table if out is None else common.storable(table))
        names = keep_names(given.column_names, pairs.columns, expected=[*USUAL_GOLD, "sim"])
        pairs = pairs.hstack(pl.DataFrame(given).rename(names)[pairs["row"]])
        statuses = Counter(pairs.unique("row", maintain_order=True)["status"].to_list())
        if left_out := [f"{n:,} {status}" for status, n in statuses.items() if status != "ok"]:
            log.warning(
                f"Pairs with a null rating (see the status column): {', '.join(left_out)}. "
                + design.hint
            )
        metrics = None if human is None else metrics_table(pairs, human, options.seed)
        if out is not None:
            with writing_to(path):
                folder.write_table(pairs.lazy(), provenance)
                if options.submission:
                    _write_submission(path / "submission", pairs)
                if metrics is not None and human is not None:
                    _write_evaluation(path, pairs, human, metrics)
    return Similarity(pairs, metrics, statuses, reports)


def _write_evaluation(
    folder: AnyPath, pairs: pl.DataFrame, human: np.ndarray, metrics: pl.DataFrame
) -> None:
    write_delimited(folder / "metrics.csv", [metrics])
    if (metrics["n"] < MIN_PAIRS).any():
        log.warning(f"The metrics are empty: they need at least {MIN_PAIRS} rated pairs.")
    is_swept = metrics["config"].str.starts_with(bert.SWEPT)
    draw_predictions(folder / "predictions", pairs, human, metrics.filter(~is_swept))
    if is_swept.any():
        draw_layers(folder / "layers", metrics.filter(is_swept))


def _write_submission(folder: AnyPath, pairs: pl.DataFrame) -> None:
    """A line for every pair, in order, as the task's scorer needs."""
    folder.mkdir(exist_ok=True)
    filled = pairs.with_columns(pl.col(pl.Float64).fill_null(np.nan))
    for (config,), group in filled.group_by("config"):
        write_delimited(folder / f"{config}_subtask1.tsv", [group.select("change")])
        ratings = group.select(sim_context1="sim1", sim_context2="sim2")
        write_delimited(folder / f"{config}_subtask2.tsv", [ratings])
