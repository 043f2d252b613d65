"""The commands of the studies: they parse, call the study, and print its summary."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastcloze.cli.display import counts, print_rate, print_table, say
from fastcloze.cli.options import Inputs, ModelFlag, ModelsFlag, StudyOut, models_of, with_groups
from fastcloze.engine.options import ChoiceOptions, EngineConfig
from fastcloze.errors import FastclozeError
from fastcloze.lazy import pl
from fastcloze.options import Writing
from fastcloze.studies.options import (
    PrimeOptions,
    SimilarityOptions,
    StimuliOptions,
)
from fastcloze.tables.read.options import ReadOptions

_MAX_PRINTED_ROWS = 200
_MAX_PRINTED_CHOICES = 5000  # Options in all.
_CHOICE_COLUMNS = "model", "option", "surprisal_bits", "probability", "chosen", "status", "note"


@partial(with_groups, first=["option_column", "context_column", "answer_column"])
def choose(
    inputs: Inputs,
    *,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The folder for tables and a figure.")
    ] = None,
    model: ModelFlag = None,
    models: ModelsFlag = None,
    options: ChoiceOptions,
    writing: Writing,
    config: EngineConfig,
    reading: ReadOptions,
) -> None:
    """Ask which of each row's options a model prefers, and how often that is the right one.

    fastcloze choose pairs.csv --option-column good --option-column bad
    """
    from fastcloze.engine.tasks.choose import Choose
    from fastcloze.studies.choice.study import run_study
    from fastcloze.text.status import nothing_scored

    named, most = models_of(model, models, config), None if out else _MAX_PRINTED_CHOICES
    result = run_study(inputs, out, options, named, reading, writing, most)
    print_rate(result.reports)
    if out is None:
        rows = result.choices.collect().select("row", *_CHOICE_COLUMNS)
        print_table(rows.drop([] if named.names[1:] else "model").to_dict(as_series=False))
        print()
    if not result.statuses["ok"]:
        raise nothing_scored(result.statuses, Choose.hint)
    shown = result.summary
    if len(shown) > _MAX_PRINTED_ROWS:
        shown = shown.unique("model", keep="first", maintain_order=True)  # The pooled rows.
    print_table(shown.to_dict(as_series=False))
    say(f"Choices: {counts(result.statuses)}." + (f" The results are in {out}." if out else ""))


@with_groups
def prime(
    inputs: Inputs,
    *,
    out: StudyOut,
    model: ModelFlag = None,
    models: ModelsFlag = None,
    options: PrimeOptions,
    writing: Writing,
    config: EngineConfig,
    reading: ReadOptions,
) -> None:
    """Measure how much a related prime lowers a target's surprisal, by constraint."""
    from fastcloze.studies.priming.conditions import Condition
    from fastcloze.studies.priming.study import run_study

    result = run_study(inputs, out, options, models_of(model, models, config), reading, writing)
    print_rate(result.reports, "contexts")
    if not result.statuses["ok"]:
        raise FastclozeError("No trial could be scored: see the statuses above.", Condition.hint)
    n = pl.col("n")
    pooled = (
        result.summary.filter(relation="all")
        .group_by("scenario", "bin")
        .agg(n.sum(), (pl.col("facilitation_bits", "primed") * n).sum() / n.sum())
    )
    print_table(pooled.sort("scenario", "bin").to_dict(as_series=False))
    if result.human is not None:
        print()
        print_table(result.human.to_dict(as_series=False))
    say(f"Trials: {counts(result.statuses)}. The results are in {out}.")


@with_groups
def stimuli(
    triples: Annotated[Path, Argument(help="A table with target, related and unrelated.")],
    corpus: Annotated[Path, Argument(help="A text file with one sentence a line.")],
    *,
    out: Annotated[Path, Option("--out", "-o", help="A .csv, .tsv or .parquet file.")],
    model: ModelFlag = None,
    models: ModelsFlag = None,
    options: StimuliOptions,
    writing: Annotated[Writing, "overwrite", "escape"],
    config: EngineConfig,
    reading: ReadOptions,
) -> None:
    """Build the input of prime: for each target, a corpus sentence in each bin of constraint."""
    from fastcloze.studies.priming.stimuli import run_study

    result = run_study(
        triples, corpus, out, options, models_of(model, models, config), reading, writing
    )
    print_rate(result.reports, "contexts")
    if len(unfilled := result.unfilled):
        print_table(unfilled.rename({"bins": "unfilled_bins"}).to_dict(as_series=False))
        say(
            f"Warning: {unfilled['bins'].list.len().sum():,} bins of {len(unfilled):,} targets "
            "could not be filled. A larger corpus or --max-candidates may fill them."
        )
    say(f"{len(result.rows):,} stimuli are in {out}.")


@with_groups
def similarity(
    inputs: Inputs,
    *,
    out: StudyOut,
    model: ModelFlag = None,
    models: ModelsFlag = None,
    options: SimilarityOptions,
    writing: Annotated[Writing, "shard_rows", "overwrite"],
    config: EngineConfig,
    reading: ReadOptions,
) -> None:
    """Rate how similar two words are in a context (CoSimLex), or one word in two (RAW-C)."""
    from fastcloze.studies.similarity.study import run_study

    if model and options.from_shards:
        raise FastclozeError("--model has no meaning with --from-shards.", "Drop it.")
    result = run_study(inputs, out, options, models_of(model, models, config), reading, writing)
    if result.reports:
        print_rate(result.reports, "contexts")
    if result.metrics is not None:
        rows = result.metrics.rows(named=True)
        labels = result.metrics.select("^(model|config|n)$").to_dict(as_series=False)
        names = result.metrics.columns[len(labels) :: 3]  # An interval follows each.
        print_table(labels | {name: [_with_interval(row, name) for row in rows] for name in names})
    say(f"Pairs: {counts(result.statuses)}. The results are in {out}.")
    if not result.statuses["ok"]:
        raise FastclozeError("No pair could be rated.", "The warning above says what each needs.")


def _with_interval(row: dict[str, float | None], name: str) -> str:
    value, low, high = row[name], row[f"{name}_low"], row[f"{name}_high"]
    return "" if None in (value, low, high) else f"{value:.4f} [{low:.2f}, {high:.2f}]"
