"""How fastcloze speaks to its user: one error type, and one logger for notices."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral

log = logging.getLogger("fastcloze")

RESUME = "Finished shards are kept: to resume, run the same command without --overwrite."


# A flag and its value. The user's own text, in quotes, and whole commands are matched too, so that
# what stands inside them is left alone.
_FLAG = re.compile(
    r"""`[^`]*` | fastcloze\ embed\ INPUT.* | (?<!\w)'[^']*' | (?<!\w)"[^"]*"
    | (?<![^\s(]) --(?P<name>[a-z]+(?:-[a-z]+)*) (?![\w/-]|\.\w)
      (?:\ (?P<value>cpu|cuda|[a-z]{2,3}\d{1,2}|none|bert|dce|direct|'"')(?!\w))?""",
    re.VERBOSE,
)
# How Python spells each flag that is not simply a keyword that takes a value. {} stands for the
# value. Each dataclass of options adds its own fields.
KEYWORDS: dict[str, str] = {}


def as_keywords(message: str) -> str:
    """Respell a message's flags for Python, so that `--device cpu` becomes `device="cpu"`."""

    def keyword(match: re.Match[str]) -> str:
        if not match["name"]:
            return match[0]
        name, value = match["name"].replace("-", "_"), match["value"]
        spelling = KEYWORDS.get(name, f"{name}={{}}")
        if name.startswith("no_"):
            return f"{name.removeprefix('no_')}=False"
        if not value and spelling.endswith("={}"):
            return f"`{spelling.removesuffix('={}')}`"
        return spelling.format(f'"{value}"' if value and value[0] != "'" else value or "...")

    return _FLAG.sub(keyword, message)


def _notices_name_keywords(record: logging.LogRecord) -> bool:
    record.with_flags = record.getMessage()
    record.msg, record.args = as_keywords(record.getMessage()), ()
    return True


log.addFilter(_notices_name_keywords)


@contextmanager
def each_notice_once() -> Iterator[None]:
    """Within the block, leave out a notice that has been given already."""
    given: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in given
        given.add(record.getMessage())
        return not is_repeat

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


class FastclozeError(Exception):
    """A problem that the user can mend. The message names the cause and the cure."""

    @property
    def with_flags(self) -> str:
        """The message as the command line shows it."""
        return super().__str__()

    def __str__(self) -> str:
        return as_keywords(self.with_flags)


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise FastclozeError(f"{option} cannot be {value!r}. Choose from {', '.join(choices)}.")


def require_positive(option: str, value: object) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
        raise FastclozeError(f"{option} must be a whole number from 1 up, not {value!r}.")


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]
