"""What the pipeline needs of a task, and the helpers with which a task makes its columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.options import PromptOptions, TaskOptions
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.options import Pool
from fastcloze.ragged import Strings, expand, offsets_of, split_by_cost
from fastcloze.runtime.batching import Schedule
from fastcloze.tables.read.columns import WantedColumn, text_column
from fastcloze.tables.read.source import Source
from fastcloze.text.contexts import template_columns
from fastcloze.text.doubts import Doubts
from fastcloze.text.edits import Spans
from fastcloze.text.status import Status, flag, verdict_columns
from fastcloze.text.tokens import Encoder

Columns = dict[str, pa.Array]

_CHAT_BYTES = 512  # About what a chat template adds.


@dataclass(frozen=True)
class OutputSlice:
    """Output rows that are computed together: the sequences to run, and how to make the columns."""

    rows: np.ndarray  # For each output row, its input row within the block.
    bucket: Callable[[], Schedule]
    finish: Callable[[Results], Columns]
    notices: tuple[str, ...] = ()  # Each is shown once in a run.
    # A task that needs further passes runs the first schedule here, and then schedules of its own.
    search: Callable[[Schedule, Callable[[Schedule], Results]], Results] | None = None

    def finished_by(self, change: Callable[[Columns], Columns]) -> "OutputSlice":
        return replace(self, finish=lambda results: change(self.finish(results)))

    def labelled(self, labels: Columns, rows: slice) -> "OutputSlice":
        """Put these rows of the `labels` before the result columns."""
        return self.finished_by(lambda columns: {n: labels[n][rows] for n in labels} | columns)


@dataclass(frozen=True)
class Task(ABC):
    """What a command computes: which columns it reads, and which rows and columns it writes."""

    options: TaskOptions
    # The table gets a `model` column, and its other columns must be the same for every model.
    has_model_column: bool = False

    unit: ClassVar[str] = "rows"  # What a run's report counts.
    shares_contexts: ClassVar[bool] = False  # Rows with equal texts share a forward pass.

    @property
    @abstractmethod
    def command(self) -> str:
        """The name under which shards record the task."""

    @property
    @abstractmethod
    def hint(self) -> str:
        """What a row needs, for the error when no row can be scored."""

    @abstractmethod
    def columns(self) -> list[WantedColumn]:
        """List the input columns that the task reads."""

    @abstractmethod
    def outputs(self, sizes: Sizes) -> Outputs:
        """Return what the model must compute at each readout."""

    @abstractmethod
    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        """Yield at least one slice, and at least one output row for each input row, in order."""

    def slices_of_block(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        """Each row gets a copy of its prefix, so only some rows are taken at a time."""
        if not (isinstance(self.options, PromptOptions) and self.options.prefix):
            return self.slices(table, encoder)
        sizes = np.full(len(table), len(self.options.prefix) + _CHAT_BYTES * self.options.chat)
        for column in self.prefix_columns():
            sizes += np.diff(text_column(table, column.name).offsets)
        parts = split_by_cost(sizes, encoder.limits.block_bytes // 4)
        return slices_of_parts(table, parts, partial(self.slices, encoder=encoder))

    def prefix_columns(self) -> list[WantedColumn]:
        prefix = self.options.prefix if isinstance(self.options, PromptOptions) else None
        return template_columns(prefix, "prefix")

    def fitted(self, source: Source) -> Self:
        """Return the task with the options that the input's own columns imply."""
        return self

    def doubts(self, source: Source) -> Doubts:
        """Go through the whole input for what must stop a run."""
        return Doubts()

    def prepared(self, source: Source) -> Source:
        """Return the input as `slices` is to get it."""
        return source

    def texts(self, table: pa.Table) -> dict[str, Strings]:
        """Return each input row's `text`, and its `word` if the row names one."""
        return {"text": text_column(table, self.columns()[0].name)}

    def left_out(self, names: list[str]) -> list[str]:
        """List those of the input's columns that the output does not repeat."""
        return []


def some_texts_at_a_time(
    table: pa.Table,
    column: str,
    encoder: Encoder,
    slices: Callable[[pa.Table], Iterator[OutputSlice]],
) -> Iterator[OutputSlice]:
    """Yield the table's slices, for a task whose arrays have an entry for every word or token."""
    sizes = np.diff(text_column(table, column).offsets)
    return slices_of_parts(table, split_by_cost(sizes, encoder.limits.text_bytes), slices)


def slices_of_parts(
    table: pa.Table, parts: Iterable[slice], slices: Callable[[pa.Table], Iterator[OutputSlice]]
) -> Iterator[OutputSlice]:
    for rows in parts:
        for output in slices(table[rows]):
            yield replace(output, rows=output.rows + rows.start)


def result_bytes(outputs: Outputs, sizes: Sizes) -> int:
    n_floats = sum(outputs.vector_widths(sizes.hidden).values()) + len(outputs.lens)
    return 4 * n_floats + 24 * (outputs.top_k + outputs.n_next)


def slice_ranges(
    n_readouts: np.ndarray, n_tokens: np.ndarray, outputs: Outputs, encoder: Encoder
) -> Iterator[slice]:
    """Yield ranges of spans that fit a slice, given each span's readouts and tokens."""
    cost_bytes = 4 * n_tokens + np.maximum(n_readouts, 1) * result_bytes(outputs, encoder.sizes)
    return split_by_cost(cost_bytes, encoder.limits.slice_bytes)


def result_columns(
    status: np.ndarray, notes: np.ndarray, values: Columns, checked: list[np.ndarray]
) -> Columns:
    """Return `status`, `note` and the `values`, which have an entry for each row that was run.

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
    """Return one vector for each run of `counts` token vectors."""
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
    """Return columns with each span's index, character offsets and text, or nulls."""
    has_no_place = spans.status != Status.OK
    _, index = expand(np.bincount(spans.row))
    edges = np.searchsorted(texts.character_starts, [spans.start, spans.end])
    start, end = edges - np.searchsorted(texts.character_starts, texts.starts)[spans.row]
    numbers = {index_name: index, "start": start, "end": end}
    words = texts.gather(spans.start, spans.end).to_arrow().cast(pa.string())
    columns = {name: pa.array(n, pa.int32(), mask=has_no_place) for name, n in numbers.items()}
    return columns | {"word": pc.if_else(has_no_place, None, words)}
