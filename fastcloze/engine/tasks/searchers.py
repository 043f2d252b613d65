"""Turn the prefixes of a `WordSearch` into a model's sequences. Each kind of model has its way."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.encode import spacing
from fastcloze.engine.encode.blanks import Spans, has_blank
from fastcloze.engine.encode.prefix_trees import pack_trees
from fastcloze.engine.encode.status import Note, Status
from fastcloze.engine.encode.tokens import Encoder, SpanTokens, Tokens
from fastcloze.engine.encode.whole_words import whole_words
from fastcloze.engine.objectives.base import Located
from fastcloze.engine.objectives.causal import Causal
from fastcloze.engine.objectives.masked import Masked
from fastcloze.engine.objectives.view import View
from fastcloze.engine.tasks.word_search import MAX_PIECES, Prefixes, WordSearch
from fastcloze.errors import FastclozeError, option
from fastcloze.models.batch import Outputs, Results
from fastcloze.runtime.batching import Schedule
from fastcloze.tables.ragged import Strings, join, offsets_of, ranges

Run = Callable[[Schedule], Results]


@dataclass(frozen=True)
class Blanks:
    tokens: Tokens
    stand_ins: SpanTokens
    is_spaced: np.ndarray  # Whether a word in each has a space before it.


class Searcher(ABC):
    objective: Masked | Causal
    max_pieces: int  # Of a word.

    def __init__(self, encoder: Encoder, view: View) -> None:
        self.words = whole_words(encoder)

    def fill(self, contexts: Strings) -> tuple[Strings, Spans, np.ndarray]:
        """Put a stand-in word in each blank, as `Objective.fill` puts a target."""
        return self.objective.fill(contexts, self.objective.stand_ins(contexts))

    def blanks(self, found: Located, chosen: np.ndarray) -> Blanks:
        """Give some of the blanks. A written mask may have swallowed the space before it."""
        encoder, tokens = self.objective.encoder, found.tokens
        stand_ins, starts = found.span_tokens[chosen], found.spans.start[chosen]
        is_spaced = encoder.begins_with_a_space[tokens.ids[stand_ins.first]]
        is_spaced |= tokens.texts.has_at(starts - 1, b" ", starts) & (
            stand_ins.first > stand_ins.text_start
        )
        return Blanks(tokens, stand_ins, is_spaced | (not encoder.keeps_spaces))

    def notes(self, blanks: SpanTokens) -> np.ndarray | int:
        return 0

    @abstractmethod
    def first_schedule(self, search: WordSearch, blanks: Blanks) -> Schedule:
        """Read the model at each blank."""

    @abstractmethod
    def run(self, search: WordSearch, blanks: Blanks, first: Schedule, run: Run) -> Results:
        """Run the first schedule and any more that the search needs. Give the first's results."""

    def _first_targets(self, blanks: Blanks) -> np.ndarray:
        """A readout's target chooses the tokens that may come next."""
        return np.where(blanks.is_spaced, self.words.beginning, self.words.continuing)

    def _with_classes(self, schedule: Schedule) -> Schedule:
        buckets = [
            replace(b, token_classes=self.words.classes, next_masks=self.words.next_masks)
            for b in schedule.buckets
        ]
        return Schedule(buckets, schedule.order)


class MaskedSearcher(Searcher):
    """A masked model's words are the single tokens at the blank."""

    max_pieces = 1

    def __init__(self, encoder: Encoder, view: View) -> None:
        self.objective = Masked(encoder, view)
        super().__init__(encoder, view)

    def first_schedule(self, search: WordSearch, blanks: Blanks) -> Schedule:
        ids = blanks.tokens.ids.copy()
        ids[blanks.stand_ins.first] = self._first_targets(blanks)
        tokens = replace(blanks.tokens, ids=ids)
        readouts = self.objective.score(tokens, blanks.stand_ins, Outputs(log_prob=True, top_k=1))
        schedule = readouts.bucket()
        return self._with_classes(Schedule(schedule.buckets, schedule.order[readouts.at_blank]))

    def run(self, search: WordSearch, blanks: Blanks, first: Schedule, run: Run) -> Results:
        search.take_single_tokens(results := run(first))
        return results


