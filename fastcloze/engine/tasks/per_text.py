"""Score every token of whole texts, and give each text's sum.

For a masked model the sum is the pseudo-log-likelihood (Salazar et al., 2020; Kauf and Ivanova,
2023).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.spans import text_status
from fastcloze.engine.encode.status import Note, Status, all_ok, flag, verdict_columns
from fastcloze.engine.encode.tokens import Encoder, SpanTokens, Tokens
from fastcloze.engine.objectives import OBJECTIVES, objective_of
from fastcloze.engine.objectives.base import Objective, ScoreReadouts
from fastcloze.engine.options import WordsOptions
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task, slice_ranges
from fastcloze.engine.tasks.score import BITS_PER_NAT
from fastcloze.errors import option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.tables.ragged import Strings
from fastcloze.tables.read.columns import text_column

# The spans that cover the texts that can be scored, the text of each span, and each text's status.
Covering = tuple[SpanTokens, np.ndarray, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class WholeTexts(WordsOptions, Task):
    hint = "A text needs no blank, and the model must know all of its characters."

    def columns(self) -> dict[str, str]:
        return {self.text_column: option("text_column")}

    def outputs(self, sizes: Sizes) -> Outputs:
        return Outputs(log_prob=True, boundaries=self.correct_boundaries)


def spans_to_score(objective: Objective, tokens: Tokens, status: np.ndarray) -> Covering:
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
class PerText(WholeTexts):
    command = "words --per-text"

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        return self.score_texts(text_column(table, self.text_column), encoder)

    def score_texts(
        self, given: Strings, encoder: Encoder, faults: np.ndarray | None = None
    ) -> Iterator[OutputSlice]:
        """A long text may span several slices, and its row comes out with the last of them.

        `faults` are the statuses that the texts have already.
        """
        objective = objective_of(encoder, self)
        texts, _ = objective.bare(given)
        tokens = encoder.tokenize(texts)
        status = (
            text_status(texts) if faults is None else np.where(faults, faults, text_status(texts))
        )
        status = flag(status, encoder.is_unscorable(tokens), Status.UNKNOWN_TARGET)
        spans, row, status = spans_to_score(objective, tokens, status)
        n_seen = tokens.offsets[1:] - objective.text_starts(tokens)
        notes = Note.FIRST_TOKEN_UNSCORED.where(np.bincount(row, spans.count, len(texts)) < n_seen)
        spans, row, status = self.narrowed(encoder, tokens, (spans, row, status))
        n_tokens = np.bincount(row, spans.count, len(texts)).astype(np.int32)
        notes |= Note.WINDOWED.where(np.bincount(row, objective.is_windowed(spans), len(texts)) > 0)
        kinds = OBJECTIVES.values() if self.among_models else [type(objective)]
        names = {kind.total_name: isinstance(objective, kind) for kind in kinds}
        totals = _Totals(np.zeros(len(texts)), status, n_tokens, notes, names)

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
    names: dict[str, bool]  # The columns of log probabilities, and whether each is this model's.

    def add(
        self,
        row: np.ndarray,
        count: np.ndarray,
        passes: ScoreReadouts,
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
        columns |= {n: pa.array(nats, mask=is_null | (not own)) for n, own in self.names.items()}
        return columns | {"n_pieces": pa.array(self.n_tokens[whole], mask=is_null)}
