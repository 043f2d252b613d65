"""How fastcloze speaks to its user: one error type, and one logger for notices."""

import logging
from collections.abc import Collection
from numbers import Integral

log = logging.getLogger("fastcloze")

RESUME = "Finished shards are kept: to resume, run the same command without --overwrite."


class FastclozeError(Exception):
    """A problem that the user can mend. The message names the cause and the cure."""


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise FastclozeError(f"{option} cannot be {value!r}. Choose from {', '.join(choices)}.")


def require_positive(option: str, value: object) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
        raise FastclozeError(f"{option} must be a whole number from 1 up, not {value!r}.")


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]
