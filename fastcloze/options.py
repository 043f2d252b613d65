"""Defaults, the values that options take, and how an option is declared.

The command line imports this module, so it stays light.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, TypeVar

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

    def keywords(self) -> dict[str, Any]:
        """Give the options as the arguments of a Python function."""
        described = described_fields(self).items()
        return {about.keyword or name: getattr(self, name) for name, (_, about, _) in described}


def described_fields(options: Any) -> dict[str, tuple[Any, About, Any]]:
    """Give the type, description and default of each field that has an `About`."""
    return {
        field.name: (field.type.__origin__, field.type.__metadata__[0], field.default)  # type: ignore[union-attr]
        for field in fields(options)
        if hasattr(field.type, "__metadata__")
    }


def whole(value: Any) -> Any:
    """Take a float such as 3.0 for an integer, since R has no other way to write 3 by default."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_list(value: Any) -> list[Any]:
    """One value may stand for a list of them, and None for an empty one."""
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def options_from(kind: type[T], arguments: Mapping[str, Any]) -> T:
    """Fill a dataclass from those of a function's arguments that are among its options."""
    keys = {name: about.keyword or name for name, (_, about, _) in described_fields(kind).items()}
    return kind(**{name: arguments[key] for name, key in keys.items() if key in arguments})
