"""Vectors from a language model: ordinary `embed` shards, which are read one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastcloze.analysis import common
from fastcloze.analysis.similarity.ratings import Vectors, words_of_rows
from fastcloze.engine.executor import Executor
from fastcloze.engine.job import Output, Report, run
from fastcloze.engine.options import Layers, Writing, layer_spec, parse_layers
from fastcloze.engine.tasks.embed import Embed
from fastcloze.errors import FastclozeError, log, option
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import Footer, finished_shards, first_footers, scan_files
from fastcloze.tables.read.columns import fold
from fastcloze.tables.read.source import Source

Configs = dict[str, tuple[int, ...]]

_DEFAULT_COUNTS = 1, 2, 4


def sweep_name(layer: int) -> str:
    return f"layer_{layer}"


def layer_configs(specs: Sequence[Layers] | None, sweep: bool, top: int) -> Configs:
    names = [layer_spec(spec) for spec in specs or []]
    names = names or [f"last{count}" for count in _DEFAULT_COUNTS if count <= top + 1]
    configs = {name: parse_layers(name, top) for name in names}
    return configs | {sweep_name(layer): (layer,) for layer in range(top + 1) if sweep}


def embed_context(
    executor: Executor,
    source: Source,
    finder: Embed,
    configs: Configs,
    folder: AnyPath,
    *,
    shard_rows: int | None,
    overwrite: bool,
) -> Report:
    """One pass gives every config. Stored layers are used again if they are enough."""
    layers = set().union(*configs.values())
    if not overwrite and (stored := _same_run(executor, source, folder)):
        have = set(parse_layers(stored["options"]["layers"], stored["model_layers"]))
        if overwrite := not layers <= have:
            log.info(f"{folder} lacks some of these layers, so it is computed again.")
        layers |= have
    task = replace(finder, layers=layer_spec(sorted(layers)))
    output = Output(folder, Writing(shard_rows=shard_rows, overwrite=overwrite))
    return run(executor, task, source, output)[1]


def _same_run(executor: Executor, source: Source, folder: AnyPath) -> Footer | None:
    ours = common.model_record(executor) | {"command": "embed"}
    ours["input_fingerprint"] = source.fingerprint
    keys = "command", "input_fingerprint", "model_fingerprint", "precision"
    return next((f for f in first_footers(folder) if all(f.get(k) == ours[k] for k in keys)), None)


def stored_footer(
    folder: AnyPath, source: Source, table: pa.Table, finder: Embed, *, is_across: bool
) -> Footer:
    """The footer of `embed` shards, once it is sure that they are of this input and context."""
    footer = next(iter(finished_shards(folder).values()))
    options, context = footer["options"], finder.text_column
    of_words = f" --word-column {finder.word_column}" if finder.spans == "word" else ""
    if footer["input_fingerprint"] != source.fingerprint:
        cause = "was not made from this input, or the input has changed since"
    elif footer["command"] != "embed" or fold(options["text_column"]) != fold(context):
        cause = f"does not hold the vectors of {context}"
    elif is_across and not _finds_the_same_words(finder, options, table):
        where = finder.word_column if of_words else "tags"
        cause = f"does not hold the vectors of the words in {where}"
    elif options["combine"]:
        cause = "holds combined layers, not separate ones"
    else:
        return footer
    raise FastclozeError(
        f"{folder} {cause}. Drop {option('from_shards')}, or fill a new folder with: fastcloze "
        f"embed INPUT --text-column {context}{of_words} --spans {finder.spans} --layers all "
        f"--out DIR/{folder.name}"
    )


def _finds_the_same_words(finder: Embed, options: dict[str, Any], table: pa.Table) -> bool:
    stored = replace(finder, spans=options["spans"], word_column=options["word_column"])
    return stored == finder or stored.places(table)[1].equals(finder.places(table)[1])


def stored_vectors(folder: AnyPath, configs: Configs, n_words: int) -> Iterator[Vectors]:
    """Only one shard's needed layers are in memory at a time."""
    names = {layer: f"layer_{layer}" for layer in set().union(*configs.values())}
    for path in finished_shards(folder):
        shard = scan_files([path])
        if missing := set(names.values()) - set(shard.collect_schema()):
            raise FastclozeError(
                f"{folder} lacks {', '.join(sorted(missing))}. Ask only for the layers that it has "
                f"with {option('layers')}, or embed again with more."
            )
        spans = shard.select("row", "status", *names.values()).collect()
        status, words = words_of_rows(spans["row"].to_numpy(), spans["status"].to_numpy(), n_words)
        word_rows, sums = spans[words.ravel()], {}
        for config, layers in configs.items():
            vectors = np.sum([word_rows[names[layer]].to_numpy() for layer in layers], axis=0)
            sums[config] = vectors.reshape(*words.shape, vectors.shape[-1])
        yield Vectors(status, sums)
