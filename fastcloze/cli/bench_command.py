"""The command that measures this machine."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastcloze.bench.plan import Plan
from fastcloze.cli.display import print_table, say, visible
from fastcloze.cli.options import ModelFlag, ModelsFlag, models_of, with_groups
from fastcloze.engine.options import EngineConfig, ScoreOptions
from fastcloze.errors import FastclozeError
from fastcloze.paths import local_path
from fastcloze.tables.read.options import ReadOptions


@with_groups
def bench(
    inputs: Annotated[
        list[Path] | None, Argument(metavar="[INPUT]...", help="Your own rows, as for score.")
    ] = None,
    *,
    model: ModelFlag = None,
    models: ModelsFlag = None,
    plan: Plan,
    json_file: Annotated[
        Path | None, Option("--json", help="Write every figure, the hardware and versions here.")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="A .png, written also as .svg. By default, beside the JSON.")
    ] = None,
    columns: Annotated[ScoreOptions, "context_column", "target_column"],
    reading: ReadOptions,
) -> None:
    """Measure throughput on this GPU or CPU, and find what limits it."""
    from fastcloze.bench import run
    from fastcloze.engine.tasks.score import Score
    from fastcloze.tables.read.source import open_source

    task, names = Score(columns), models_of(model, models, EngineConfig()).names
    source = open_source(inputs, task.columns(), reading) if inputs else None
    if (plot and plot.suffix != ".png") or (json_file and json_file.suffix in {".png", ".svg"}):
        raise FastclozeError("Give --plot a .png file, and --json a .json file.")
    for file in filter(None, [json_file, plot]):
        local_path(file, "The file for --json or --plot")
        if file.is_dir() or file.resolve() in [path.resolve() for path in inputs or []]:
            raise FastclozeError(f"{file} is a folder or an input.", "Choose another name.")
        file.parent.mkdir(parents=True, exist_ok=True)

    for number, name in enumerate(names, 1):  # Of several models, each gets files with its number.
        files = [
            f and f.with_stem(f"{f.stem}-{number}") if names[1:] else f for f in (json_file, plot)
        ]
        _report(run.bench(replace(plan, model=name), source, task), *files)


def _report(record: dict[str, Any], json_file: Path | None, plot: Path | None) -> None:
    from fastcloze.bench import report
    from fastcloze.files import atomic

    print(*map(visible, report.header(record)), sep="\n", end="\n\n")
    for table in report.tables(record):
        print_table(table)
        print()
    for name, reason in record["not_timed"].items():
        print(visible(f"Not timed: {name}. {reason}"))
    say(f"Medians and ranges of {record['repeats']} timings on {record['device']}.")
    if json_file:
        with atomic(json_file) as temporary:
            temporary.write_text(json.dumps(record, indent=1))
    if named := plot or json_file:
        report.draw_speeds(named.with_suffix(""), record)
        say(f"The plot is {named.with_suffix('.png')}.")
