"""How to read a text file where guessing is not enough."""

import codecs
from dataclasses import dataclass

from fastcloze.errors import FastclozeError

_SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Whatever is left as None is worked out from each file."""

    encoding: str | None = None
    separator: str | None = None  # A character, or comma, semicolon, tab or space.
    quote: str | None = None  # A character, or none.
    skip_rows: int | None = None  # Lines above the header.
    sheet: str | None = None  # Of a workbook.

    def __post_init__(self) -> None:
        separator = _SEPARATOR_NAMES.get(self.separator or "", self.separator)
        object.__setattr__(self, "separator", separator)
        if separator is not None and not _is_mark(separator):
            raise FastclozeError("--separator takes one ASCII character, or comma, semicolon, tab.")
        if self.quote not in {None, "none"} and not _is_mark(self.quote or ""):
            raise FastclozeError("--quote takes one ASCII character, or none.")
        if separator == (self.quote or '"'):
            raise FastclozeError("--separator and --quote must differ.")
        if (self.skip_rows or 0) < 0:
            raise FastclozeError("--skip-rows cannot be negative.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise FastclozeError(
                f"--encoding {self.encoding!r} is unknown. Try utf-8, utf-16, cp1252 or cp1250."
            ) from None


def _is_mark(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text not in "\r\n\0"
