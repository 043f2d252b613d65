"""The commands that stream rows through a model, and `export`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from fastcloze.cli.display import print_report, print_table, say
from fastcloze.cli.options import (
    MODEL_HELP,
    Inputs,
    ModelOption,
    Out,
    SeveralOption,
    is_given,
    with_groups,
)
from fastcloze.engine.options import (
    EmbedOptions,
    EngineConfig,
    PredictOptions,
    ScoreOptions,
    WordsCommandOptions,
)
from fastcloze.errors import FastclozeError, log, require_choice
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.options import DEFAULT_MODEL, Options, Route, Writing
from fastcloze.paths import as_path, local_path
from fastcloze.tables.read.options import ReadOptions

if TYPE_CHECKING:
    from fastcloze.engine.tasks.base import Task

_MAX_INPUT_ROWS, _MAX_PRINTED_ROWS = 500, 5000
_ADD_OUT = "Add --out with a folder, or with a .parquet, .csv or .tsv file."


def make_task(options: Options) -> "Task":
    """Make the task that a command's options ask for. The tasks are slow to import."""
    from fastcloze.engine.tasks.embed import Embed
    from fastcloze.engine.tasks.predict import Predict
    from fastcloze.engine.tasks.score import Score
    from fastcloze.engine.tasks.words import words_task

    if isinstance(options, WordsCommandOptions):
        return words_task(options)
    tasks: dict[type, Any] = {ScoreOptions: Score, EmbedOptions: Embed, PredictOptions: Predict}
    return tasks[type(options)](**vars(options))


def _command(name: str, kind: Any, description: str) -> Callable[..., None]:
    """Make `score`, `words` or `predict`, which differ only in their `kind` of options."""

    def command(
        context: Context,
        inputs: Inputs,
        *,
        model: ModelOption = DEFAULT_MODEL,
        models: SeveralOption = None,
        options: kind,
        out: Out = None,
        writing: Writing,
        config: EngineConfig,
        reading: ReadOptions,
    ) -> None:
        if models and (is_given(context, "model") or config.revision):
            raise FastclozeError("Give --models A,B@REVISION without --model and --revision.")
        _run(make_task(options), inputs, models or model, out, writing, config, reading)

    command.__name__, command.__doc__ = name, description
    return with_groups(command)


score = _command(
    "score", ScoreOptions, "Score each row's target in its context's blank (___, [MASK] or <mask>)."
)
words = _command("words", WordsCommandOptions, "Score each word of each text, as score would.")
predict = _command(
    "predict", PredictOptions, "Give the most probable whole words for each context's blank."
)


@with_groups
def embed(
    inputs: Inputs,
    *,
    model: ModelOption = DEFAULT_MODEL,
    options: EmbedOptions,
    out: Out = None,
    writing: Writing,
    config: EngineConfig,
    reading: ReadOptions,
) -> None:
    """Write the vectors of words given by start and end, <strong> tags or a word column."""
    _run(make_task(options), inputs, model, out, writing, config, reading)


@with_groups
def export(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    *,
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
    from fastcloze.bundles.cache import ModelSource
    from fastcloze.files import writing_to
    from fastcloze.runtime.backends import Setup
    from fastcloze.runtime.device import Gpu

    source = ModelSource(model, config.revision, route, config.trust_remote_code)
    precisions = precision or [EXACT.name]
    if out is None:
        require_choice("--precision", precisions[0], PRECISIONS)
        bundle = source.bundle(Setup(Gpu(), PRECISIONS[precisions[0]]), refresh=overwrite)
        for name in precisions:
            source.weights(bundle, name)
    else:
        with writing_to(out):
            bundle = source.export(local_path(out, "A bundle"), precisions, overwrite=overwrite)
    for warning in bundle.model_warnings:
        log.warning(warning)
    say(f"The bundle of {bundle.model} is ready ({', '.join(precisions)}).")
    print(bundle.folder)


def _run(
    task: "Task",
    inputs: list[Path],
    models: str | list[str],
    out: Path | None,
    writing: Writing,
    config: EngineConfig,
    reading: ReadOptions,
) -> None:
    from fastcloze.engine.job import Output, run
    from fastcloze.engine.loading import load_executor
    from fastcloze.engine.several_models import loaders_by_name, run_several
    from fastcloze.tables.read.source import open_source

    source = open_source(inputs, task.columns(), reading)
    n_rows = source.n_rows * task.rows_per_input_row
    if out is None and (source.n_rows > _MAX_INPUT_ROWS or n_rows > _MAX_PRINTED_ROWS):
        raise FastclozeError(f"{n_rows:,} rows are too many to print. {_ADD_OUT}")
    output, complaint = Output(None if out is None else as_path(out), writing), ""
    if output.is_parquet:
        source.mention_numbers()
    if isinstance(models, str):
        table, report = run(load_executor(models, config, True), task, source, output)
        reports = {"": report}
    else:
        outcome = run_several(loaders_by_name(models, config, True), task, source, output)
        table, reports, complaint = outcome.table, outcome.reports, outcome.complaint
    if out is None:
        print_table(table[:_MAX_PRINTED_ROWS].to_pydict())
        if len(table) > _MAX_PRINTED_ROWS:
            log.warning(f"Only {_MAX_PRINTED_ROWS:,} of {len(table):,} rows are shown. {_ADD_OUT}")
    for name, report in reports.items():
        if name:
            say(f"{name}:")
        print_report(report)
    if complaint:
        raise FastclozeError(f"{complaint} The table has only the other models.")
    if failed := [name for name, report in reports.items() if not report.statuses["ok"]]:
        by = f" by {failed[0]}" if failed[0] else ""
        raise FastclozeError(f"No row could be scored{by}: see the statuses above. {task.hint}")
