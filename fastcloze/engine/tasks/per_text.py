"""Score every token of whole texts, and give either each text's sum or a row for each token.

For a masked model the sum is the pseudo-log-likelihood (Salazar et al., 2020; Kauf and Ivanova,
2023).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.spans import failed, text_status
from fastcloze.engine.encode.status import Note, Status, all_ok, flag, verdict_columns
from fastcloze.engine.encode.tokens import Encoder, SpanTokens, Tokens
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import Objective, ScorePasses
from fastcloze.engine.options import WordsOptions
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task, slice_ranges, span_columns
from fastcloze.engine.tasks.score import BITS_PER_NAT
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.tables.ragged import Strings, expand, ranges
from fastcloze.tables.read.columns import text_column

# The spans that cover the texts that can be scored, the text of each span, and each text's status.
Covering = tuple[SpanTokens, np.ndarray, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class _WholeTexts(WordsOptions, Task):
    cure = "A text needs no blank, and the model must know all of its characters."

    def columns(self) -> dict[str, str]:
        return {self.text_column: "--text-column"}

    def outputs(self, sizes: Sizes) -> Outputs:
        return Outputs(log_prob=True, boundaries=self.correct_boundaries)


def _spans_to_score(objective: Objective, tokens: Tokens, status: np.ndarray) -> Covering:
    first = np.flatnonzero(objective.word_tokens(tokens))
    row = np.searchsorted(tokens.offsets, first, "right") - 1
    text_start, text_end = objective.text_starts(tokens)[row], tokens.offsets[row + 1]
    count = np.minimum(np.append(first[1:], len(tokens.ids)), text_end) - first
    spans = SpanTokens(first, count, text_start, text_end)
    worst = all_ok(len(status))
    np.maximum.at(worst, row, objective.score_status(spans))
    status = np.where(status == Status.OK, worst, status)
    status = flag(status, np.bincount(row, minlength=len(status)) == 0, Status.NO_CONTEXT)
    is_ok = status[row] == Status.OK
    return spans[is_ok], row[is_ok], status


@dataclass(frozen=True, kw_only=True)
class PerText(_WholeTexts):
    command = "words --per-text"

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        return self.score_texts(text_column(table, self.text_column), encoder)

    def score_texts(self, given: Strings, encoder: Encoder) -> Iterator[OutputSlice]:
        """A long text may span several slices, and its row comes out with the last of them."""
        objective = objective_of(encoder, self)
        texts = Strings.from_arrow(given.between(*objective.without_markers(given)))
        tokens = encoder.tokenize(texts)
        status = flag(text_status(texts), encoder.is_unscorable(tokens), Status.UNKNOWN_TARGET)
        spans, row, status = _spans_to_score(objective, tokens, status)
        n_seen = tokens.offsets[1:] - objective.text_starts(tokens)
        notes = Note.FIRST_TOKEN_UNSCORED.where(np.bincount(row, spans.count, len(texts)) < n_seen)
        spans, row, status = self.narrowed(encoder, tokens, (spans, row, status))
        n_tokens = np.bincount(row, spans.count, len(texts)).astype(np.int32)
        notes |= Note.WINDOWED.where(np.bincount(row, objective.is_windowed(spans), len(texts)) > 0)
        totals = _Totals(np.zeros(len(texts)), status, n_tokens, notes, objective.total_name)

        done, outputs = 0, self.outputs(encoder.sizes)
        for some in slice_ranges(*objective.cost(spans), outputs, encoder.sizes):
            whole = np.arange(done, row[some.stop] if some.stop < len(row) else len(texts))
            passes = objective.score(tokens, spans[some], outputs)
            finish = partial(totals.add, row[some], spans.count[some], passes, whole)
            yield OutputSlice(whole, passes.bucket, finish)
            done += len(whole)

    def narrowed(self, encoder: Encoder, tokens: Tokens, covering: Covering) -> Covering:
        """A subclass may leave some of the spans' tokens out of the sums."""
        return covering