class CausalSearcher(Searcher):
    """A causal model's words grow a token at a time, each prefix after its context."""

    objective: Causal

    def __init__(self, encoder: Encoder, view: View) -> None:
        self.objective = Causal(encoder, view)
        if not encoder.keeps_spaces:
            raise FastclozeError(
                "predict is for tokens that begin with a space, and this model's do not. Use score "
                f"with {option('target', False)} and {option('top_k')} for its most probable "
                "tokens."
            )
        super().__init__(encoder, view)
        self.max_pieces = min(MAX_PIECES, max(self.objective.capacity // 2, 1))
        self._context_tokens = self.objective.capacity - self.max_pieces

    def fill(self, contexts: Strings) -> tuple[Strings, Spans, np.ndarray]:
        """With no blank, a word follows after a space, unless a writer would have none there.

        In a script without spaces, nothing tells where a word ends.
        """
        rows = np.flatnonzero(~has_blank(contexts) & (contexts.ends > contexts.starts))
        runs_on = np.zeros(len(contexts), bool)
        runs_on[rows] = spacing.where_text_runs_on(contexts, contexts.ends[rows], None)
        contexts = join(contexts.to_arrow(), pc.if_else(runs_on, "___", "").cast(pa.large_string()))
        stand_ins = Strings.from_arrow(pa.repeat(self.objective.plain_word, len(contexts)))
        texts, spans, notes = self.objective.fill(contexts, stand_ins)

        rows = np.flatnonzero((spans.status == Status.OK) & (spans.start > texts.starts))
        is_unspaced = np.zeros(len(contexts), bool)
        is_unspaced[rows] = spacing.ends_in_unspaced_text(texts, spans.start[rows])
        notes |= Note.NO_SPACE_ADDED.where(runs_on)
        return texts, spans.flagged(is_unspaced, Status.NO_WORD_BOUNDARIES), notes

    def notes(self, blanks: SpanTokens) -> np.ndarray:
        return Note.WINDOWED.where(blanks.first - blanks.text_start > self._context_tokens)

    def first_schedule(self, search: WordSearch, blanks: Blanks) -> Schedule:
        return self._schedule(blanks, search.roots, self._first_targets(blanks))

    def run(self, search: WordSearch, blanks: Blanks, first: Schedule, run: Run) -> Results:
        def run_prefixes(prefixes: Prefixes, most_next: int | None) -> Results:
            targets = np.full(len(prefixes.context), self.words.continuing)
            return run(replace(self._schedule(blanks, prefixes, targets), most_next=most_next))

        search.search(results := run(first), run_prefixes)
        return results

    def _schedule(self, every: Blanks, prefixes: Prefixes, targets: np.ndarray) -> Schedule:
        """Put each prefix after its context, and read it at its last token."""
        tokens, blanks, start = (
            every.tokens,
            every.stand_ins[prefixes.context],
            self.objective.prefix,
        )
        n_context = np.minimum(blanks.first - blanks.text_start, self._context_tokens)
        lengths = len(start) + n_context + prefixes.n_pieces
        ids, firsts = np.empty(lengths.sum(), np.int32), offsets_of(lengths)[:-1]
        if start:
            ids[firsts] = start[0]
        context = tokens.ids[ranges(blanks.first - n_context, n_context)]
        ids[ranges(firsts + len(start), n_context)] = context
        pieces = prefixes.ids[np.arange(MAX_PIECES) < prefixes.n_pieces[:, None]]
        ids[ranges(firsts + len(start) + n_context, prefixes.n_pieces)] = pieces
        readouts = np.arange(len(lengths)), lengths - 1, targets
        return self._with_classes(pack_trees(ids, lengths, readouts, self.objective.encoder.sizes))


SEARCHERS: dict[str, Callable[[Encoder, View], Searcher]] = {
    "masked": MaskedSearcher,
    "causal": CausalSearcher,
}
