"""The most probable whole words for a context's blank. docs/predict.md defines them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import ContextSettings, Located, Objective
from fastcloze.engine.objectives.causal import Causal
from fastcloze.engine.objectives.prefix_trees import pack_trees
from fastcloze.engine.options import PredictOptions
from fastcloze.engine.tasks import word_search
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task
from fastcloze.engine.tasks.word_search import MAX_PIECES, Prefixes, WordSearch
from fastcloze.errors import FastclozeError, Option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import BITS_PER_NAT, Outputs, Results
from fastcloze.ragged import (
    Strings,
    classify,
    expand,
    join,
    offsets_of,
    ranges,
    split_by_cost,
)
from fastcloze.runtime.batching import Schedule
from fastcloze.tables.read.columns import WantedColumn
from fastcloze.text import spacing
from fastcloze.text.blanks import has_blank
from fastcloze.text.contexts import context_columns, contexts_of, require_one_context
from fastcloze.text.edits import Spans
from fastcloze.text.status import Note, Status, flag, verdict_columns
from fastcloze.text.tokens import Encoder, SpanTokens, Tokens
from fastcloze.text.whole_words import whole_words

_BYTES_PER_TOKEN = 48  # While a prefix is packed, and while a next token is weighed.

Run = Callable[[Schedule], Results]


@dataclass(frozen=True)
class Predict(Task):
    options: PredictOptions = field(default_factory=PredictOptions)

    command = "predict"
    hint = "A context needs one blank: [MASK], <mask> or at least three underscores."

    def __post_init__(self) -> None:
        require_one_context(self.options.context_column != "context", self.options.context_template)

    @property
    def settings(self) -> ContextSettings:
        return ContextSettings(
            as_written=self.options.as_written,
            bos=self.options.bos,
            leading_space=self.options.leading_space,
            window=self.options.window,
            prefix=self.options.prefix,
            chat=self.options.chat,
            chat_date=self.options.chat_date,
            has_stand_ins=True,
        )

    def columns(self) -> list[WantedColumn]:
        wanted = context_columns(self.options.context_column, self.options.context_template)
        return wanted + self.prefix_columns()

    def texts(self, table: pa.Table) -> dict[str, Strings]:
        column, template = self.options.context_column, self.options.context_template
        return {"text": contexts_of(table, column, template, as_written=self.options.as_written)}

    def outputs(self, sizes: Sizes) -> Outputs:
        n_next = min(word_search.n_next_tokens(self.options.top_k), sizes.vocabulary)
        return Outputs(log_prob=True, boundaries=True, n_next=n_next)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        objective = objective_of(encoder, self.settings)
        searcher = SEARCHERS[encoder.objective](objective)
        texts, spans, notes = searcher.fill(contexts := self.texts(table)["text"])
        if not self.options.as_written:
            spans = spans.flagged(_is_unspaced(texts, spans), Status.UNSPACED_BLANK)
        prefixes = objective.keeping_spaces(objective.prefixes(table), contexts, texts)
        blanks = objective.locate(texts, spans, prefixes)
        span_tokens, status = blanks.span_tokens, objective.target_status(blanks)
        status, own_notes = searcher.verdict(span_tokens, status)
        notes |= blanks.notes | own_notes

        length = span_tokens.first - span_tokens.text_start + span_tokens.n_prefix
        length = np.minimum(length, encoder.capacity)
        width = length + self.outputs(encoder.sizes).n_next
        costs = _BYTES_PER_TOKEN * word_search.n_prefixes_per_round(self.options.top_k) * width
        for some in split_by_cost(costs, encoder.limits.slice_bytes):
            is_ok = status[some] == Status.OK
            search = WordSearch(
                searcher.words, int(is_ok.sum()), self.options.top_k, searcher.max_pieces
            )
            state = search, searcher.blanks(blanks, some.start + np.flatnonzero(is_ok))
            row, _ = expand(np.where(is_ok, self.options.top_k, 1))
            yield OutputSlice(
                rows=some.start + row,
                bucket=partial(searcher.first_schedule, *state),
                finish=partial(_columns, search, status[some], notes[some], row),
                search=partial(searcher.run, *state),
            )


def _is_unspaced(texts: Strings, spans: Spans) -> np.ndarray:
    """Return a mask of the blanks that touch the text before them, where a writer would not."""
    is_found = (spans.status == Status.OK) & (spans.start > texts.starts)
    is_found[is_found] = ~classify(texts.character_before(spans.start[is_found]), str.isspace)
    starts = spans.start[is_found]
    follows_a_marker = texts.has_at(starts - 1, b">", starts)
    is_found[is_found] = ~_runs_on(texts, starts) & ~follows_a_marker
    return is_found


def _runs_on(texts: Strings, ends: np.ndarray) -> np.ndarray:
    is_unspaced = spacing.ends_in_unspaced_text(texts, ends)
    return is_unspaced | spacing.where_text_runs_on(texts, ends, None)


def _columns(
    search: WordSearch, status: np.ndarray, notes: np.ndarray, row: np.ndarray, _: Results
) -> Columns:
    """Return the words that were found. A context with fewer than K keeps its rows, with nulls."""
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


@dataclass(frozen=True)
class Blanks:
    tokens: Tokens
    stand_ins: SpanTokens
    targets: np.ndarray  # A readout's target chooses the tokens that may come next.


class Searcher(ABC):
    max_pieces = 1  # Of a word.

    def __init__(self, objective: Objective) -> None:
        self.objective, self.words = objective, whole_words(objective.encoder)

    def fill(self, contexts: Strings) -> tuple[Strings, Spans, np.ndarray]:
        """Put a stand-in word in each blank, as `Objective.fill` puts a target."""
        return self.objective.fill(contexts, self.objective.stand_ins(contexts))

    def blanks(self, located: Located, chosen: np.ndarray) -> Blanks:
        """Return the `chosen` blanks, each with a target that says if a space precedes it.

        A written mask token may have swallowed that space.
        """
        encoder, tokens = self.objective.encoder, located.tokens
        stand_ins, starts = located.span_tokens[chosen], located.spans.start[chosen]
        is_spaced = tokens.texts.has_at(starts - 1, b" ", starts)
        is_spaced &= stand_ins.first > stand_ins.text_start - stand_ins.n_prefix
        is_spaced |= encoder.begins_with_a_space[tokens.ids[stand_ins.first]]
        is_spaced |= not encoder.keeps_spaces
        targets = np.where(is_spaced, self.words.beginning, self.words.continuing)
        return Blanks(tokens, stand_ins, targets)

    def verdict(self, blanks: SpanTokens, status: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the blanks' statuses and further notes, given the room that a word needs."""
        return status, np.zeros(len(status), np.int32)

    @abstractmethod
    def first_schedule(self, search: WordSearch, blanks: Blanks) -> Schedule:
        """Read the model at each blank."""

    @abstractmethod
    def run(self, search: WordSearch, blanks: Blanks, first: Schedule, run: Run) -> Results:
        """Run the first schedule and any more that the search needs. Give the first's results."""


