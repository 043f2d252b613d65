"""The commands that stream rows through a model, and `export`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from fastcloze.cli.display import print_report, print_table, say
from fastcloze.cli.options import (
    MODEL_HELP,
    Inputs,
    ModelOption,
    Out,
    Revision,
    SeveralOption,
    TrustRemoteCode,
    is_given,
    with_groups,
)
from fastcloze.engine.options import (
    EmbedOptions,
    EngineConfig,
    PredictOptions,
    ScoreOptions,
    ScoringOptions,
    WordsMode,
    Writing,
)
from fastcloze.errors import FastclozeError, require_choice
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.options import DEFAULT_MODEL, Route
from fastcloze.tables.read.options import ReadOptions

if TYPE_CHECKING:
    from fastcloze.engine.tasks.base import Task

_MAX_PRINTED_ROWS = 500


@dataclass(frozen=True)
class TaskCommand:
    options: type
    maker: str  # What makes its task from those options, as `module:name`. It is imported late.
    help: str = ""

    def task(self, given: dict[str, Any]) -> "Task":
        return resolve_name(f"fastcloze.{self.maker}")(**given)


COMMANDS = {
    "score": TaskCommand(
        ScoreOptions,
        "engine.tasks.score:Score",
        "Score each row's target in its context's blank (___, [MASK] or <mask>).",
    ),
    "embed": TaskCommand(
        EmbedOptions,
        "engine.tasks.embed:Embed",
        "Write the vectors of words given by start and end, <strong> tags or a word column.",
    ),
    "words": TaskCommand(
        WordsMode, "engine.tasks.words:words_task", "Score each word of each text, as score would."
    ),
    "predict": TaskCommand(
        PredictOptions,
        "engine.tasks.predict:Predict",
        "Give the most probable whole words for each context's blank.",
    ),
}


def task_command(name: str) -> Callable[..., None]:
    """Make the command for one entry of `COMMANDS`."""

    def command(
        context: Context,
        inputs: Inputs,
        *,
        model: ModelOption = DEFAULT_MODEL,
        models: SeveralOption = None,
        options: Any,
        out: Out = None,
        writing: Writing,
        config: EngineConfig,
        reading: ReadOptions,
    ) -> None:
        if models and (is_given(context, "model") or config.revision):
            raise FastclozeError("Give --models A,B@REVISION without --model and --revision.")
        _run(
            COMMANDS[name].task(vars(options)),
            inputs,
            models or model,
            out,
            writing,
            config,
            reading,
        )

    command.__annotations__["options"], command.__doc__ = (
        COMMANDS[name].options,
        COMMANDS[name].help,
    )
    command.__name__ = name
    if not issubclass(COMMANDS[name].options, ScoringOptions):
        shown = inspect.signature(command).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([p for p in shown if p.name != "models"])
    return with_groups(command)


@with_groups
def export(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    out: Annotated[
        Path | None, Option("--out", "-o", help="The bundle's folder. By default, the cache.")
    ] = None,
    precision: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="fp32 (the default), fp16, or int8 with fp32. Repeatable."),
    ] = None,
    revision: Revision = None,
    route: Annotated[Route, Option(help="auto takes the direct route where it can.")] = "auto",
    trust_remote_code: TrustRemoteCode = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a bundle, or refresh the cache from the hub.")
    ] = False,
) -> None:
    """Turn a checkpoint into a bundle, which runs without the hub and without PyTorch."""
    from fastcloze.bundles.cache import ModelSource
    from fastcloze.files import writing_to
    from fastcloze.paths import local_path
    from fastcloze.runtime.backends import Setup
    from fastcloze.runtime.device import Gpu

    source = ModelSource(model, revision, route, trust_remote_code)
    precisions = precision or [EXACT.name]
    if out is None:
        require_choice("--precision", precisions[0], PRECISIONS)
        bundle = source.bundle(Setup(Gpu(), PRECISIONS[precisions[0]]), refresh=overwrite)
        for name in precisions:
            source.weights(bundle, name)
    else:
        with writing_to(out):
            bundle = source.export(local_path(out, "A bundle"), precisions, overwrite=overwrite)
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
    from fastcloze.engine.api import Engine, run_task, several
    from fastcloze.engine.several_models import SeveralModels
    from fastcloze.tables.read.source import open_source

    source = open_source(inputs, task.columns(), reading)
    if out is None and source.n_rows > _MAX_PRINTED_ROWS:
        raise FastclozeError(
            f"{source.n_rows:,} rows are too many to print. Add --out with a folder, or with a "
            ".parquet, .csv or .tsv file."
        )
    runs = (
        Engine(models, progress=True, **vars(config))
        if isinstance(models, str)
        else several(models, config, True, task, source)
    )
    table, reports = run_task(runs, task, source, out, writing)
    if table is not None:
        print_table(table.to_pydict())
    names = (
        runs.names if isinstance(runs, SeveralModels) and len(runs.names) == len(reports) else []
    )
    for name, report in zip_longest(names, reports):
        if name:
            say(f"{name}:")
        print_report(report)
    if failed := [
        name for name, report in zip_longest(names, reports) if not report.statuses["ok"]
    ]:
        by = f" by {failed[0]}" if failed[0] else ""
        raise FastclozeError(f"No row could be scored{by}: see the statuses above. {task.hint}")
