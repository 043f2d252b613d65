"""Turn the prefixes of a `WordSearch` into a model's sequences. Each kind of model has its way."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from fastcloze.engine.encode.prefix_trees import pack_trees
from fastcloze.engine.encode.status import Note
from fastcloze.engine.encode.tokens import Encoder, SpanTokens, Tokens
from fastcloze.engine.encode.whole_words import whole_words
from fastcloze.engine.objectives.causal import Causal
from fastcloze.engine.objectives.masked import Masked
from fastcloze.engine.objectives.view import View
from fastcloze.engine.tasks.word_search import MAX_PIECES, Prefixes, WordSearch
from fastcloze.errors import FastclozeError, option
from fastcloze.models.batch import Outputs, Results
from fastcloze.runtime.batching import Schedule
from fastcloze.tables.ragged import Strings, offsets_of, ranges

Run = Callable[[Schedule], Results]

BLANK = r"(___|\[MASK\]|<mask>)"
_OPENING_END = r"""((?:^|\s)["']|[“„‘(\[{«¿¡/—–-])$"""  # With no blank, it ends in such a sign.


class Searcher(ABC):
    objective: Masked | Causal
    max_pieces: int  # Of a word.

    def __init__(self, encoder: Encoder, view: View) -> None:
        self.words = whole_words(encoder)

    def with_blanks(self, contexts: Strings) -> Strings:
        return contexts

    def notes(self, blanks: SpanTokens) -> np.ndarray | int:
        return 0

    def notices(self, contexts: Strings) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def first_schedule(self, search: WordSearch, tokens: Tokens, blanks: SpanTokens) -> Schedule:
        """Read each blank. The target is the stand-in's first token, whose spacing the words
        share."""

    @abstractmethod
    def run(
        self, search: WordSearch, tokens: Tokens, blanks: SpanTokens, first: Schedule, run: Run
    ) -> Results:
        """Run the first schedule and any more that the search needs. Give the first's results."""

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

    def first_schedule(self, search: WordSearch, tokens: Tokens, blanks: SpanTokens) -> Schedule:
        readouts = self.objective.score(tokens, blanks, Outputs(log_prob=True, top_k=1))
        schedule = readouts.bucket()
        return self._with_classes(Schedule(schedule.buckets, schedule.order[readouts.at_blank]))

    def run(
        self, search: WordSearch, tokens: Tokens, blanks: SpanTokens, first: Schedule, run: Run
    ) -> Results:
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

    def with_blanks(self, contexts: Strings) -> Strings:
        given = contexts.to_arrow()
        opened = pc.replace_substring_regex(given, _OPENING_END, r"\1___")
        return Strings.from_arrow(pc.if_else(pc.match_substring_regex(given, BLANK), given, opened))

    def notes(self, blanks: SpanTokens) -> np.ndarray:
        return Note.WINDOWED.where(blanks.first - blanks.text_start > self._context_tokens)

    def notices(self, contexts: Strings) -> tuple[str, ...]:
        curly = "’".encode()
        if not len(contexts.find(curly)) or curly in self.objective.encoder.token_texts:
            return ()
        return (
            "Some contexts have a curly apostrophe, which this model spells in parts of a "
            "character. It ends a word, so you may get didn for didn’t. Write straight apostrophes "
            "instead.",
        )

    def first_schedule(self, search: WordSearch, tokens: Tokens, blanks: SpanTokens) -> Schedule:
        return self._schedule(tokens, blanks, search.roots, tokens.ids[blanks.first])

    def run(
        self, search: WordSearch, tokens: Tokens, blanks: SpanTokens, first: Schedule, run: Run
    ) -> Results:
        def run_prefixes(prefixes: Prefixes) -> Results:
            targets = np.full(len(prefixes.context), self.words.continuing)
            return run(self._schedule(tokens, blanks, prefixes, targets))

        search.search(results := run(first), run_prefixes)
        return results

    def _schedule(
        self, tokens: Tokens, blanks: SpanTokens, prefixes: Prefixes, targets: np.ndarray
    ) -> Schedule:
        """Put each prefix after its context, and read it at its last token."""
        blanks, start = blanks[prefixes.context], self.objective.prefix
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
