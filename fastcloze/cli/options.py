"""Turn the engine's option dataclasses into flags, and declare the flags that commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import is_dataclass, replace
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Context, Option
from typer.core import TyperCommand, TyperGroup, TyperOption

from fastcloze import errors
from fastcloze.engine.options import EngineConfig, PredictOptions, WordsOptions
from fastcloze.errors import log
from fastcloze.options import DEFAULT_MODEL, NUMBERS, About, Fields, described_fields

if TYPE_CHECKING:
    from fastcloze.engine.several_models import Models

MORE = "More options"
MODEL_HELP = "A hub name, NAME@REVISION, a checkpoint folder or a bundle."
_INPUTS = Argument(metavar="INPUT", help="Tables: files, folders, patterns or s3://.")
Inputs = Annotated[list[Path], _INPUTS]
InputsOrText = Annotated[list[Path] | None, _INPUTS]
TextFlag = Annotated[
    list[str] | None,
    Option("--text", metavar="TEXT", help="A text, in place of a table. Repeatable."),
]
ModelFlag = Annotated[
    list[str] | None,
    Option(
        "--model",
        "-m",
        metavar="MODEL",
        help=f"{MODEL_HELP} Repeatable.",
        show_default=DEFAULT_MODEL,
    ),
]
ModelsFlag = Annotated[
    list[str] | None,
    Option(
        "--models",
        metavar="A,B@REVISION",
        help="Several models, or a pattern of folders.",
        rich_help_panel=MORE,
    ),
]
Out = Annotated[
    Path | None,
    Option("--out", "-o", help="A folder of shards, or one .parquet, .csv or .tsv file."),
]
StudyOut = Annotated[Path, Option("--out", "-o", help="The folder for tables and figures.")]


def _as_flag(name: str, kind: Any, about: About, default: Any) -> Parameter:
    """Declare one field to typer. A field that is true by default becomes `--no-name`.

    A switch whose default is None gets both forms.
    """
    text, metavar = about.help, about.metavar or ("COLUMN" if name.endswith("column") else None)
    if default == () or about.is_repeatable:
        kind, default = list[str] | None, None
    if kind == list[float] | None:  # One value, with commas.
        kind = str | None
    if kind in NUMBERS:
        text = f"{text} {about.range.capitalize()}."
    if about.choices:  # They go into the text, or their column would squeeze all of the others.
        text, metavar = f"{text} One of {', '.join(about.choices)}.", "NAME"
        kind = Literal[tuple(about.choices)]
        kind = kind | None if default is None else kind
    flag, callback = errors.Option(name, False if default is True else None).flag, None
    if default is True:
        callback, default = lambda is_set: not is_set, False
    elif kind == bool | None:
        flag = f"{flag}/{errors.Option(name, False).flag}"
        text = f"{text} {errors.Option(name, False).flag} turns it off."
    looks: dict[str, Any] = {"help": text, "metavar": metavar, "rich_help_panel": about.panel}
    annotation = Annotated[kind, Option(flag, callback=callback, **looks)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_groups(
    command: Callable[..., None], first: Collection[str] = (), **further: Fields
) -> Callable[..., None]:
    """Show typer each dataclass parameter as a flag for each field, and pass on the dataclass.

    `Annotated[Writing, "escape"]` shows only the named fields. `further` has the fields of a
    parameter that is a dict. If any are named `first`, only those stand in the help's first panel.
    """
    signature, shown, groups = inspect.signature(command), [], []
    for name, parameter in signature.parameters.items():
        stated = parameter.annotation
        kind, *only = get_args(stated) if get_origin(stated) is Annotated else [stated]
        if not (is_dataclass(kind) or name in further):
            shown.append(parameter)
            continue
        fields = further.get(name) or described_fields(kind)
        groups.append((name, kind, only or list(fields)))
        for field in only or fields:
            of_type, about, default = fields[field]
            panel = None if field in first else about.panel or (MORE if first else None)
            shown.append(_as_flag(field, of_type, replace(about, panel=panel), default))

    @functools.wraps(command)
    def gathering(**flags: Any) -> None:
        made = {name: kind(**{f: flags.pop(f) for f in fields}) for name, kind, fields in groups}
        command(**flags, **made)

    vars(gathering)["__signature__"] = signature.replace(parameters=shown)
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return gathering


def models_of(model: list[str] | None, models: list[str] | None, config: EngineConfig) -> "Models":
    """Return the models of -m and --models, or the default one."""
    from fastcloze.engine.several_models import Models

    names = [*dict.fromkeys(model or []), *(models or [])] or [DEFAULT_MODEL]
    return Models(names, config, progress=True, as_list=bool(models))


def given_rows(inputs: list[Path] | None, texts: list[str] | None, options: object) -> Any:
    """Return the files, or a table of the texts of --text."""
    if bool(inputs) == bool(texts):
        raise errors.FastclozeError("Give a table, or else --text.", "--help has examples.")
    if not texts:
        return inputs
    if isinstance(options, WordsOptions):
        return {options.text_column: texts}
    if isinstance(options, PredictOptions):
        return {options.context_column: texts}
    raise errors.FastclozeError("--text is for words and predict.", "Give a table.")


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

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """A switch's second form is named in its text, since a column for it would squeeze that."""
        second_forms = [(each, each.secondary_opts) for each in self.params]
        for each in self.params:
            each.secondary_opts = []
        try:
            super().format_help(ctx, formatter)
        finally:
            for each, forms in second_forms:
                each.secondary_opts = forms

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
                log.warning(
                    f"{max(option.opts, key=len)} takes one value in this command, so only the "
                    f"last is used: {values[-1]!r}, not {' or '.join(dropped)}."
                )
        if "\\n" in (ctx.params.get("prefix") or ""):
            log.warning(
                "The model sees the \\n in --prefix as a backslash and a letter. For a line break, "
                "write the prefix as $'...' in bash."
            )
        return rest
