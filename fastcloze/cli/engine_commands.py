"""The commands that stream rows through a model, and `export`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastcloze import errors
from fastcloze.cli.display import print_report, print_table, say
from fastcloze.cli.options import (
    MODEL_HELP,
    Inputs,
    ModelFlag,
    ModelsFlag,
    Out,
    models_of,
    with_groups,
)
from fastcloze.engine.options import (
    EmbedOptions,
    EngineConfig,
    PredictOptions,
    ScoreOptions,
    WordsOptions,
)
from fastcloze.errors import FastclozeError, log, require_choice
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.options import Route, Writing
from fastcloze.paths import as_path, local_path
from fastcloze.tables.read.options import ReadOptions

_MAX_INPUT_ROWS, _MAX_PRINTED_ROWS = 500, 5000
_MAX_PRINTED_BYTES = 4 << 20
_ADD_OUT = "Add --out with a folder, or with a .parquet, .csv or .tsv file."


def _command(name: str, kind: Any, description: str) -> Callable[..., None]:
    """Make one of the commands that differ only in their `kind` of options."""

    def command(
        inputs: Inputs,
        *,
        model: ModelFlag = None,
        models: ModelsFlag = None,
        options: kind,
        out: Out = None,
        writing: Writing,
        config: EngineConfig,
        reading: ReadOptions,
    ) -> None:
        from fastcloze.engine.run import run
        from fastcloze.engine.tasks.commands import open_task
        from fastcloze.tables.read.schemas import in_parts
        from fastcloze.tables.write.output import Output, is_text_file

        if out is None or is_text_file(out):  # Numbers are then shown as they were written.
            reading = replace(reading, parse_numbers=False)
        named = models_of(model, models, config)
        task, source = open_task(options, inputs, reading)
        n_rows = source.n_rows * (options.top_k if kind is PredictOptions else 1)
        if out is None and (source.n_rows > _MAX_INPUT_ROWS or n_rows > _MAX_PRINTED_ROWS):
            raise FastclozeError(f"{n_rows:,} rows are too many to print.", _ADD_OUT)
        output = Output(as_path(out), source, writing) if out else None
        table, reports = run(named, task, source, output, 2 * _MAX_PRINTED_BYTES)
        if table is not None:
            shown = next(in_parts(table[:_MAX_PRINTED_ROWS], _MAX_PRINTED_BYTES))
            print_table(shown.to_pydict())
            if (n_rows := sum(report.statuses.total() for report in reports.values())) > len(shown):
                log.warning(f"Only {len(shown):,} of {n_rows:,} rows are shown. {_ADD_OUT}")
        for name, report in reports.items():
            if named.are_listed:
                say(f"{name}:")
            print_report(report)
        if failed := [name for name, report in reports.items() if not report.statuses["ok"]]:
            by = f" by {failed[0]}" if named.are_listed else ""
            raise FastclozeError(f"No row could be scored{by}: see the statuses above.", task.hint)

    command.__name__, command.__doc__ = name, description
    return with_groups(command)


score = _command(
    "score", ScoreOptions, "Score each row's target in its context's blank (___, [MASK] or <mask>)."
)
words = _command("words", WordsOptions, "Score each word of each text, as score would.")
predict = _command(
    "predict", PredictOptions, "Give the most probable whole words for each context's blank."
)
embed = _command(
    "embed",
    EmbedOptions,
    "Write the vectors of words given by start and end, <strong> tags or a word column.",
)


@with_groups
def export(
    named: Annotated[list[str] | None, Argument(metavar="MODEL...", help=MODEL_HELP)] = None,
    *,
    model: ModelFlag = None,
    models: ModelsFlag = None,
    out: Annotated[
        Path | None, Option("--out", "-o", help="The bundle's folder. By default, the cache.")
    ] = None,
    precision: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="fp32 (the default), fp16, or int8 with fp32. Repeatable."),
    ] = None,
    config: Annotated[EngineConfig, "revision", "trust_remote_code"],
    route: Annotated[Route, Option(help="auto takes the direct route where it can.")] = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a bundle, or refresh the cache from the hub.")
    ] = False,
) -> None:
    """Turn a checkpoint into a bundle, which runs without the hub and without PyTorch."""
    from fastcloze.export.cache import ModelSource
    from fastcloze.files import explained
    from fastcloze.runtime.backends import Setup
    from fastcloze.runtime.device import Gpu

    if not (named or model or models):
        raise FastclozeError("No model is named.", "Give a hub name or a folder.")
    names = models_of([*(named or []), *(model or [])], models, config).names
    if out and len(names) > 1:
        raise FastclozeError("A bundle holds one model.", "Give --out with one model at a time.")
    precisions = precision or [EXACT.name]
    require_choice(errors.Option("precision"), precisions[0], PRECISIONS)
    for name in names:
        source = ModelSource(name, config.revision, route, config.trust_remote_code)
        if out is None:
            bundle = source.bundle(Setup(Gpu(), PRECISIONS[precisions[0]]), refresh=overwrite)
            for each in precisions:
                source.weights(bundle, each)
        else:
            with explained(out):
                bundle = source.export(local_path(out, "A bundle"), precisions, overwrite=overwrite)
        for warning in bundle.warnings:
            if warning.concerns_every_run:
                log.warning(warning)
        say(f"The bundle of {bundle.model} is ready ({', '.join(precisions)}).")
        print(bundle.folder)
