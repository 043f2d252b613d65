"""Defaults, the values that options take, and how an option is declared.

The command line imports this module, so it stays light.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial, wraps
from inspect import Parameter
from numbers import Integral
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from fastcloze.errors import FastclozeError, option, require_choice

T = TypeVar("T")

DEFAULT_MODEL = "google-bert/bert-base-uncased"

MultiPiece = Literal["l2r", "original", "joint"]
Combine = Literal["sum", "mean", "concat"]
Pool = Literal["mean", "first", "last"]
VectorAt = Literal["blank", "target"]
SpanSource = Literal["auto", "offsets", "tags", "word"]
Several = Sequence[str]  # A repeatable option. In Python, one name may stand for a list of them.
Route = Literal["auto", "direct", "optimum"]

# Each undoes one choice that rests on an estimate of what is fastest on a GPU. See docs/gpu.md.
GPU_TUNINGS = "flash", "efficient", "summed-entropy", "compared-ranks", "spin", "one-run"


@dataclass(frozen=True)
class About:
    """Annotates a field of an options dataclass, from which the command line makes its flag."""

    help: str
    metavar: str | None = None
    choices: Collection[str] = ()
    minimum: float | None = None
    panel: str | None = None  # The part of --help that shows it.
    keyword: str | None = None  # Its name in Python, if that is not the field's.
    spell: Callable[[Any], Any] | None = None  # Turns a Python value into the stored one.


@dataclass(frozen=True, kw_only=True)
class Options:
    """A set of options. Each field is a flag, a keyword, and a word in messages."""

    def __post_init__(self) -> None:
        """Refuse a value outside its field's choices, or one that is no count where one is due."""
        for name, (kind, about, default) in described_fields(self).items():
            value = getattr(self, name)
            if kind in (int, int | None):
                object.__setattr__(self, name, value := whole(value))
            if default == () or (about.spell and value is not None):
                object.__setattr__(self, name, (about.spell or as_list)(value))
            if about.choices and not (value is None and default is None):
                require_choice(option(name), value, about.choices)
            is_count = about.minimum is not None and kind in (int, int | None) and value is not None
            if is_count and not (isinstance(value, Integral) and value >= about.minimum):  # type: ignore[operator]
                raise FastclozeError(
                    f"{option(name)} must be a whole number from {about.minimum} up, not {value!r}."
                )


Fields = dict[str, tuple[Any, About, Any]]


def described_fields(options: Any) -> Fields:
    """Give the type, description and default of each field that has an `About`."""
    return {
        field.name: (field.type.__origin__, field.type.__metadata__[0], field.default)  # type: ignore[union-attr]
        for field in fields(options)
        if hasattr(field.type, "__metadata__")
    }


def with_fields(
    function: Callable[..., T], as_parameter: Callable[..., Parameter], **further: Fields
) -> Callable[..., T]:
    """Show callers each dataclass parameter as its fields, and hand `function` the dataclass.

    This is how commands get their flags, and studies their keywords. `Annotated[Writing, "escape"]`
    shows only the named fields, and `further` gives the fields of a parameter that is a dict. A
    caller that has the dataclass already may pass it under the parameter's own name.
    """
    signature, shown, groups = inspect.signature(function), [], []
    for name, parameter in signature.parameters.items():
        stated = parameter.annotation
        kind, *only = get_args(stated) if get_origin(stated) is Annotated else [stated]
        if not (is_dataclass(kind) or name in further):
            shown.append(parameter)
            continue
        described = further.get(name) or described_fields(kind)
        group = {field: as_parameter(field, *described[field]) for field in only or described}
        groups.append((name, kind, group))
        shown += group.values()

    @wraps(function)
    def gathering(*arguments: Any, **keywords: Any) -> T:
        made = {name: keywords.pop(name) for name, *_ in groups if is_dataclass(keywords.get(name))}
        public.bind(*arguments, **keywords)  # This refuses an argument that is not shown.
        for name, kind, group in groups:
            if name not in made:
                given = {f: keywords.pop(p.name) for f, p in group.items() if p.name in keywords}
                made[name] = kind(**given)
        return function(*arguments, **keywords, **made)

    vars(gathering)["__signature__"] = public = signature.replace(parameters=shown)
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return gathering


def whole(value: Any) -> Any:
    """Take a float such as 3.0 for an integer, since R has no other way to write 3 by default."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_list(value: Any) -> list[Any]:
    """One value may stand for a list of them, and None for an empty one."""
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


@dataclass(frozen=True)
class SizeLimits:
    """The sizes that bound a run's memory. Tests pass small ones, which small inputs cross."""

    block_bytes: int = 16 << 20  # Of input rows that are in memory together.
    slice_bytes: int = 64 << 20  # Of an output slice's sequences and results.
    token_cache_bytes: int = 96 << 20
    long_run_seconds: float = 60  # After this, an fp32 run names a faster precision.


USUAL_LIMITS = SizeLimits()


_output = partial(About, panel="Output")


@dataclass(frozen=True, kw_only=True)
class Writing(Options):
    """How a run's output is written."""

    shard_rows: Annotated[
        int | None, _output("By default 131,072 on CUDA, and from 4,096 on the CPU.", minimum=1)
    ] = None
    overwrite: Annotated[bool, _output("Replace an earlier run instead of resuming it.")] = False
    escape: Annotated[
        bool, _output("In CSV and TSV, do not escape cells that look like formulas.")
    ] = True