@dataclass(frozen=True)
class _Totals:
    log_probs: np.ndarray
    status: np.ndarray
    n_tokens: np.ndarray
    notes: np.ndarray
    name: str

    def add(
        self,
        row: np.ndarray,
        count: np.ndarray,
        passes: ScorePasses,
        whole: np.ndarray,
        results: Results,
    ) -> Columns:
        """Add some spans' scores to their texts, and give the columns of the `whole` texts."""
        log_probs = results["log_prob"][: count.sum()].astype(np.float64)
        np.add.at(self.log_probs, np.repeat(row, count), log_probs)
        nats = self.log_probs[whole]
        status = flag(self.status[whole], ~np.isfinite(nats), Status.NON_FINITE)
        is_null = status != Status.OK
        columns = verdict_columns(status, self.notes[whole])
        columns["surprisal_bits"] = pa.array(0.0 - nats * BITS_PER_NAT, mask=is_null)
        if passes.correction:  # A causal model's text is one span.
            corrected = nats.copy()
            corrected[np.searchsorted(whole, row)] += passes.correction(results)
            is_undefined = is_null | ~np.isfinite(corrected)
            bits = -corrected * BITS_PER_NAT
            columns["corrected_surprisal_bits"] = pa.array(bits, mask=is_undefined)
        return columns | {
            self.name: pa.array(nats, mask=is_null),
            "n_pieces": pa.array(self.n_tokens[whole], mask=is_null),
        }


@dataclass(frozen=True, kw_only=True)
class PerToken(_WholeTexts):
    command = "words --per-token"

    def unrepeated_columns(self, names: list[str]) -> list[str]:
        return [self.text_column]

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        given, objective = text_column(table, self.text_column), objective_of(encoder, self)
        starts, ends = objective.without_markers(given)
        texts = Strings.from_arrow(given.between(starts, ends))
        tokens = encoder.tokenize(texts)
        status = flag(text_status(texts), np.diff(tokens.offsets) == 0, Status.UNKNOWN_TARGET)
        spans, _, status = _spans_to_score(objective, tokens, status)

        # An output row for each token, and one for each text that cannot be scored.
        row, step = expand(np.where(status == Status.OK, np.diff(tokens.offsets), 1))
        status, is_token = status[row], status[row] == Status.OK
        token = np.where(is_token, tokens.offsets[row] + step, len(tokens.ids))
        ids, shift = np.append(tokens.ids, 0)[token], (starts - texts.starts)[row] * is_token
        start, end = (np.append(place, 0)[token] + shift for place in encoder.places(tokens))
        labels = span_columns(given, Spans(row, start, end, status), "token_index")
        spelled = encoder.spell(ids).take(pa.array(np.arange(len(ids)), mask=~is_token))
        labels = {"token_index": labels["token_index"], "token": spelled} | labels
        del labels["word"]

        scored = np.flatnonzero(is_token)
        scored = scored[np.searchsorted(token[scored], ranges(spans.first, spans.count))]
        status = flag(status, np.bincount(scored, minlength=len(row)) == 0, Status.NO_CONTEXT)
        status = flag(status, np.isin(ids, encoder.special.unscorable), Status.UNKNOWN_TARGET)
        alone = SpanTokens(
            token, np.ones_like(row), objective.text_starts(tokens)[row], tokens.offsets[row + 1]
        )
        is_unknown = encoder.has_unknown_context(
            tokens, failed(row, Status.OK), alone, objective.seen_to(alone)
        )
        notes = Note.WINDOWED.where(objective.is_windowed(alone))
        notes |= Note.UNKNOWN_CONTEXT.where(is_unknown)

        outputs, done, n_scored = self.outputs(encoder.sizes), 0, 0
        for some in slice_ranges(*objective.cost(spans), outputs, encoder.sizes):
            own = scored[n_scored : (n_scored := n_scored + spans.count[some].sum())]
            rows = slice(done, scored[n_scored] if n_scored < len(scored) else len(row))
            finish = partial(_token_columns, own - done, status[rows], notes[rows])
            passes = objective.score(tokens, spans[some], outputs)
            yield OutputSlice(row[rows], passes.bucket, finish).labelled(labels, rows)
            done = rows.stop


def _token_columns(
    scored: np.ndarray, status: np.ndarray, notes: np.ndarray, results: Results
) -> Columns:
    bits = np.zeros(len(status))
    bits[scored] -= results["log_prob"].astype(np.float64) * BITS_PER_NAT
    status = flag(status, ~np.isfinite(bits), Status.NON_FINITE)
    return verdict_columns(status, notes) | {"surprisal_bits": pa.array(bits, mask=status > 0)}
