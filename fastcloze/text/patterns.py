"""The regular expressions that users give, which may backtrack without end.

They mean what they do to Python's `re`, but run in `regex`, which has a time limit.
"""

import os
import re
import time
from functools import cached_property

import regex

from fastcloze.errors import Option, OptionError
from fastcloze.ragged import Strings

# A pattern may fall this far behind a pace that is a hundred times slower than the usual one.
_SECONDS, _SECONDS_A_CHARACTER = 2.0, 2e-5
_N_CORES = os.cpu_count() or 1

# To `regex`, a word has no ² or ½, and {s} asks for a fuzzy match.
_WORD = r"[\p{L}\p{N}_]"
_CLASSES = {r"\w": _WORD, r"\W": f"[^{_WORD[1:]}"}
_EDGES = {
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
}
_PARTS = re.compile(r"(?s)\[\^?\]?(?:\\.|[^\]\\])*\]|\\N\{.*?\}|\\.|\{(?!\d*,?\d*\})")
_IN_A_SET = re.compile(
    r"(?s)\\.|[\[&|~]|(?<=-)-"
)  # `regex` nests sets, and has operators for them.


def _for_regex(written: str, *, is_ascii: bool) -> str:
    classes, edges = ({}, {}) if is_ascii else (_CLASSES, _EDGES)

    def member(match: re.Match[str]) -> str:
        return classes.get(match[0], match[0]) if match[0][0] == "\\" else f"\\{match[0]}"

    def part(match: re.Match[str]) -> str:
        if match[0][0] == "[":
            return f"[{_IN_A_SET.sub(member, match[0][1:])}"
        return {**classes, **edges, "{": r"\{"}.get(match[0], match[0])

    return f"(?V1-f){_PARTS.sub(part, written)}"  # With nested sets, and with ß apart from ss.


class Pattern:
    def __init__(self, option: str, written: str) -> None:
        self._option, self._written = Option(option), written

    def require_valid(self, hint: str) -> int:
        """Return the pattern's number of groups."""
        try:
            return int(self._compiled.groups)
        except (re.error, regex.error, OverflowError) as error:
            problem = f"is not a regular expression ({error})."
            raise OptionError(self._option, problem, hint) from None

    @cached_property
    def _compiled(self) -> regex.Pattern:
        is_ascii = bool(re.compile(self._written).flags & re.ASCII)
        return regex.compile(_for_regex(self._written, is_ascii=is_ascii))

    def require_quick(self, texts: Strings, first_row: int) -> None:
        """Try every text before a model runs, and name the row at which that takes too long."""
        spare = _SECONDS
        for row, text in enumerate(texts.to_arrow().to_pylist(), first_row):
            spare, started = spare + _SECONDS_A_CHARACTER * (len(text) + 10), time.thread_time()
            self._matches(text, spare, row)
            spare = max(min(spare - (time.thread_time() - started), _SECONDS), 0)

    def matches(self, text: str) -> list[regex.Match]:
        """The limit is on the whole process's CPU time, so beside a model it must be longer."""
        return self._matches(text, _N_CORES * (_SECONDS + _SECONDS_A_CHARACTER * len(text)))

    def is_whole_match(self, text: str) -> bool:
        return bool(self._compiled.fullmatch(text))

    def _matches(self, text: str, seconds: float, row: int | None = None) -> list[regex.Match]:
        try:
            return list(self._compiled.finditer(text, timeout=seconds, concurrent=False))
        except TimeoutError:
            place = "a text" if row is None else f"row {row:,} (counting from 0)"
            raise OptionError(
                self._option,
                f"takes too long on {place}, which begins {text[:40]!r}.",
                r"A repeat inside a repeat, as in (?:\w+\s?)+, can do that. Write one that can "
                r"match in only one way, such as [\w\s]+.",
            ) from None
