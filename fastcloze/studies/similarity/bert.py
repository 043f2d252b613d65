"""Vectors from a language model: ordinary `embed` shards, which are read one at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from fastcloze.engine.model import Model
from fastcloze.engine.objectives import OBJECTIVES
from fastcloze.engine.options import layer_spec, parse_layers
from fastcloze.engine.run import Job, Report, describe, run_jobs
from fastcloze.engine.several_models import Models
from fastcloze.engine.tasks.embed import Embed
from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.options import as_list
from fastcloze.paths import AnyPath
from fastcloze.studies.options import SimilarityOptions
from fastcloze.studies.scores import folder_name, model_record
from fastcloze.studies.similarity.design import (
    CONTEXTS,
    Design,
    TextVectors,
    pairs_table,
    words_of_rows,
)
from fastcloze.tables.footer import Footer, finished_shards, first_footer, scan_files
from fastcloze.tables.read.columns import fold
from fastcloze.tables.read.source import Source
from fastcloze.tables.write.output import Output, Run

Configs = dict[str, tuple[int, ...]]

SWEPT = "layer_"  # The start of the name of each config that a sweep adds.
_DEFAULT_COUNTS = 1, 2, 4


def _layer_configs(options: SimilarityOptions, top: int) -> Configs:
    names = [layer_spec(spec) for spec in as_list(options.layers)]
    names = names or [f"last{count}" for count in _DEFAULT_COUNTS if count <= top + 1]
    configs = {name: parse_layers(name, top) for name in names}
    return configs | {f"{SWEPT}{layer}": (layer,) for layer in range(top + 1) if options.sweep}


def embed_contexts(
    models: Models, source: Source, design: Design, options: SimilarityOptions, output: Output
) -> tuple[dict[str, AnyPath], list[Report]]:
    """Embed the texts, and return each model's folder. A model that is not listed is named "".

    One pass gives every config. Stored layers are used again if they are enough.
    """
    folders = {}

    def jobs_of(name: str, model: Model) -> list[Job]:
        if not OBJECTIVES[model.encoder.objective].sees_both_sides:
            log.warning(
                "A causal model does not see the words after a word, so they have no effect on its "
                "vector. A masked model sees the whole text."
            )
        folder = output.root / folder_name(model) if models.are_listed else output.root
        folders[name if models.are_listed else ""] = folder
        wanted = set().union(*_layer_configs(options, model.encoder.sizes.n_layers).values())
        return [
            _job(model, finder, wanted, source, folder / context, output.writing.overwrite)
            for context, finder in zip(CONTEXTS, design.finders, strict=False)
        ]

    return folders, [result.report for result in run_jobs(models, jobs_of, source, output)]


def _job(
    model: Model, finder: Embed, wanted: set[int], source: Source, folder: AnyPath, overwrite: bool
) -> Job:
    stored, run = {} if overwrite else first_footer(folder), describe(model, finder, source)
    have: set[int] = set()
    if all(
        stored.get(key) == run[key] for key in ("command", "input_fingerprint", "model_fingerprint")
    ):
        have = set(parse_layers(stored["options"]["layers"], stored["model_layers"]))
    task = Embed(replace(finder.options, layers=layer_spec(sorted(wanted | have))))
    is_lacking = bool(have) and not wanted <= have
    notice = f"{folder} lacks some of these layers, so it is computed again." if is_lacking else ""
    return Job(task, Run(folder, describe(model, task, source), overwrite=is_lacking), notice)


def rate(
    scores: AnyPath, source: Source, table: pa.Table, design: Design, options: SimilarityOptions
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Give the table of pairs from the vectors in a folder, and where those came from."""
    if not (scores / CONTEXTS[0]).exists():
        scores = scores / "scores" if (scores / "scores").is_dir() else scores
        if of_models := sorted(str(path.parent) for path in scores.glob(f"*/{CONTEXTS[0]}")):
            raise OptionError(
                Option("from_shards"),
                f"takes one model's vectors, and {scores} has those of several.",
                f"Give one of {', '.join(of_models)}.",
            )
    folders = [scores / name for name in CONTEXTS[: len(design.finders)]]
    footers = [
        _stored_footer(folder, source, table, finder, is_across=design.is_across)
        for folder, finder in zip(folders, design.finders, strict=True)
    ]
    made = {(f["model_fingerprint"], f["precision"], f["options"]["pool"]) for f in footers}
    if len(made) > 1 or len({f["start_token"] for f in footers if "start_token" in f}) > 1:
        raise FastclozeError(
            f"The two contexts in {scores} differ in model, start token, precision or "
            f"{Option('pool')}.",
            "Embed them alike.",
        )
    first = footers[0]
    log.info(f"The vectors are {first['model']}'s, from {scores}.")
    configs = _layer_configs(options, first["model_layers"])
    columns = [_stored_vectors(folder, configs, design.n_words) for folder in folders]
    record = model_record(first) | {"pool": first["options"]["pool"]}
    return pairs_table(design, columns, list(configs)), record


def _stored_footer(
    folder: AnyPath, source: Source, table: pa.Table, finder: Embed, *, is_across: bool
) -> Footer:
    """The footer of `embed` shards, once it is sure that they are of this input and context."""
    footer = next(iter(finished_shards(folder).values()))
    options, context = footer["options"], finder.options.text_column
    of_words = (
        f" --word-column {finder.options.word_column}" if finder.options.spans == "word" else ""
    )
    if footer["input_fingerprint"] != source.fingerprint:
        cause = "was not made from this input, or the input has changed since"
    elif footer["command"] != "embed" or fold(options["text_column"]) != fold(context):
        cause = f"does not hold the vectors of {context}"
    elif is_across and not _finds_the_same_words(finder, options, table):
        where = finder.options.word_column if of_words else "tags"
        cause = f"does not hold the vectors of the words in {where}"
    elif options["combine"]:
        cause = "holds combined layers, not separate ones"
    else:
        return footer
    raise FastclozeError(
        f"{folder} {cause}.",
        f"Drop {Option('from_shards')}, or fill a new folder with: fastcloze embed INPUT "
        f"--text-column {context}{of_words} --spans {finder.options.spans} --layers all --out "
        f"DIR/{folder.name}",
    )


def _finds_the_same_words(finder: Embed, options: dict[str, Any], table: pa.Table) -> bool:
    stored = Embed(
        replace(finder.options, spans=options["spans"], word_column=options["word_column"])
    )
    return stored == finder or stored.places(table)[1].equals(finder.places(table)[1])


def _stored_vectors(folder: AnyPath, configs: Configs, n_words: int) -> Iterator[TextVectors]:
    """Only one shard's needed layers are in memory at a time."""
    names = {layer: f"layer_{layer}" for layer in set().union(*configs.values())}
    for path in finished_shards(folder):
        shard = scan_files([path])
        if missing := set(names.values()) - set(shard.collect_schema()):
            raise FastclozeError(
                f"{folder} lacks {', '.join(sorted(missing))}.",
                f"Ask only for the layers that it has with {Option('layers')}, or embed again "
                "with more.",
            )
        spans = shard.select("row", "status", *names.values()).collect()
        rows = words_of_rows(spans["row"].to_numpy(), spans["status"].to_numpy(), n_words)
        words = spans[np.array([at for _, indices in rows for at in indices], int)]
        sums = [np.sum([words[names[n]].to_numpy() for n in c], axis=0) for c in configs.values()]
        vectors = iter(np.stack(sums, axis=1))
        yield from ((status, [next(vectors) for _ in indices]) for status, indices in rows)
