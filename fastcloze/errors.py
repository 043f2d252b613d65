"""How fastcloze speaks to its user: one error type, and one logger for notices."""

import json
import logging
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager

log = logging.getLogger("fastcloze")

# Python spells most options as a keyword of the same name. These are the others.
_KEYWORDS = {"option_column": "option_columns", "scenario": "scenarios", "template": "templates"}
_OF_READING = {"encoding", "separator", "quote", "skip_rows", "sheet", "lines", "parse_numbers"}
# Noncharacters enclose an option's two spellings. Unicode keeps them for a program's own use.
_OPTION = re.compile("\ufdd0(?P<flag>[^\ufdd1]*)\ufdd1(?P<keyword>[^\ufdd2]*)\ufdd2")


def option(name: str, value: object = None) -> str:
    """Name an option inside a message, in a form that can be shown as a flag or as a keyword.

    `option("device", "cpu")` is shown as `--device cpu` or `device="cpu"`, and
    `option("bos", False)` as `--no-bos` or `bos=False`. The rest of a message is never changed.
    """
    flag, keyword = flag_of(f"no_{name}" if value is False else name), _KEYWORDS.get(name, name)
    if value is None:
        keyword = f"{keyword}=..." if name in _OF_READING else f"`{keyword}`"
    elif isinstance(value, str):
        flag += f" {shlex.quote(value)}"
        keyword += f"={json.dumps(value, ensure_ascii=False)}"
    else:
        flag += "" if isinstance(value, bool) else f" {value}"
        keyword += f"={value}"
    if name in _OF_READING:
        keyword = f"read=ReadOptions({keyword})"
    return f"\ufdd0{flag}\ufdd1{keyword}\ufdd2"


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_flags(message: str) -> str:
    return _OPTION.sub(r"\g<flag>", message)


def with_keywords(message: str) -> str:
    return _OPTION.sub(r"\g<keyword>", message)


OUT, OVERWRITE = option("out"), option("overwrite", True)
RESUME = f"Finished shards are kept: to resume, run the same command without {OVERWRITE}."


def _notices_name_keywords(record: logging.LogRecord) -> bool:
    """Python's handlers get keywords. The command line's reads `message_with_options`."""
    record.message_with_options = record.getMessage()
    record.msg, record.args = with_keywords(record.getMessage()), ()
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
    """A problem that the user can mend. The message names the cause, and what to do."""

    @property
    def message(self) -> str:
        """The message with its options not yet spelled, as another message may quote it."""
        return super().__str__()

    @property
    def with_flags(self) -> str:
        """The message as the command line shows it."""
        return with_flags(self.message)

    def __str__(self) -> str:
        return with_keywords(self.message)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


def require_choice(named: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise FastclozeError(f"{named} cannot be {value!r}. Choose from {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:400]