class MaskedSearcher(Searcher):
    """A masked model's words are the single tokens at the blank."""

    def first_schedule(self, search: WordSearch, blanks: Blanks) -> Schedule:
        ids = blanks.tokens.ids.copy()
        ids[blanks.stand_ins.first] = blanks.targets
        tokens = replace(blanks.tokens, ids=ids)
        readouts = self.objective.score(tokens, blanks.stand_ins, Outputs(log_prob=True, top_k=1))
        schedule = readouts.bucket()
        schedule = replace(schedule, order=schedule.order[readouts.at_blank])
        return schedule.with_classes(self.words.classes, self.words.next_masks)

    def run(self, search: WordSearch, blanks: Blanks, first: Schedule, run: Run) -> Results:
        search.take_single_tokens(results := run(first))
        return results


class CausalSearcher(Searcher):
    """A causal model's words grow a token at a time, each prefix after its context."""

    objective: Causal

    def __init__(self, objective: Causal) -> None:
        if not objective.encoder.marks_word_starts:
            raise FastclozeError(
                "predict is for tokens that begin with a space, and this model's do not.",
                f"Use score with {Option('target', False)} and {Option('top_k')} for its most "
                "probable tokens.",
            )
        super().__init__(objective)
        self.max_pieces = min(MAX_PIECES, max(self.objective.capacity // 2, 1))

    def fill(self, contexts: Strings) -> tuple[Strings, Spans, np.ndarray]:
        """With no blank, a word follows after a space, unless a writer would have none there.

        In a script without spaces, nothing tells where a word ends.
        """
        rows = np.flatnonzero(~has_blank(contexts) & (contexts.ends > contexts.starts))
        runs_on = np.zeros(len(contexts), bool)
        runs_on[rows] = _runs_on(contexts, contexts.ends[rows])
        contexts = join(contexts.to_arrow(), pc.if_else(runs_on, "___", ""))
        stand_ins = Strings.from_arrow(pa.repeat(self.objective.plain_word, len(contexts)))
        texts, spans, notes = self.objective.fill(contexts, stand_ins)

        rows = np.flatnonzero((spans.status == Status.OK) & (spans.start > texts.starts))
        is_unspaced = np.zeros(len(contexts), bool)
        is_unspaced[rows] = spacing.ends_in_unspaced_text(texts, spans.start[rows])
        return texts, spans.flagged(is_unspaced, Status.NO_WORD_BOUNDARIES), notes

    def _context_room(self, blanks: SpanTokens) -> np.ndarray:
        return self.objective.room(blanks) - self.max_pieces

    def verdict(self, blanks: SpanTokens, status: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        room = self._context_room(blanks)
        is_cut = blanks.first - blanks.text_start > room
        return flag(status, room < 0, Status.TOO_LONG), Note.WINDOWED.where(is_cut)

    def first_schedule(self, search: WordSearch, blanks: Blanks) -> Schedule:
        return self._schedule(blanks, search.roots, blanks.targets)

    def run(self, search: WordSearch, blanks: Blanks, first: Schedule, run: Run) -> Results:
        def run_prefixes(prefixes: Prefixes, most_next: int | None) -> Results:
            targets = np.full(len(prefixes.context), self.words.continuing)
            return run(replace(self._schedule(blanks, prefixes, targets), most_next=most_next))

        search.search(results := run(first), run_prefixes)
        return results

    def _schedule(self, every: Blanks, prefixes: Prefixes, targets: np.ndarray) -> Schedule:
        """Put each prefix after its context, and read it at its last token."""
        blanks, n_pieces = every.stand_ins[prefixes.context], prefixes.n_pieces
        n_context = np.minimum(blanks.first - blanks.text_start, self._context_room(blanks))
        starts, lengths = blanks.first - n_context, n_context + n_pieces
        ids, n_before = self.objective.written_out(every.tokens, starts, lengths)
        lengths = lengths + n_before
        pieces = prefixes.ids[np.arange(MAX_PIECES) < n_pieces[:, None]]
        ids[ranges(offsets_of(lengths)[1:] - n_pieces, n_pieces)] = pieces
        readouts = np.arange(len(lengths)), lengths - 1, targets
        schedule = pack_trees(ids, lengths, readouts, self.objective.encoder.sizes)
        return schedule.with_classes(self.words.classes, self.words.next_masks)


SEARCHERS: dict[str, type[Searcher]] = {"masked": MaskedSearcher, "causal": CausalSearcher}
