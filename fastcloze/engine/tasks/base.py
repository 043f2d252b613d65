"""What the pipeline needs of a task, and the helpers with which a task makes its columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.status import Status, flag, verdict_columns
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.encode.typos import missing_value_in
from fastcloze.engine.objectives.base import View
from fastcloze.errors import FastclozeError, log, option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.options import Pool
from fastcloze.runtime.batching import Schedule
from fastcloze.tables.ragged import Strings, expand, offsets_of, split_by_cost
from fastcloze.tables.read.columns import WantedColumn, column_of, text_column
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.source import Source

Columns = dict[str, pa.Array]


@dataclass(frozen=True)
class OutputSlice:
    """Some output rows, with the sequences to run and a function that turns the model's results
    into their columns."""

    rows: np.ndarray  # The input row of each, within its block.
    bucket: Callable[[], Schedule]
    finish: Callable[[Results], Columns]
    notices: tuple[str, ...] = ()  # Each is shown once in a run.
    # For a task that needs more passes: it runs the first schedule, and then others of its own.
    search: Callable[[Schedule, Callable[[Schedule], Results]], Results] | None = None

    def finished_by(self, change: Callable[[Columns], Columns]) -> "OutputSlice":
        return replace(self, finish=lambda results: change(self.finish(results)))

    def labelled(self, labels: Columns, rows: slice) -> "OutputSlice":
        """Put some rows of these columns before the results."""
        return self.finished_by(lambda found: {n: labels[n][rows] for n in labels} | found)


@dataclass(frozen=True)
class Task(ABC):
    """A task's fields are its options, and so decide whether a run may be resumed."""

    # Set by --models. The output then leaves room for a `model` column, and is alike for any model.
    among_models: bool = field(default=False, kw_only=True)

    @property
    def rows_per_input_row(self) -> int:
        """How many output rows answer an input row's one question, as `predict`'s K words do."""
        return 1

    @property
    @abstractmethod
    def command(self) -> str:
        """The name under which shards record the task."""

    @property
    @abstractmethod
    def hint(self) -> str:
        """What to say of an input in which no row can be scored."""

    @property
    @abstractmethod
    def view(self) -> View: ...

    @abstractmethod
    def columns(self) -> list[WantedColumn]:
        """List the input columns that it needs."""

    @abstractmethod
    def outputs(self, sizes: Sizes) -> Outputs: ...

    @abstractmethod
    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        """At least one slice, and at least one output row for each input row, in order."""

    def examples(self, table: pa.Table) -> dict[str, Strings]:
        """What `check` shows of each input row: its `text`, and the `word` if the row names it."""
        return {"text": text_column(table, self.columns()[0].name)}

    def prepared(self, source: Source) -> Source:
        """The input as `slices` is to get it. This is the place for checks of the whole input."""
        return source

    def with_own_files(self, read: ReadOptions | None) -> Self:
        """Read any file that the options name, in the way that the input is read."""
        return self

    def check(self, source: Source, encoder: Encoder) -> None:
        """Refuse options that do not suit the model, by encoding an input with no rows."""
        self.outputs(encoder.sizes)
        next(self.slices(source.no_rows(), encoder))

    def warn_of_missing_values(self, table: pa.Table) -> None:
        """A text file cannot tell a missing value from the word that stands for one."""
        for name in (column.name for column in self.columns() if column.kind != "key"):
            if cell := missing_value_in(column_of(table, name)):
                log.warning(
                    f"The column {name!r} has cells that hold {cell}, which are scored as that "
                    "text, and affect any words after them. If they stand for missing values, "
                    'leave them empty. In R, save the table with na = "".'
                )

    def for_several_models(self) -> Self:
        """Give the task as it runs among other models, into one table with a `model` column."""
        return replace(self, among_models=True)

    @staticmethod
    def refuse(other: str, **given: object) -> None:
        """Refuse any of the `given` options that is set, because it clashes with the `other`."""
        for name, value in given.items():
            if value:
                named = option(name, True if value is True else None)
                raise FastclozeError(f"{named} has no meaning with {other}. Drop one of them.")

    def sample_of_shared_rows(self, table: pa.Table, count: int) -> pa.Table | None:
        """Some rows, among them all that could share their passes. None if rows never do."""
        return None

    def unrepeated_columns(self, names: list[str]) -> list[str]:
        """Of the input's columns, those that the output leaves out."""
        return []

    def options(self) -> dict[str, object]:
        """One that is true by default is stored as its opposite, as `no_bos` is."""
        stored = asdict(self)
        for name in (each.name for each in fields(self) if each.default is True):
            stored[f"no_{name}"] = not stored.pop(name)
        return stored


def result_bytes(outputs: Outputs, sizes: Sizes) -> int:
    n_floats = sum(outputs.vector_widths(sizes.hidden).values()) + len(outputs.lens)
    return 4 * n_floats + 24 * (outputs.top_k + outputs.n_next)


def slice_ranges(
    n_readouts: np.ndarray, n_tokens: np.ndarray, outputs: Outputs, encoder: Encoder
) -> Iterator[slice]:
    """Cut spans into slices, from the readouts and the written-out tokens that each one takes."""
    cost_bytes = 4 * n_tokens + np.maximum(n_readouts, 1) * result_bytes(outputs, encoder.sizes)
    return split_by_cost(cost_bytes, encoder.limits.slice_bytes)


def result_columns(
    status: np.ndarray, notes: np.ndarray, values: Columns, checked: list[np.ndarray]
) -> Columns:
    """Give `status`, `note` and the `values`, which have an entry for each row that was run.

    The other rows get nulls, and so does a row that has a NaN or an infinity in `checked`.
    """
    was_run, is_bad = status == Status.OK, np.zeros(len(status), bool)
    for array in checked:
        is_bad[was_run] |= ~np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
    if (status := flag(status, is_bad, Status.NON_FINITE)).any():
        index = pa.array(np.cumsum(was_run) - 1, mask=status != Status.OK)
        values = {name: array.take(index) for name, array in values.items()}
    return verdict_columns(status, notes) | values


def pooled(vectors: np.ndarray, counts: np.ndarray, pool: Pool) -> np.ndarray:
    """Make one vector of each run of `counts` tokens' vectors."""
    bounds = offsets_of(counts)
    result = vectors[bounds[1:] - 1 if pool == "last" else bounds[:-1]]
    if pool == "mean":  # Most words have one token, and need no sum.
        for step in range(1, int(counts.max(initial=0))):
            longer = np.flatnonzero(counts > step)
            result[longer] += vectors[bounds[longer] + step]
        result[counts > 1] /= counts[counts > 1, None]
    return result


def vector_columns(vectors: Results) -> dict[str, pa.Array]:
    return {
        name: pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
        for name, matrix in vectors.items()
    }


def span_columns(texts: Strings, spans: Spans, index_name: str) -> dict[str, pa.Array]:
    """Each span's number in its row, its place in characters and its text. Null if it has none."""
    has_no_place = spans.status != Status.OK
    _, index = expand(np.bincount(spans.row))
    edges = np.searchsorted(texts.character_starts, [spans.start, spans.end])
    start, end = edges - np.searchsorted(texts.character_starts, texts.starts)[spans.row]
    numbers = {index_name: index, "start": start, "end": end}
    words = texts.gather(spans.start, spans.end).to_arrow().cast(pa.string())
    columns = {name: pa.array(n, pa.int32(), mask=has_no_place) for name, n in numbers.items()}
    return columns | {"word": pc.if_else(has_no_place, None, words)}
