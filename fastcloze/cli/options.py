"""Turn the engine's option dataclasses into flags, and declare the flags that commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option
from typer.core import TyperCommand, TyperGroup, TyperOption

from fastcloze.engine.options import EngineConfig, ScoreOptions, Writing
from fastcloze.errors import flag_of, log
from fastcloze.options import described_fields

_output = functools.partial(Option, rich_help_panel="Output")

MODEL_HELP = "A hub name, NAME@REVISION, a checkpoint folder or a bundle."
Inputs = Annotated[
    list[Path], Argument(metavar="INPUT...", help="Tables: files, folders, patterns or s3://.")
]
ModelOption = Annotated[str, Option("--model", "-m", metavar="MODEL", help=MODEL_HELP)]
SeveralOption = Annotated[
    list[str] | None,
    Option("--models", metavar="A,B@REVISION", help="Run several in turn, and add a model column."),
]
Models = Annotated[
    list[str] | None, Option("--model", "-m", metavar="MODEL", help=f"{MODEL_HELP} Repeatable.")
]
Out = Annotated[
    Path | None,
    _output("--out", "-o", help="A folder of shards, or one .parquet, .csv or .tsv file."),
]
StudyOut = Annotated[Path, _output("--out", "-o", help="The folder for tables and figures.")]


def flag_for(group: type, name: str) -> Any:
    """Annotate one field for typer. A field that is true by default becomes `--no-name`."""
    kind, about, default = described_fields(group)[name]
    text, metavar = about.help, about.metavar or ("COLUMN" if name.endswith("column") else None)
    kind = list[str] | None if default == () else kind
    if about.choices:  # They go into the text, or their column would squeeze all of the others.
        text, metavar = f"{text} One of {', '.join(about.choices)}.", "NAME"
        kind = Literal[tuple(about.choices)]
        kind = kind | None if default is None else kind
    flag = flag_of(f"no_{name}" if default is True else name)
    option = Option(
        flag, min=about.minimum, help=text, metavar=metavar, rich_help_panel=about.panel
    )
    return Annotated[kind, option]


# For commands that take only some fields of a group. Each names the group that describes it.
Revision = Annotated[str | None, EngineConfig]
TrustRemoteCode = Annotated[bool, EngineConfig]
ContextColumn = Annotated[str, ScoreOptions]
TargetColumn = Annotated[str, ScoreOptions]
ShardRows = Annotated[int | None, Writing]
Overwrite = Annotated[bool, Writing]
NoEscape = Annotated[bool, Writing]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass parameter as its fields, and hand the command the dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        owner: Any = getattr(parameter.annotation, "__metadata__", [None])[0]
        if dataclasses.is_dataclass(owner) and isinstance(owner, type):
            parameter = parameter.replace(annotation=flag_for(owner, name.removeprefix("no_")))
        if not dataclasses.is_dataclass(parameter.annotation):
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
            continue
        groups[name] = parameter.annotation
        parameters += [
            inspect.Parameter(
                field,
                parameter.KEYWORD_ONLY,
                default=False if default is True else None if default == () else default,
                annotation=flag_for(groups[name], field),
            )
            for field, (_, _, default) in described_fields(groups[name]).items()
        ]

    @functools.wraps(command)
    def flattened(**values: Any) -> None:
        for name, group in groups.items():
            given = {
                field: not values.pop(field) if default is True else values.pop(field)
                for field, (_, _, default) in described_fields(group).items()
            }
            values[name] = group(**given)
        command(**values)

    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened


def is_given(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


class _Switches:
    """Show no type beside a switch, where typer would print <bool> as if it took a value."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for switch in (each for each in parameters if getattr(each, "is_flag", False)):
            switch.metavar = " "
        return list(parameters)


class Group(_Switches, TyperGroup):
    """The `fastcloze` command itself."""


class Command(_Switches, TyperCommand):
    """A command that warns if an option for one value is given several. The last one counts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, list(args))  # The parser uses up the list that it is given.
        singles = [
            option
            for option in self.params
            if isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
        ]
        parser = self.make_parser(ctx)
        for option in singles:  # Parse once more, and this time keep every value.
            parser.add_option(obj=option, opts=option.opts, dest=option.name, action="append")
        given = parser.parse_args(list(args))[0]
        for option in singles:
            values = given.get(str(option.name))
            if isinstance(values, list) and len(set(values)) > 1:
                dropped = [repr(value) for value in dict.fromkeys(values) if value != values[-1]]
                has_several = option.name == "model" and any(
                    o.name == "models" for o in self.params
                )
                hint = " To run them all, give --models A,B." * has_several
                log.warning(
                    f"{max(option.opts, key=len)} takes one value in this command, so only the "
                    f"last is used: {values[-1]!r}, not {' or '.join(dropped)}.{hint}"
                )
        return rest
