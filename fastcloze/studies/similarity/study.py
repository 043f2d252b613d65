"""The similarity study from input to tables and figures."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pyarrow as pa

from fastcloze.engine.api import ModelLike, ModelList, models_in
from fastcloze.engine.options import Layers
from fastcloze.engine.run import Report
from fastcloze.engine.several_models import Models
from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.options import DEFAULT_MODEL, Repeatable, Writing, as_list
from fastcloze.paths import AnyPath, PathLike, as_path
from fastcloze.studies import common, scores
from fastcloze.studies.options import DEFAULT_SPACY_MODEL, SimilarityMethod, SimilarityOptions
from fastcloze.studies.similarity import bert, dce
from fastcloze.studies.similarity.design import USUAL_GOLD, Design, wanted_columns
from fastcloze.studies.similarity.metrics import draw_layers, draw_predictions, metrics_table
from fastcloze.studies.statistics import MIN_PAIRS
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.in_memory import Data, as_table
from fastcloze.tables.read.options import ReadOptions, reading_in
from fastcloze.tables.read.source import open_source
from fastcloze.tables.write.delimited import write_delimited
from fastcloze.tables.write.layout import keep_names
from fastcloze.tables.write.output import Study

_OF_A_MODEL = [f"{stem}.{kind}" for stem in ("predictions", "layers") for kind in ("png", "svg")]
_OF_A_MODEL += ["submission/*_subtask[12].tsv"]
_FILES = ["pairs.parquet", "metrics.csv", *_OF_A_MODEL, *(f"models/*/{f}" for f in _OF_A_MODEL)]


@dataclass(frozen=True)
class Similarity:
    pairs: pl.DataFrame
    metrics: pl.DataFrame | None  # None without gold ratings.
    statuses: Counter[str]
    reports: list[Report]


def similarity(
    data: Data,
    out: PathLike | None = None,
    *,
    text_column: Repeatable = (),
    word_column: Repeatable = (),
    gold: Repeatable = (),
    method: SimilarityMethod = "bert",
    submission: bool = False,
    seed: int = 0,
    layers: Layers | Sequence[Layers] | None = None,
    sweep: bool = False,
    from_shards: PathLike | None = None,
    spacy_model: str | os.PathLike[str] = DEFAULT_SPACY_MODEL,
    vectors: PathLike | None = None,
    link_prepositions: bool = False,
    model: ModelLike = DEFAULT_MODEL,
    models: ModelList = (),
    as_written: bool = False,
    read: ReadOptions | None = None,
    parse_numbers: bool | None = None,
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
        model, models: A name or an Engine, or several. With several, the tables get a `model`.
        layers: The sets of layers to sum, each as for `Engine.embed`. By default the last 1, 2, 4.
        sweep: Add each single layer.
        from_shards: Use the vectors in this folder's context1 and context2, and no model.
        spacy_model, vectors, link_prepositions: For "dce": the parser, a word2vec or GloVe file,
            and whether words that a preposition links count as neighbours.
        submission: Also write the SemEval task's files.
        seed: Of the bootstrap.
        as_written, read, parse_numbers, shard_rows, overwrite: As for `Engine.score`.
        device, precision, revision, trust_remote_code, max_batch_tokens, threads, gpu_tuning,
        self_check, workers, ray_address, progress: As for `Engine`, for models given by name.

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
    keywords = dict(locals())
    options, writing = SimilarityOptions.among(keywords), Writing.among(keywords)
    return run_study(data, out, options, models_in(keywords), reading_in(keywords), writing)


def run_study(
    data: Data,
    out: PathLike | None,
    options: SimilarityOptions,
    models: Models,
    read: ReadOptions,
    writing: Writing,
) -> Similarity:
    method, stored = options.method, options.from_shards
    if not isinstance(options.layers, str | int | None):
        options = replace(options, layers=list(options.layers))
    of_bert = {
        Option("layers"): as_list(options.layers),
        Option("sweep", True): options.sweep,
        Option("from_shards"): stored,
        Option("model"): models.names != [DEFAULT_MODEL],
    }
    of_dce = {
        Option("vectors"): options.vectors,
        Option("link_prepositions", True): options.link_prepositions,
        Option("spacy_model"): options.spacy_model != DEFAULT_SPACY_MODEL,
    }
    for named, value in (of_dce if method == "bert" else of_bert).items():
        if value:
            raise FastclozeError(
                f"{named} has no meaning with {Option('method', method)}.", "Drop one."
            )
    if stored and models.are_listed:
        raise OptionError(
            Option("models"), f"has no meaning with {Option('from_shards')}.", "Drop one."
        )
    texts, words, named_gold = map(list, (options.text_column, options.word_column, options.gold))
    data = as_table(data, None, 'similarity([{"context1": {}, ...}])')
    source = open_source(data, wanted_columns(texts, words), read)
    common.find_columns(source.schema.names, named_gold, "gold")
    table = source.read_all()
    design = Design(table, texts, words, as_written=options.as_written)
    if options.submission and design.n_ratings != 2:
        raise OptionError(
            Option("submission", True), "needs two words in each of two contexts.", "Drop it."
        )
    human = design.gold(table, named_gold)

    with scores.study_output(out, source, writing, Study(method, _FILES)) as output:
        folders: dict[str, AnyPath] = {"": as_path(stored or output.root)}
        reports: list[Report] = []
        if method == "bert" and stored is None:
            folders, reports = bert.embed_contexts(models, source, design, options, output)
        rated = {
            name: dce.rate(table, design, options)
            if method == "dce"
            else bert.rate(folder, source, table, design, options)
            for name, folder in folders.items()
        }
        ratings = {name: pairs for name, (pairs, _) in rated.items()}
        pairs = _beside_the_input(
            _stacked(ratings), table if out is None else common.storable(table)
        )
        statuses = _count(ratings.values(), design)
        metrics = {
            n: metrics_table(ratings[n], human, options.seed) for n in ratings if human is not None
        }
        result = Similarity(pairs, _stacked(metrics) if metrics else None, statuses, reports)
        if out is None:
            return result
        with output.making_results():
            records = {name: record for name, (_, record) in rated.items()}
            scores.write_table(output, pairs.lazy(), records.get("", {"models": records}))
            if result.metrics is not None:
                _write_metrics(output.path / "metrics.csv", result.metrics)
            for name, folder in folders.items():
                place = output.path / "models" / folder.name if name else output.path
                if options.submission:
                    _write_submission(place / "submission", ratings[name])
                if human is not None:
                    _draw(place, ratings[name], human, metrics[name])
    return result


def _stacked(by_model: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Join the models' tables, with a `model` column. A lone table named "" gets none."""
    if "" in by_model:
        return by_model[""]
    tables = (table.with_columns(model=pl.lit(name)) for name, table in by_model.items())
    return pl.concat(tables).select(pl.col("^(row)$"), "model", pl.exclude("row", "model"))


