"""The most probable whole words for a context's blank. docs/predict.md defines them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode import spacing
from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.status import Note, Status, flag, verdict_columns, warnings_for
from fastcloze.engine.encode.templates import context_columns, contexts_of, require_one_context
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.objectives.view import View
from fastcloze.engine.options import PredictOptions
from fastcloze.engine.tasks import word_search
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task
from fastcloze.engine.tasks.scoring import BITS_PER_NAT
from fastcloze.engine.tasks.searchers import SEARCHERS
from fastcloze.engine.tasks.word_search import WordSearch
from fastcloze.errors import FastclozeError, option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.tables.ragged import Strings, classify, expand, split_by_cost
from fastcloze.tables.read.columns import WantedColumn

MAX_WORDS = 1000
_BYTES_PER_TOKEN = 48  # While a prefix is packed, and while a next token is weighed.


@dataclass(frozen=True, kw_only=True)
class Predict(PredictOptions, Task):
    command = "predict"
    hint = "A context needs one blank: [MASK], <mask> or at least three underscores."

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_context(self.context_column, self.context_template)
        if not 1 <= (self.top_k or 0) <= MAX_WORDS:
            raise FastclozeError(f"{option('top_k')} is from 1 to {MAX_WORDS:,} words.")

    @property
    def view(self) -> View:
        return View(
            bos=self.bos, leading_space=self.leading_space, window=self.window, has_stand_ins=True
        )

    @property
    def rows_per_input_row(self) -> int:
        return self.top_k

    def columns(self) -> list[WantedColumn]:
        return context_columns(self.context_column, self.context_template)

    def examples(self, table: pa.Table) -> dict[str, Strings]:
        return {"text": contexts_of(table, self.context_column, self.context_template)}

    def outputs(self, sizes: Sizes) -> Outputs:
        n_next = min(word_search.n_next_tokens(self.top_k), sizes.vocabulary)
        return Outputs(log_prob=True, boundaries=True, n_next=n_next)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        searcher = SEARCHERS[encoder.objective](encoder, self.view)
        objective = searcher.objective
        texts, spans, notes = searcher.fill(self.examples(table)["text"])
        found = objective.locate(texts, spans)
        located = found.span_tokens
        status = np.where(found.status == Status.OK, objective.score_status(located), found.status)
        notes |= found.notes | objective.score_notes(found) | searcher.notes(located)
        notes |= objective.typo_notes(texts, spans) | _spacing_notes(texts, spans)
        notices = warnings_for(notes[status == Status.OK])

        length = np.minimum(located.first - located.text_start, encoder.capacity)
        width = length + self.outputs(encoder.sizes).n_next
        costs = _BYTES_PER_TOKEN * word_search.n_prefixes_per_round(self.top_k) * width
        for some in split_by_cost(costs, encoder.limits.slice_bytes):
            is_ok = status[some] == Status.OK
            search = WordSearch(searcher.words, int(is_ok.sum()), self.top_k, searcher.max_pieces)
            state = search, searcher.blanks(found, some.start + np.flatnonzero(is_ok))
            row, _ = expand(np.where(is_ok, self.top_k, 1))
            yield OutputSlice(
                rows=some.start + row,
                bucket=partial(searcher.first_schedule, *state),
                finish=partial(_columns, search, status[some], notes[some], row),
                notices=notices,
                search=partial(searcher.run, *state),
            )


def _spacing_notes(texts: Strings, spans: Spans) -> np.ndarray:
    """Note each blank that touches the text before it, where a writer would put a space."""
    notes = np.zeros(len(spans.row), np.int32)
    rows = np.flatnonzero((spans.status == Status.OK) & (spans.start > texts.starts))
    rows = rows[~classify(spacing.character_before(texts, spans.start[rows]), str.isspace)]
    follows_a_marker = texts.has_at(spans.start[rows] - 1, b">", spans.start[rows])
    runs_on = spacing.where_text_runs_on(texts, spans.start[rows], None)
    notes[rows] = Note.UNSPACED_BLANK.where(~runs_on & ~follows_a_marker)
    return notes


def _columns(
    search: WordSearch, status: np.ndarray, notes: np.ndarray, row: np.ndarray, _: Results
) -> Columns:
    """Give the words that were found. A context with fewer than K keeps its rows, with nulls."""
    searched, status, notes = np.flatnonzero(status == Status.OK), status.copy(), notes.copy()
    status[searched] = flag(status[searched], search.is_broken, Status.NON_FINITE)
    notes[searched] |= Note.SEARCH_CUT_SHORT.where(search.is_cut_short)
    words, rank = search.found.ranked()
    index = np.full(len(row), -1)
    index[np.searchsorted(row, searched[words.context]) + rank] = np.arange(len(rank))
    taken = pa.array(index, mask=(index < 0) | (status[row] != Status.OK))
    values = {
        "rank": pa.array(rank + 1, pa.int32()),
        "word": pa.array(search.decode(words), pa.string()),
        "probability": pa.array(np.exp(words.log_prob)),
        "surprisal_bits": pa.array(0.0 - words.log_prob * BITS_PER_NAT),
        "n_pieces": pa.array(words.n_pieces, pa.int32()),
    }
    return verdict_columns(status[row], notes[row]) | {n: v.take(taken) for n, v in values.items()}
