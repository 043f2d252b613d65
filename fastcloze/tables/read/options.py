"""The options for reading files. The command line imports them, so this module stays light."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from fastcloze.errors import Option, OptionError
from fastcloze.options import About, Options

_SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
_about = partial(About, panel="Reading text files and workbooks")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """How to read text files and workbooks. Whatever is None is worked out from each file.

    Parameters:
        encoding: Such as "utf-8", "utf-16" or "cp1250".
        separator: One character, or "comma", "semicolon", "tab" or "space".
        quote: One character, or "none" if quote marks are ordinary text.
        skip_rows: The number of lines above the header.
        sheet: The name of a workbook's sheet.
        lines: The file is plain text with one text on each line, and has no header.
        header: False if the first line is a row. The columns are then column_1 and so on.
        parse_numbers: As for `Engine.score`.

    Example:
        >>> read = fastcloze.ReadOptions(encoding="utf-8", separator="comma")
        >>> len(fastcloze.Engine().score("examples/cloze.csv", read=read))
        10
    """

    encoding: Annotated[str | None, _about("The encoding, such as utf-8, utf-16 or cp1250.")] = None
    separator: Annotated[str | None, _about("A character, or comma, semicolon or tab.")] = None
    quote: Annotated[str | None, _about("The quote mark, or none.")] = None
    skip_rows: Annotated[
        int | None, _about("How many lines stand above the header.", minimum=0)
    ] = None
    sheet: Annotated[str | None, _about("The name of a workbook's sheet.")] = None
    lines: Annotated[bool, _about("Read plain text, one text a line, with no header.")] = False
    header: Annotated[bool, _about("There is no header. Columns are column_1 and so on.")] = True
    parse_numbers: Annotated[
        bool | None,
        _about("Make columns of plain numbers numeric. On by default, unless that merges cells."),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        separator = _SEPARATOR_NAMES.get(self.separator or "", self.separator)
        object.__setattr__(self, "separator", separator)
        if separator is not None and not _is_mark(separator):
            raise OptionError(
                Option("separator"), "takes one ASCII character, or comma, semicolon, tab."
            )
        if self.quote not in {None, "none"} and not _is_mark(self.quote or ""):
            raise OptionError(Option("quote"), "takes one ASCII character, or none.")
        if separator == (self.quote or '"'):
            raise OptionError(Option("separator"), f"and {Option('quote')} must differ.")
        if self.lines and (separator or self.quote not in {None, "none"}):
            raise OptionError(
                Option("lines", True),
                f"takes each line whole, with no {Option('separator')} or {Option('quote')}.",
            )
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise OptionError(
                Option("encoding"),
                f"{self.encoding!r} is unknown.",
                "Try utf-8, utf-16, cp1252 or cp1250.",
            ) from None


def reading_in(keywords: Mapping[str, Any]) -> ReadOptions:
    """Return a function's `read`, with the two switches that also have keywords of their own."""
    read, switches = keywords["read"] or ReadOptions(), ReadOptions.among(keywords)
    numbers = read.parse_numbers if switches.parse_numbers is None else switches.parse_numbers
    return replace(read, lines=switches.lines or read.lines, parse_numbers=numbers)


def _is_mark(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text not in "\r\n\0"
