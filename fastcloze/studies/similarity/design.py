"""What a similarity table asks to compare, and its ratings from the vectors of either method."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.options import EmbedOptions
from fastcloze.engine.tasks.embed import Embed
from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.studies.common import human_ratings
from fastcloze.tables.read.columns import WantedColumn, find_column, fold, text_column

CONTEXTS = ["context1", "context2"]  # The usual columns, and always the folders of their vectors.
USUAL_GOLD = ["sim1", "sim2"]
RATINGS = {1: ["sim"], 2: USUAL_GOLD}  # Their columns, by how many a row has.
# A text's status, and for each of its words the vectors as [configs, width]. Without "ok", none.
TextVectors = tuple[str, list[np.ndarray]]


def wanted_columns(texts: list[str], words: list[str]) -> list[WantedColumn]:
    if len(texts) > 2 or len(set(map(fold, texts))) < len(texts):
        raise FastclozeError(f"Give {Option('text_column')} once or twice, and no column twice.")
    if len(words) > 2 or (words and len(texts) == 1):
        raise OptionError(
            Option("word_column"),
            "names the word in two texts.",
            f"Give {Option('text_column')} twice, and {Option('word_column')} once, or once for "
            "each text.",
        )
    wanted = [WantedColumn(name, Option("text_column")) for name in texts or CONTEXTS]
    return wanted + [WantedColumn(name, Option("word_column")) for name in words]


def _finders(table: pa.Table, texts: list[str], words: list[str]) -> tuple[list[Embed], bool]:
    """Give the task that finds each column's words, and whether one word is compared across."""
    names = texts or CONTEXTS
    if words:
        pairs = zip(names, (words[0], words[-1]), strict=True)
        return [
            Embed(EmbedOptions(text_column=t, word_column=w, spans="word")) for t, w in pairs
        ], True
    tags = [
        np.asarray(pc.count_substring(text_column(table, name).to_arrow(), "<strong>"))
        for name in names
    ]
    if len(texts) < 2 or (tags[0] > 1).sum() > (tags[0] == 1).sum():
        return [Embed(EmbedOptions(text_column=name, spans="tags")) for name in names], False
    has_words = find_column(table.column_names, "word")
    if not np.any(tags) and not has_words:
        raise FastclozeError(
            "Nothing says which word to compare.",
            f"Name its column with {Option('word_column')}, or put it in <strong> tags.",
        )
    # Offsets are never used, since one pair of them cannot be right for both texts.
    finders = [
        Embed(
            EmbedOptions(
                text_column=name, spans="word" if has_words and not is_tagged.any() else "tags"
            )
        )
        for name, is_tagged in zip(names, tags, strict=True)
    ]
    return finders, True


class Design:
    """Either one word across two texts, or two words within each of one or two texts."""

    def __init__(
        self, table: pa.Table, texts: list[str], words: list[str], *, as_written: bool
    ) -> None:
        finders, self.is_across = _finders(table, texts, words)
        self.finders = [Embed(replace(each.options, as_written=as_written)) for each in finders]
        self.n_words = 1 if self.is_across else 2  # In each text.
        self.n_ratings = 1 if self.is_across else len(self.finders)  # Of each row.

    @property
    def hint(self) -> str:
        if self.is_across:
            return (
                "The word must stand once in each text, spelled as it is in the column that "
                f"{Option('word_column')} names, or else be in <strong> tags."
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
                f"Each row has one similarity, so give {Option('gold')} once."
                if self.n_ratings == 1
                else (
                    f"Each row has a similarity in each of two contexts, so give {Option('gold')} "
                    f"twice. To rate only one context, name it with {Option('text_column')}."
                )
            )
        columns = [next(human_ratings(lambda: [table], name, "pair"))[1] for name in names]
        if not columns or np.isnan(columns).all():
            log.info(
                f"There are no gold ratings, so there are no metrics. {Option('gold')} names a "
                "column."
            )
            return None
        if n_unrated := np.isnan(columns).any(axis=0).sum():
            log.warning(f"{n_unrated:,} pairs lack a gold rating, and are left out of the metrics.")
        return np.stack(columns, axis=1)


def words_of_rows(row: np.ndarray, status: np.ndarray, count: int) -> list[tuple[str, range]]:
    """From spans in row order, give each row's status and, if it is ok, its `count` spans."""
    _, first, counts = np.unique(row, return_index=True, return_counts=True)
    last = first + counts - 1
    verdict = np.where(status[first] == "ok", status[last], status[first]).astype(object)
    verdict[(verdict == "ok") & (counts < count)] = "span_not_found"
    verdict[counts > count] = "ambiguous_span"
    ends = np.where(verdict == "ok", first + count, first)
    return list(zip(verdict, map(range, first, ends), strict=True))


def pairs_table(
    design: Design, columns: Sequence[Iterable[TextVectors]], configs: Sequence[str]
) -> pl.DataFrame:
    """Give a row for each pair and config, from the vectors of each text column."""
    statuses, cosines, missing = [], [], np.full(len(configs), np.nan)
    for texts in zip(*columns, strict=True):
        statuses.append(next((status for status, _ in texts if status != "ok"), "ok"))
        words = [vectors for _, vectors in texts]
        pairs = [words[0] + words[1]] if design.is_across else words
        cosines.append([_cosines(pair) if len(pair) == 2 else missing for pair in pairs])
    names = RATINGS[design.n_ratings]
    ratings = np.reshape(cosines, (len(statuses), len(names), len(configs)))
    change = {"change": pl.col("sim2") - pl.col("sim1")} if len(names) == 2 else {}
    return pl.concat(
        pl.DataFrame(dict(zip(names, ratings[..., at].T, strict=True)), nan_to_null=True).select(
            pl.int_range(pl.len()).alias("row"),
            pl.lit(config).alias("config"),
            *names,
            **change,
            status=pl.Series(statuses, dtype=pl.String),
        )
        for at, config in enumerate(configs)
    )


def _cosines(pair: list[np.ndarray]) -> np.ndarray:
    a, b = np.array(pair, np.float64)
    cosines = (a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return cosines.round(9)  # Else Spearman's correlation would rank equal cosines by their noise.
