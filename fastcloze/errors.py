"""How fastcloze speaks to its user: one error type, and one logger for notices."""

import json
import logging
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

log = logging.getLogger("fastcloze")

# Python spells most options as a keyword of the same name. These are the others.
KEYWORDS = {"option_column": "option_columns", "scenario": "scenarios", "template": "templates"}
_OF_READING = {
    "encoding",
    "separator",
    "quote",
    "skip_rows",
    "sheet",
    "lines",
    "header",
    "parse_numbers",
}


@dataclass(frozen=True)
class Option:
    """An option as a message names it: `--device cpu`, or in Python `device="cpu"`."""

    name: str
    value: object = None

    # Like the log's handler, this is set once for a process, by the command line's `main`.
    shows_flags: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.flag if self.shows_flags else self.keyword

    @property
    def flag(self) -> str:
        flag = "--" + ("no-" if self.value is False else "") + self.name.replace("_", "-")
        if self.value is None or isinstance(self.value, bool):
            return flag
        return f"{flag} {shlex.quote(self.value) if isinstance(self.value, str) else self.value}"

    @property
    def keyword(self) -> str:
        name, value = KEYWORDS.get(self.name, self.name), self.value
        if isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False)
        if self.name in _OF_READING:
            return f"read=ReadOptions({name}={'...' if value is None else value})"
        return f"`{name}`" if value is None else f"{name}={value}"


OUT, OVERWRITE = Option("out"), Option("overwrite", True)


class FastclozeError(Exception):
    """A problem that the user can mend. `cause` says what is wrong, and `hint` what to do."""

    def __init__(self, cause: str, hint: str = "") -> None:
        self.cause, self.hint = cause, hint

    def __str__(self) -> str:
        return f"{self.cause} {self.hint}".rstrip()


class OptionError(FastclozeError):
    """A problem with one option, whose name begins the message."""

    def __init__(self, option: Option, problem: str, hint: str = "") -> None:
        super().__init__(f"{option} {problem}", hint)
        self.option, self.problem = option, problem


class ResumableError(FastclozeError):
    """A run has stopped, and its finished shards are sound. `Output` adds how to resume."""


def require_choice(option: Option, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(option, f"cannot be {value!r}.", f"Choose from {', '.join(choices)}.")


def refuse_beside(other: Option, **given: object) -> None:
    """Refuse the first of the `given` options that is set, because it clashes with `other`."""
    for name, value in given.items():
        if value:
            option = Option(name, True if value is True else None)
            raise OptionError(option, f"has no meaning with {other}.", "Drop one of them.")


def first_line(error: BaseException) -> str:
    """Return a library's complaint, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]


@contextmanager
def each_notice_once() -> Iterator[None]:
    """Within the block, leave out a notice that has been logged already."""
    logged: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in logged
        logged.add(record.getMessage())
        return not is_repeat

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
