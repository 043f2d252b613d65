"""Which of the user's columns hold a stimulus."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import polars as pl

from fastcloze.errors import FastclozeError, option
from fastcloze.tables.read.columns import find_column, fold


@dataclass(frozen=True)
class StimulusColumns:
    target: str = "target"
    related: str = "related"
    unrelated: str = "unrelated"
    context: str = "context"

    def __post_init__(self) -> None:
        if len(set(map(fold, astuple(self)))) < 4:
            raise FastclozeError(
                f"{option('target_column')}, {option('related_column')}, "
                f"{option('unrelated_column')} and {option('context_column')} must name four "
                f"columns, not {', '.join(map(repr, astuple(self)))}."
            )

    @property
    def triple(self) -> list[str]:
        return [self.target, self.related, self.unrelated]

    def spelled(self, names: Sequence[str]) -> "StimulusColumns":
        """As a table with these columns spells them."""
        return StimulusColumns(*(find_column(names, name) or name for name in astuple(self)))

    def renamed(self, names: Mapping[str, str]) -> "StimulusColumns":
        return StimulusColumns(*(names[name] for name in astuple(self.spelled(list(names)))))

    def target_key(self) -> pl.Expr:
        """Trials of one target word are a cluster, whatever its case."""
        return _word(self.target).str.to_lowercase()

    def triple_key(self, *, keeps_case: bool = False) -> pl.Expr:
        """The same text for all rows of one triple, and null if a word is missing."""
        target = _word(self.target) if keeps_case else self.target_key()
        words = target, _word(self.related), _word(self.unrelated)
        return pl.concat_str(words, separator="\n").str.normalize()


def _word(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.String).str.strip_chars().replace("", None)
