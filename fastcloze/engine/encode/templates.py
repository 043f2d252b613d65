"""Make each row's context from several columns, as in "{first} {second} ___."."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.errors import FastclozeError, option
from fastcloze.tables.ragged import Strings, join
from fastcloze.tables.read.columns import WantedColumn, text_column

_BRACES = re.compile(r"(\{\{|}}|\{[^{}]+}|[{}])")


@dataclass(frozen=True)
class ContextTemplate:
    names: list[str]
    texts: list[str]  # What stands before each column, and then what stands after the last.

    @classmethod
    def parse(cls, template: str) -> "ContextTemplate":
        names, texts = [], [""]
        for part in _BRACES.split(template):
            if part in {"{", "}"}:
                raise FastclozeError(
                    f"{option('context_template')} {template!r} has a brace without a column. "
                    "Write a column as {name}, and a brace that is part of the text twice."
                )
            if part in {"{{", "}}"}:
                texts[-1] += part[0]
            elif part.startswith("{"):
                names.append(part[1:-1])
                texts.append("")
            else:
                texts[-1] += part
        return cls(names, texts)

    def fill(self, table: pa.Table) -> Strings:
        """A row with an empty cell gets an empty context, so that it is not scored without it.

        A cell's stray spaces go where the template has a space of its own, or ends. A doubled
        space would change the scores of most models.
        """
        parts = [pa.repeat(pa.scalar(self.texts[0], pa.large_string()), len(table))]
        is_whole = np.ones(len(table), bool)
        padded = [" " + self.texts[0], *self.texts[1:]]
        padded[-1] += " "
        for at, name in enumerate(self.names):
            column = text_column(table, name)
            is_whole &= np.less(*column.trimmed())
            cells = column.to_arrow()
            if padded[at][-1:].isspace():
                cells = pc.utf8_ltrim_whitespace(cells)
            if padded[at + 1][:1].isspace():
                cells = pc.utf8_rtrim_whitespace(cells)
            parts += [cells, pa.scalar(self.texts[at + 1], pa.large_string())]
        return Strings.from_arrow(pc.if_else(is_whole, join(*parts).to_arrow(), None))


def require_one_context(column: str, template: str | None) -> None:
    if template is not None and column != "context":
        raise FastclozeError(
            f"Give {option('context_column')} or {option('context_template')}, not both."
        )


def context_columns(column: str | None, template: str | None) -> list[WantedColumn]:
    """List the columns that the contexts come from."""
    if template is not None:
        names = dict.fromkeys(ContextTemplate.parse(template).names)
        return [WantedColumn(name, option("context_template")) for name in names]
    return [] if column is None else [WantedColumn(column, option("context_column"))]


def contexts_of(table: pa.Table, column: str | None, template: str | None) -> Strings:
    if template is not None:
        return ContextTemplate.parse(template).fill(table)
    return text_column(table, column or "")
