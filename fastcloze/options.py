"""Defaults, the values that options take, and how an option is declared.

The command line imports this module, so it stays light.
"""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, Literal, Self

from fastcloze.errors import KEYWORDS, Option, OptionError, require_choice

DEFAULT_MODEL = "google-bert/bert-base-uncased"

MultiPiece = Literal["l2r", "original", "joint"]
Combine = Literal["sum", "mean", "concat"]
Pool = Literal["mean", "first", "last"]
VectorAt = Literal["blank", "target"]
SpanSource = Literal["auto", "offsets", "tags", "word"]
Repeatable = Sequence[str]  # In Python, one name may stand for a list of them.
Route = Literal["auto", "direct", "optimum"]

NUMBERS = int, int | None, float  # The types of the options that have a range.

# Each undoes one choice that rests on an estimate of what is fastest on a GPU. See docs/gpu.md.
GPU_TUNINGS = "flash", "efficient", "summed-entropy", "compared-ranks", "spin", "one-run"


@dataclass(frozen=True)
class About:
    """Annotates a field of an options dataclass, from which the command line makes its flag."""

    help: str
    metavar: str | None = None
    choices: Collection[str] = ()
    minimum: float = 0  # Of a number.
    maximum: float = 1_000_000_000
    panel: str | None = None  # The part of --help that shows it.
    spell: Callable[[Any], Any] | None = None  # Turns a Python value into the stored one.
    is_repeatable: bool = False  # Its flag gives `spell` a list, whatever the field's type.

    @property
    def range(self) -> str:
        return f"from {self.minimum:,} to {self.maximum:,}"


@dataclass(frozen=True, kw_only=True)
class Options:
    """A set of options. Each field is a flag, a keyword, and a word in messages."""

    def __post_init__(self) -> None:
        for name, (kind, about, default) in described_fields(self).items():
            value = _checked(Option(name), getattr(self, name), kind, about, default)
            object.__setattr__(self, name, value)

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """Make the options from those of a function's keywords that belong to them."""
        names = {field.name: KEYWORDS.get(field.name, field.name) for field in fields(cls)}
        return cls(**{name: keywords[word] for name, word in names.items() if word in keywords})


def _checked(option: Option, value: Any, kind: Any, about: About, default: Any) -> Any:
    """Return a value in the form in which it is kept, or refuse one of the wrong type or range."""
    if value is None and default is None:
        return None
    if default == () or about.spell:
        return (about.spell or as_list)(value)
    if kind in (bool, bool | None):
        return switch(option, value)
    if about.choices:
        require_choice(option, value, about.choices)
    elif kind in (str, str | None) and not isinstance(value, str):
        raise OptionError(option, f"must be text, not {value!r}.")
    elif kind in NUMBERS:
        value, is_whole = whole(value), kind is not float
        is_number = isinstance(value, Integral if is_whole else Real)
        if not (is_number and about.minimum <= value <= about.maximum):
            noun = "a whole number" if is_whole else "a number"
            raise OptionError(option, f"must be {noun} {about.range}, not {value!r}.")
        return int(value) if is_whole else value
    return value


def switch(option: Option, value: Any) -> bool:
    """Take only True or False, because a text such as "no" would count as true."""
    if isinstance(value, Sized) or value not in (True, False):
        raise OptionError(option, f"must be True or False, not {value!r}.")
    return bool(value)


Fields = dict[str, tuple[Any, About, Any]]


def described_fields(options: Any) -> Fields:
    """Return the type, description and default of each field that has an `About`."""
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


@dataclass(frozen=True)
class SizeLimits:
    """The sizes that bound a run's memory. Tests pass small ones, which small inputs cross."""

    block_bytes: int = 16 << 20  # Of input rows that are in memory together.
    text_bytes: int = 128 << 10  # Of texts that are cut into words together.
    slice_bytes: int = 64 << 20  # Of an output slice's sequences and results.
    token_cache_bytes: int = 96 << 20


USUAL_LIMITS = SizeLimits()
GPU_LIMITS = SizeLimits(text_bytes=2 << 20)  # A slice must fill several of its batches.


_output = partial(About, panel="Output")


@dataclass(frozen=True, kw_only=True)
class Writing(Options):
    """How a run's output is written."""

    shard_rows: Annotated[
        int | None,
        _output(
            "By default 131,072 on CUDA, and from 4,096 on the CPU.", minimum=1, maximum=10**12
        ),
    ] = None
    overwrite: Annotated[bool, _output("Replace an earlier run instead of resuming it.")] = False
    escape: Annotated[
        bool, _output("In CSV and TSV, do not escape cells that look like formulas.")
    ] = True
