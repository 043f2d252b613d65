"""What a similarity table asks to compare, worked out from its columns and the options."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.analysis.common import human_ratings
from fastcloze.engine.tasks.embed import Embed
from fastcloze.errors import FastclozeError, log, option
from fastcloze.tables.read.columns import WantedColumn, find_column, fold, text_column

CONTEXTS = ["context1", "context2"]  # The usual columns, and always the folders of their vectors.
USUAL_GOLD = ["sim1", "sim2"]


def wanted_columns(texts: list[str], words: list[str]) -> list[WantedColumn]:
    if len(texts) > 2 or len(set(map(fold, texts))) < len(texts):
        raise FastclozeError(f"Give {option('text_column')} once or twice, and no column twice.")
    if len(words) > 2 or (words and len(texts) == 1):
        raise FastclozeError(
            f"{option('word_column')} names the word in two texts. Give {option('text_column')} "
            f"twice, and {option('word_column')} once, or once for each text."
        )
    wanted = [WantedColumn(name, option("text_column")) for name in texts or CONTEXTS]
    return wanted + [WantedColumn(name, option("word_column")) for name in words]


@dataclass(frozen=True)
class Design:
    """Either one word across two texts, or two words within each of one or two texts."""

    finders: list[Embed]  # For each text column, the task that finds its words.
    is_across: bool

    @classmethod
    def of(cls, table: pa.Table, texts: list[str], words: list[str]) -> "Design":
        names = texts or CONTEXTS
        if words:
            pairs = zip(names, (words[0], words[-1]), strict=True)
            return cls([Embed(text_column=t, word_column=w, spans="word") for t, w in pairs], True)
        tags = [
            np.asarray(pc.count_substring(text_column(table, name).to_arrow(), "<strong>"))
            for name in names
        ]
        if len(texts) < 2 or (tags[0] > 1).sum() > (tags[0] == 1).sum():
            return cls([Embed(text_column=name, spans="tags") for name in names], False)
        has_words = find_column(table.column_names, "word")
        if not np.any(tags) and not has_words:
            raise FastclozeError(
                "Nothing says which word to compare. Name its column with "
                f"{option('word_column')}, or put it in <strong> tags."
            )
        # Offsets are never used, since one pair of them cannot be right for both texts.
        finders = [
            Embed(text_column=name, spans="word" if has_words and not is_tagged.any() else "tags")
            for name, is_tagged in zip(names, tags, strict=True)
        ]
        return cls(finders, True)

    @property
    def n_words(self) -> int:
        """In each text."""
        return 1 if self.is_across else 2

    @property
    def n_ratings(self) -> int:
        """Of each row."""
        return 1 if self.is_across else len(self.finders)

    @property
    def hint(self) -> str:
        if self.is_across:
            return (
                "The word must stand once in each text, spelled as it is in the column that "
                f"{option('word_column')} names, or else be in <strong> tags."
            )
        return "Each text needs exactly two words in <strong> tags, and the model must know them."

    def gold(self, table: pa.Table, named: list[str]) -> np.ndarray | None:
        """People's ratings as [rows, n_ratings], with NaN for an empty cell."""
        names = named
        if not named and self.n_ratings == 2:
            names = [name for name in USUAL_GOLD if find_column(table.column_names, name)]
            if len(names) == 1:
                raise FastclozeError(
                    f"The input has {names[0]} alone. Gold ratings need sim1 and sim2."
                )
        if names and len(names) != self.n_ratings:
            raise FastclozeError(
                f"Each row has one similarity, so give {option('gold')} once."
                if self.n_ratings == 1
                else (
                    f"Each row has a similarity in each of two contexts, so give {option('gold')} "
                    f"twice. To rate only one context, name it with {option('text_column')}."
                )
            )
        columns = [next(human_ratings(lambda: [table], name, "pair"))[1] for name in names]
        if not columns or np.isnan(columns).all():
            log.info(
                f"There are no gold ratings, so there are no metrics. {option('gold')} names a "
                "column."
            )
            return None
        if n_unrated := np.isnan(columns).any(axis=0).sum():
            log.warning(f"{n_unrated:,} pairs lack a gold rating, and are left out of the metrics.")
        return np.stack(columns, axis=1)
