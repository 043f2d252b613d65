"""The regular expressions that users give, which may backtrack without end."""

import os
from functools import cached_property

import regex

from fastcloze.errors import Option, OptionError
from fastcloze.ragged import Strings

_SECONDS, _SECONDS_A_CHARACTER = 2.0, 2e-6  # For one text.
_N_CORES = os.cpu_count() or 1


class Pattern:
    def __init__(self, option: str, written: str) -> None:
        self._option, self._written = Option(option), written

    def require_valid(self, hint: str) -> int:
        """Return the pattern's number of groups."""
        try:
            return int(self._compiled.groups)
        except regex.error as error:
            problem = f"is not a regular expression ({error})."
            raise OptionError(self._option, problem, hint) from None

    @cached_property
    def _compiled(self) -> regex.Pattern:
        return regex.compile(self._written)

    def require_quick(self, texts: Strings, first_row: int) -> None:
        """Try every text before a model runs, and name the first row that takes too long."""
        for row, text in enumerate(texts.to_arrow().to_pylist(), first_row):
            self._matches(text, 1, f"row {row:,} (counting from 0)")

    def matches(self, text: str) -> list[regex.Match]:
        """The limit is on the whole process's CPU time, so beside a model it must be longer."""
        return self._matches(text, _N_CORES, "a text")

    def is_whole_match(self, text: str) -> bool:
        return bool(self._compiled.fullmatch(text))

    def _matches(self, text: str, slack: int, place: str) -> list[regex.Match]:
        seconds = _SECONDS + _SECONDS_A_CHARACTER * len(text)
        try:
            return list(self._compiled.finditer(text, timeout=slack * seconds, concurrent=False))
        except TimeoutError:
            raise OptionError(
                self._option,
                f"took over {seconds:.0f} seconds on {place}, which begins {text[:40]!r}.",
                r"A repeat inside a repeat, as in (?:\w+\s?)+, can do that. Write one that can "
                r"match in only one way, such as [\w\s]+.",
            ) from None