def _beside_the_input(pairs: pl.DataFrame, table: pa.Table) -> pl.DataFrame:
    given = for_polars(table)
    names = keep_names(given.column_names, pairs.columns, expected=[*USUAL_GOLD, "sim"])
    return pairs.hstack(pl.DataFrame(given).rename(names)[pairs["row"]])


def _count(ratings: Iterable[pl.DataFrame], design: Design) -> Counter[str]:
    """Count the statuses of the input rows, once for each model."""
    by_row = (pairs.unique("row", maintain_order=True)["status"] for pairs in ratings)
    statuses = Counter(status for column in by_row for status in column)
    if left_out := [f"{n:,} {status}" for status, n in statuses.items() if status != "ok"]:
        log.warning(
            f"Pairs with a null rating (see the status column): {', '.join(left_out)}. "
            + design.hint
        )
    return statuses


def _write_metrics(file: AnyPath, metrics: pl.DataFrame) -> None:
    write_delimited(file, [metrics])
    if (metrics["n"] < MIN_PAIRS).any():
        log.warning(f"The metrics are empty: they need at least {MIN_PAIRS} rated pairs.")


def _draw(folder: AnyPath, pairs: pl.DataFrame, human: np.ndarray, metrics: pl.DataFrame) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    is_swept = metrics["config"].str.starts_with(bert.SWEPT)
    draw_predictions(folder / "predictions", pairs, human, metrics.filter(~is_swept))
    if is_swept.any():
        draw_layers(folder / "layers", metrics.filter(is_swept))


def _write_submission(folder: AnyPath, pairs: pl.DataFrame) -> None:
    """A line for every pair, in order, as the task's scorer needs."""
    folder.mkdir(parents=True, exist_ok=True)
    filled = pairs.with_columns(pl.col(pl.Float64).fill_null(np.nan))
    for (config,), group in filled.group_by("config"):
        write_delimited(folder / f"{config}_subtask1.tsv", [group.select("change")])
        ratings = group.select(sim_context1="sim1", sim_context2="sim2")
        write_delimited(folder / f"{config}_subtask2.tsv", [ratings])
