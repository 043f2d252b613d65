"""The commands that stream rows through a model, and `export`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastcloze import errors
from fastcloze.cli.display import print_bars, print_report, print_table, say
from fastcloze.cli.options import (
    MODEL_HELP,
    Inputs,
    InputsOrText,
    ModelFlag,
    ModelsFlag,
    Out,
    TextFlag,
    given_rows,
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
# With any of these, --text prints its whole table, and not only bars.
_ADD_COLUMNS = "per_text", "top_k", "correct_boundaries", "lens", "layers", "temperature", "renyi"


def _command(name: str, kind: Any, first: list[str], description: str) -> Callable[..., None]:
    """Make one of the commands that differ only in their `kind` of options."""
    takes_text = kind in (WordsOptions, PredictOptions)
    inputs_kind: Any = InputsOrText if takes_text else Inputs
    text_kind: Any = TextFlag if takes_text else Annotated[list[str] | None, Option(hidden=True)]

    def command(
        inputs: inputs_kind = None if takes_text else ...,
        *,
        text: text_kind = None,
        model: ModelFlag = None,
        out: Out = None,
        models: ModelsFlag = None,
        options: kind,
        writing: Writing,
        config: EngineConfig,
        reading: ReadOptions,
    ) -> None:
        from fastcloze.engine.run import run
        from fastcloze.engine.tasks.commands import open_task
        from fastcloze.tables.write.output import Output, is_text_file
        from fastcloze.text.status import nothing_scored

        if out is None or is_text_file(out):  # Numbers are then shown as they were written.
            reading = replace(reading, parse_numbers=False)
        named = models_of(model, models, config)
        task, source = open_task(options, given_rows(inputs, text, options), reading)
        n_rows = source.n_rows * (options.top_k if kind is PredictOptions else 1)
        if out is None and (source.n_rows > _MAX_INPUT_ROWS or n_rows > _MAX_PRINTED_ROWS):
            raise FastclozeError(f"{n_rows:,} rows are too many to print.", _ADD_OUT)
        output = Output(as_path(out), source, writing) if out else None
        table, reports = run(named, task, source, output, 2 * _MAX_PRINTED_BYTES)
        is_typed_in = bool(text) and kind is WordsOptions
        if table is not None:
            has_bars = is_typed_in and not any(vars(options)[each] for each in _ADD_COLUMNS)
            n_rows = sum(report.statuses.total() for report in reports.values())
            _print_rows(
                table, n_rows, print_bars if has_bars and not options.has_cells else print_table
            )
        is_read_in_order = is_typed_in or (kind is WordsOptions and options.has_cells)
        if is_read_in_order and any(report.model_kind == "masked" for report in reports.values()):
            say(
                "In a masked model, each word also sees the words after it. For reading times, add "
                "-m openai-community/gpt2."
            )
        for name, report in reports.items():
            if named.are_listed:
                say(f"{name}:")
            print_report(report, task.unit)
        if failed := [name for name, report in reports.items() if not report.statuses["ok"]]:
            by = f" by {failed[0]}" if named.are_listed else ""
            raise nothing_scored(reports[failed[0]].statuses, task.hint, by)

    command.__name__, command.__doc__ = name, description
    return with_groups(command, first)


def _print_rows(table: Any, n_rows: int, show: Callable[[dict[str, Any]], None]) -> None:
    from fastcloze.tables.read.schemas import in_parts

    shown = next(in_parts(table[:_MAX_PRINTED_ROWS], _MAX_PRINTED_BYTES))
    show(shown.to_pydict())
    if n_rows > len(shown):
        log.warning(f"Only {len(shown):,} of {n_rows:,} rows are shown. {_ADD_OUT}")


score = _command(
    "score",
    ScoreOptions,
    ["context_column", "target_column"],
    """Score each row's target in its context's blank (___, [MASK] or <mask>).

    fastcloze score rows.csv -m openai-community/gpt2 --out scores.csv
    """,
)
words = _command(
    "words",
    WordsOptions,
    ["text_column", "by"],
    """Score each word of running text.

    fastcloze words --text "The cat sat on the mat." -m openai-community/gpt2
    """,
)
predict = _command(
    "predict",
    PredictOptions,
    ["top_k", "context_column"],
    """Give the most probable whole words for each context's blank.

    fastcloze predict --text "The baker sliced the ___." --top-k 5
    """,
)
embed = _command(
    "embed",
    EmbedOptions,
    ["text_column", "layers"],
    """Write the vectors of words given by offsets, <strong> tags or a column.

    fastcloze embed rows.csv --layers last4 --out vectors/
    """,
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
