"""The similarity study from input to tables and figures."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from fastcloze.analysis import common
from fastcloze.analysis.common import with_keywords
from fastcloze.analysis.similarity import bert, dce, figures
from fastcloze.analysis.similarity.design import CONTEXTS, USUAL_GOLD, Design, wanted_columns
from fastcloze.analysis.similarity.metrics import metrics_table
from fastcloze.analysis.similarity.options import DEFAULT_SPACY_MODEL, SimilarityOptions
from fastcloze.analysis.similarity.ratings import Ratings, pairs_table, rate
from fastcloze.analysis.statistics import MIN_PAIRS
from fastcloze.engine.api import ModelLike, executor_of
from fastcloze.engine.job import Report
from fastcloze.engine.objectives import OBJECTIVES
from fastcloze.engine.options import EngineConfig, Layers
from fastcloze.errors import FastclozeError, log, option
from fastcloze.files import writing_to
from fastcloze.options import DEFAULT_MODEL
from fastcloze.paths import AnyPath, PathLike, as_path, local_path
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.columns import WantedColumn, require_columns
from fastcloze.tables.read.in_memory import Data
from fastcloze.tables.read.notebook import as_table
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.source import Source, open_source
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


@dataclass(frozen=True)
class _Rated:
    ratings: list[Ratings]
    provenance: dict[str, Any]
    swept: list[str] = field(default_factory=list)


@with_keywords
def similarity(
    data: Data,
    out: PathLike | None = None,
    *,
    options: SimilarityOptions,
    model: ModelLike = DEFAULT_MODEL,
    read: ReadOptions | None = None,
    shard_rows: int | None = None,
    overwrite: bool = False,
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
        read, shard_rows, overwrite: As for `Engine.score`.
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
    method, layers, sweep = options.method, options.layers, options.sweep
    stored = options.from_shards
    specs = [layers] if isinstance(layers, str | int) else None if layers is None else list(layers)
    of_bert = {option("layers"): specs, option("sweep", True): sweep, option("from_shards"): stored}
    of_dce = {
        option("vectors"): options.vectors,
        option("link_prepositions", True): options.link_prepositions,
    }
    of_dce[option("spacy_model")] = options.spacy_model != DEFAULT_SPACY_MODEL
    of_bert[option("model")] = model != DEFAULT_MODEL and not callable(model)
    for named, value in (of_dce if method == "bert" else of_bert).items():
        if value:
            raise FastclozeError(
                f"{named} has no meaning with {option('method', method)}. Drop one."
            )
    texts, words, named_gold = map(list, (options.text_column, options.word_column, options.gold))
    data = as_table(data, None, 'similarity([{"context1": {}, ...}])')
    source = open_source(data, wanted_columns(texts, words), read)
    wanted_gold = [WantedColumn(name, option("gold")) for name in named_gold]
    require_columns("The table", source.schema.names, wanted_gold)
    table = source.read_all()
    design = Design.of(table, texts, words)
    if options.submission and design.n_ratings != 2:
        raise FastclozeError(
            f"{option('submission', True)} needs two words in each of two contexts. Drop it."
        )
    human = design.gold(table, named_gold)
    if out is not None:
        source.mention_numbers()
    reports = []

    with common.given_or_temporary(out) as path:
        folder = common.StudyFolder(path, _FILES, source, method, overwrite=overwrite)
        if method == "bert" and stored is None:
            executor = executor_of(model, config, progress)
            encoder = executor.model.encoder
            if not OBJECTIVES[encoder.objective].sees_both_sides:
                log.warning(
                    "A causal model does not see the words after a word, so they have no effect "
                    "on its vector. A masked model sees the whole text."
                )
            configs = bert.layer_configs(specs, sweep, encoder.sizes.n_layers)
            embed = partial(bert.embed_context, shard_rows=shard_rows, overwrite=overwrite)
            reports = [
                embed(executor, source, finder, configs, folder.scores / name)
                for name, finder in zip(CONTEXTS, design.finders, strict=False)
            ]
        if method == "bert":
            rated = _from_shards(
                as_path(stored or folder.scores), source, table, design, specs, sweep
            )
        else:
            rated = _by_dependencies(table, design, options)

        given = for_polars(table if out is None else common.storable(table))
        pairs = _with_user_columns(pairs_table(rated.ratings), given)
        statuses = Counter(pairs.unique("row")["status"].to_list())
        if left_out := [f"{n:,} {status}" for status, n in statuses.items() if status != "ok"]:
            log.warning(
                f"Pairs with a null rating (see the status column): {', '.join(left_out)}. "
                + design.hint
            )
        metrics = None if human is None else metrics_table(pairs, human, options.seed)
        if out is not None:
            with writing_to(path):
                folder.write_table(pairs.lazy(), rated.provenance)
                if options.submission:
                    _write_submission(path / "submission", pairs)
                if metrics is not None and human is not None:
                    _write_evaluation(path, pairs, human, metrics, rated.swept)
    return Similarity(pairs, metrics, statuses, reports)


def _from_shards(
    scores: AnyPath,
    source: Source,
    table: pa.Table,
    design: Design,
    specs: Sequence[Layers] | None,
    sweep: bool,
) -> _Rated:
    if (scores / "scores").is_dir() and not (scores / CONTEXTS[0]).exists():
        scores /= "scores"
    folders = {
        scores / name: finder for name, finder in zip(CONTEXTS, design.finders, strict=False)
    }
    footers = [
        bert.stored_footer(folder, source, table, finder, is_across=design.is_across)
        for folder, finder in folders.items()
    ]
    first, second = footers[0], footers[-1]
    made = [(f["model_fingerprint"], f["precision"], f["options"]["pool"]) for f in (first, second)]
    starts = {footer["start_token"] for footer in footers if "start_token" in footer}
    if made[0] != made[1] or len(starts) > 1:
        raise FastclozeError(
            f"The two contexts in {scores} differ in model, start token, precision or "
            f"{option('pool')}. Embed them alike."
        )
    top = first["model_layers"]
    log.info(f"The vectors are {first['model']}'s, from {scores}.")
    configs = bert.layer_configs(specs, sweep, top)
    vectors = [bert.stored_vectors(folder, configs, design.n_words) for folder in folders]
    ratings = rate(vectors, is_across=design.is_across)
    swept = [bert.sweep_name(layer) for layer in range(top + 1) if sweep]
    record = {key: first[key] for key in common.MODEL_KEYS} | {"pool": first["options"]["pool"]}
    return _Rated(ratings, record, swept)


def _by_dependencies(table: pa.Table, design: Design, options: SimilarityOptions) -> _Rated:
    model, link = os.fspath(options.spacy_model), options.link_prepositions
    file = None if options.vectors is None else local_path(options.vectors, option("vectors"))
    if file and not file.is_file():
        raise FastclozeError(f"{option('vectors', file)} does not exist. Check the path.")
    nlp = dce.load_parser(model, needs_vectors=file is None)
    provenance = {
        "spacy_model": "{lang}_{name}-{version}".format(**nlp.meta),
        "vectors": file and file.name,
        "link_prepositions": link,
    }
    columns = [[whole] for whole in dce.dce_vectors(table, design, nlp, file, link)]
    return _Rated(rate(columns, is_across=design.is_across), provenance)


def _with_user_columns(pairs: pl.DataFrame, table: pa.Table) -> pl.DataFrame:
    names = keep_names(table.column_names, pairs.columns, expected=[*USUAL_GOLD, "sim"])
    return pairs.hstack(pl.DataFrame(table).rename(names)[pairs["row"]])


def _write_evaluation(
    folder: AnyPath, pairs: pl.DataFrame, human: np.ndarray, metrics: pl.DataFrame, swept: list[str]
) -> None:
    write_delimited(folder / "metrics.csv", [metrics])
    if (metrics["n"] < MIN_PAIRS).any():
        log.warning(f"The metrics are empty: they need at least {MIN_PAIRS} rated pairs.")
    is_swept = pl.col("config").is_in(swept)
    figures.draw_predictions(folder / "predictions", pairs, human, metrics.filter(~is_swept))
    if swept:
        figures.draw_layers(folder / "layers", metrics.filter(is_swept))


def _write_submission(folder: AnyPath, pairs: pl.DataFrame) -> None:
    """A line for every pair, in order, as the task's scorer needs."""
    folder.mkdir(exist_ok=True)
    filled = pairs.with_columns(pl.col(pl.Float64).fill_null(np.nan))
    for (config,), group in filled.group_by("config"):
        write_delimited(folder / f"{config}_subtask1.tsv", [group.select("change")])
        ratings = group.select(sim_context1="sim1", sim_context2="sim2")
        write_delimited(folder / f"{config}_subtask2.tsv", [ratings])
