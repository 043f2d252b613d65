"""The most probable whole words for a context's blank. docs/predict.md defines them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.encode.prefix_trees import pack_trees
from fastcloze.engine.encode.status import Note, Status, flag, verdict_columns, warnings_for
from fastcloze.engine.encode.templates import context_columns, contexts_of, require_one_context
from fastcloze.engine.encode.tokens import Encoder, SpanTokens, Tokens
from fastcloze.engine.encode.whole_words import whole_words
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import Objective
from fastcloze.engine.objectives.causal import Causal
from fastcloze.engine.options import PredictOptions, ScoringOptions
from fastcloze.engine.tasks import word_search
from fastcloze.engine.tasks.base import SLICE_BYTES, Columns, OutputSlice, Task
from fastcloze.engine.tasks.score import BITS_PER_NAT, stand_in
from fastcloze.engine.tasks.word_search import MAX_PIECES, Prefixes, WordSearch
from fastcloze.errors import FastclozeError, option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.runtime.batching import Schedule
from fastcloze.tables.ragged import Strings, expand, offsets_of, ranges, split_by_cost

MAX_WORDS = 1000
_BLANK = r"(___|\[MASK\]|<mask>)"
# After these a word has no space before it. Anywhere else, a missing space is taken for a slip.
_UNSPACED_BLANK = r"""(^|[\n"“„‘'(\[{«¿¡/—–-]|\|>|^\s*(<s>|\[CLS\]))""" + _BLANK
_OPENING_END = r"""((?:^|\s)["']|[“„‘(\[{«¿¡/—–-])$"""  # With no blank, it ends in such a sign.
_BYTES_PER_TOKEN = 48  # While a prefix is packed, and while a next token is weighed.


@dataclass(frozen=True, kw_only=True)
class Predict(PredictOptions, Task):
    command, has_ranked_rows = "predict", True
    hint = "A context needs one blank: [MASK], <mask> or at least three underscores."

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_context(self.context_column, self.context_template)
        if not 1 <= (self.top_k or 0) <= MAX_WORDS:
            raise FastclozeError(f"{option('top_k')} is from 1 to {MAX_WORDS:,} words.")

    def columns(self) -> dict[str, str]:
        return context_columns(self.context_column, self.context_template)

    def examples(self, table: pa.Table) -> dict[str, Strings]:
        return {"text": contexts_of(table, self.context_column, self.context_template)}

    def outputs(self, sizes: Sizes) -> Outputs:
        n_next = min(word_search.n_next_tokens(self.top_k), sizes.vocabulary)
        return Outputs(log_prob=True, boundaries=True, n_next=n_next)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        options = ScoringOptions(bos=self.bos, leading_space=self.leading_space, window=self.window)
        objective, contexts = objective_of(encoder, options), self.examples(table)["text"]
        if isinstance(objective, Causal) and not encoder.keeps_spaces:
            raise FastclozeError(
                "predict is for tokens that begin with a space, and this model's do not. Use "
                f"score with {option('target', False)} and {option('top_k')} for its most probable "
                "tokens."
            )
        if isinstance(objective, Causal):
            given, has_blank = (
                contexts.to_arrow(),
                pc.match_substring_regex(contexts.to_arrow(), _BLANK),
            )
            opened = pc.replace_substring_regex(given, _OPENING_END, r"\1___")
            contexts = Strings.from_arrow(pc.if_else(has_blank, given, opened))
        is_unspaced = pc.match_substring_regex(contexts.to_arrow(), _UNSPACED_BLANK)
        stand_ins = pc.if_else(is_unspaced, word := stand_in(encoder), f" {word}")
        texts, spans, notes = objective.fill(contexts, Strings.from_arrow(stand_ins))
        found = objective.locate(texts, spans)
        located = found.span_tokens
        status = np.where(found.status == Status.OK, objective.score_status(located), found.status)
        notes = notes | found.notes | objective.score_notes(found)
        length = located.first - located.text_start
        if isinstance(objective, Causal):
            notes |= Note.WINDOWED.where(length > _context_room(objective))

        width = np.minimum(length, encoder.capacity) + self.outputs(encoder.sizes).n_next
        costs = _BYTES_PER_TOKEN * word_search.n_prefixes_per_round(self.top_k) * width
        for some in split_by_cost(costs, SLICE_BYTES):
            is_ok = status[some] == Status.OK
            search = _Search(objective, found.tokens, located[some][is_ok], self.top_k)
            row, _ = expand(np.where(is_ok, self.top_k, 1))
            finish = partial(search.columns, status[some], notes[some], row)
            notices = warnings_for(notes[some][is_ok]) + _curly_apostrophes(contexts, encoder)
            yield OutputSlice(some.start + row, search.first_plan, finish, notices, search.run)


def _curly_apostrophes(contexts: Strings, encoder: Encoder) -> tuple[str, ...]:
    curly = "’".encode()
    if (
        encoder.objective != "causal"
        or not len(contexts.find(curly))
        or curly in encoder.token_texts
    ):
        return ()
    return (
        "Some contexts have a curly apostrophe, which this model spells in parts of a character. "
        "It ends a word, so you may get didn for didn’t. Write straight apostrophes instead.",
    )


def _max_pieces(objective: Causal) -> int:
    return min(MAX_PIECES, max(objective.capacity // 2, 1))


def _context_room(objective: Causal) -> int:
    return objective.capacity - _max_pieces(objective)


class _Search:
    """Turns the prefixes of a `WordSearch` into sequences, and its words into columns."""

    def __init__(
        self, objective: Objective, tokens: Tokens, blanks: SpanTokens, top_k: int
    ) -> None:
        self._objective, self._tokens, self._blanks = objective, tokens, blanks
        self._words, count = whole_words(objective.encoder), len(blanks.first)
        max_pieces = _max_pieces(objective) if isinstance(objective, Causal) else 1
        self._search = WordSearch(self._words, count, top_k, max_pieces)

    def first_plan(self) -> Schedule:
        """The target is the stand-in's first token, so the next tokens will be spaced as it is."""
        objective, blanks = self._objective, self._blanks
        if isinstance(objective, Causal):
            return self._plan(objective, self._search.roots, self._tokens.ids[blanks.first])
        passes = objective.score(self._tokens, blanks, Outputs(log_prob=True, top_k=1))
        plan = passes.bucket()
        return self._with_classes(Schedule(plan.buckets, plan.order[passes.at_blank]))

    def run(self, plan: Schedule, run: Callable[[Schedule], Results]) -> Results:
        objective, first = self._objective, run(plan)
        if not isinstance(objective, Causal):
            self._search.take_single_tokens(first)
            return first

        def run_prefixes(prefixes: Prefixes) -> Results:
            targets = np.full(len(prefixes.context), self._words.continuing)
            return run(self._plan(objective, prefixes, targets))

        self._search.search(first, run_prefixes)
        return first

    def _plan(self, objective: Causal, prefixes: Prefixes, targets: np.ndarray) -> Schedule:
        """Each prefix follows its context, and is read at its last token."""
        blanks, n_lead = self._blanks[prefixes.context], len(objective.lead)
        n_context = np.minimum(blanks.first - blanks.text_start, _context_room(objective))
        lengths = n_lead + n_context + prefixes.n_pieces
        ids, starts = np.empty(lengths.sum(), np.int32), offsets_of(lengths)[:-1]
        ids[ranges(starts, np.full_like(starts, n_lead))] = objective.lead[0] if n_lead else 0
        context = self._tokens.ids[ranges(blanks.first - n_context, n_context)]
        ids[ranges(starts + n_lead, n_context)] = context
        own = prefixes.ids[np.arange(MAX_PIECES) < prefixes.n_pieces[:, None]]
        ids[ranges(starts + n_lead + n_context, prefixes.n_pieces)] = own
        readouts = np.arange(len(lengths)), lengths - 1, targets
        return self._with_classes(pack_trees(ids, lengths, readouts, objective.encoder.sizes))

    def _with_classes(self, plan: Schedule) -> Schedule:
        return Schedule(
            [replace(b, token_classes=self._words.classes) for b in plan.buckets], plan.order
        )

    def columns(
        self, status: np.ndarray, notes: np.ndarray, row: np.ndarray, _: Results
    ) -> Columns:
        """A context that has fewer than K words keeps its further rows, with nulls."""
        search, searched = self._search, np.flatnonzero(status == Status.OK)
        status, notes = status.copy(), notes.copy()
        status[searched] = flag(status[searched], search.is_broken, Status.NON_FINITE)
        notes[searched] |= Note.SEARCH_CUT_SHORT.where(search.is_cut_short)
        found, place = search.found.ranked()
        index = np.full(len(row), -1)
        index[np.searchsorted(row, searched[found.context]) + place] = np.arange(len(place))
        taken = pa.array(index, mask=(index < 0) | (status[row] != Status.OK))
        values = {
            "rank": pa.array(place + 1, pa.int32()),
            "word": pa.array(search.spelled(found), pa.string()),
            "probability": pa.array(np.exp(found.log_prob)),
            "surprisal_bits": pa.array(0.0 - found.log_prob * BITS_PER_NAT),
            "n_pieces": pa.array(found.n_pieces, pa.int32()),
        }
        return verdict_columns(status[row], notes[row]) | {
            n: v.take(taken) for n, v in values.items()
        }
