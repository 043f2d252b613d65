"""The most probable whole words for a context's blank. docs/predict.md defines them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.encode.status import Note, Status, flag, verdict_columns, warnings_for
from fastcloze.engine.encode.templates import context_columns, contexts_of, require_one_context
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.objectives.view import View
from fastcloze.engine.options import PredictOptions
from fastcloze.engine.tasks import word_search
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task
from fastcloze.engine.tasks.score import stand_in
from fastcloze.engine.tasks.scoring import BITS_PER_NAT
from fastcloze.engine.tasks.searchers import BLANK, SEARCHERS
from fastcloze.engine.tasks.word_search import WordSearch
from fastcloze.errors import FastclozeError, option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.tables.ragged import Strings, expand, split_by_cost
from fastcloze.tables.read.columns import WantedColumn

MAX_WORDS = 1000
# After these a word has no space before it. Anywhere else, a missing space is taken for a typo.
_UNSPACED_BLANK = r"""(^|[\n"“„‘'(\[{«¿¡/—–-]|\|>|^\s*(<s>|\[CLS\]))""" + BLANK
_BYTES_PER_TOKEN = 48  # While a prefix is packed, and while a next token is weighed.


@dataclass(frozen=True, kw_only=True)
class Predict(PredictOptions, Task):
    command = "predict"
    has_ranked_rows = True
    hint = "A context needs one blank: [MASK], <mask> or at least three underscores."

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_context(self.context_column, self.context_template)
        if not 1 <= (self.top_k or 0) <= MAX_WORDS:
            raise FastclozeError(f"{option('top_k')} is from 1 to {MAX_WORDS:,} words.")

    @property
    def view(self) -> View:
        return View(bos=self.bos, leading_space=self.leading_space, window=self.window)

    def columns(self) -> list[WantedColumn]:
        return context_columns(self.context_column, self.context_template)

    def examples(self, table: pa.Table) -> dict[str, Strings]:
        return {"text": contexts_of(table, self.context_column, self.context_template)}

    def outputs(self, sizes: Sizes) -> Outputs:
        n_next = min(word_search.n_next_tokens(self.top_k), sizes.vocabulary)
        return Outputs(log_prob=True, boundaries=True, n_next=n_next)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        searcher = SEARCHERS[encoder.objective](encoder, self.view)
        objective, contexts = searcher.objective, searcher.with_blanks(self.examples(table)["text"])
        is_unspaced = pc.match_substring_regex(contexts.to_arrow(), _UNSPACED_BLANK)
        stand_ins = pc.if_else(is_unspaced, word := stand_in(encoder), f" {word}")
        texts, spans, notes = objective.fill(contexts, Strings.from_arrow(stand_ins))
        found = objective.locate(texts, spans)
        located = found.span_tokens
        status = np.where(found.status == Status.OK, objective.score_status(located), found.status)
        notes = notes | found.notes | objective.score_notes(found) | searcher.notes(located)
        notices = warnings_for(notes[status == Status.OK]) + searcher.notices(contexts)

        length = np.minimum(located.first - located.text_start, encoder.capacity)
        width = length + self.outputs(encoder.sizes).n_next
        costs = _BYTES_PER_TOKEN * word_search.n_prefixes_per_round(self.top_k) * width
        for some in split_by_cost(costs, encoder.limits.slice_bytes):
            is_ok = status[some] == Status.OK
            search = WordSearch(searcher.words, int(is_ok.sum()), self.top_k, searcher.max_pieces)
            state = search, found.tokens, located[some][is_ok]
            row, _ = expand(np.where(is_ok, self.top_k, 1))
            yield OutputSlice(
                rows=some.start + row,
                bucket=partial(searcher.first_schedule, *state),
                finish=partial(_columns, search, status[some], notes[some], row),
                notices=notices,
                search=partial(searcher.run, *state),
            )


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
