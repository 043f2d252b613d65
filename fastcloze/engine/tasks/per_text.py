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
from fastcloze.engine.encode.status import Note, Status, flag, verdict_columns, warnings_for
from fastcloze.engine.encode.tokens import Encoder, Tokens
from fastcloze.engine.objectives import OBJECTIVES, objective_of
from fastcloze.engine.objectives.base import ScoreReadouts
from fastcloze.engine.tasks.base import Columns, OutputSlice
from fastcloze.engine.tasks.running_text import Covering, RunningText, cover, whole
from fastcloze.engine.tasks.scoring import BITS_PER_NAT, score_spans
from fastcloze.errors import option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.tables.ragged import Strings
from fastcloze.tables.read.columns import text_column


@dataclass(frozen=True, kw_only=True)
class PerText(RunningText):
    command = "words --per-text"
    hint = "A text needs no blank, and the model must know all of its characters."

    def __post_init__(self) -> None:
        self.refuse_options_of_words("per_text")
        self.refuse(option("per_text", True), by=self.by, per_token=self.per_token)
        super().__post_init__()

    def unrepeated_columns(self, names: list[str]) -> list[str]:
        return []

    def outputs(self, sizes: Sizes) -> Outputs:
        return Outputs(log_prob=True, boundaries=self.correct_boundaries)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        return self.score_texts(text_column(table, self.text_column), encoder)

    def score_texts(
        self, given: Strings, encoder: Encoder, faults: np.ndarray | None = None
    ) -> Iterator[OutputSlice]:
        """A long text may span several slices, and its row comes out with the last of them.

        `faults` are the statuses that the texts have already.
        """
        objective = objective_of(encoder, self.view)
        texts, _ = objective.bare(given)
        tokens, status = encoder.tokenize(texts), text_status(texts)
        status = status if faults is None else np.where(faults, faults, status)
        status = flag(status, encoder.is_unscorable(tokens), Status.UNKNOWN_TARGET)
        spans, row, status = cover(objective, tokens, status)
        n_seen = tokens.offsets[1:] - objective.text_starts(tokens)
        notes = Note.FIRST_TOKEN_UNSCORED.where(np.bincount(row, spans.count, len(texts)) < n_seen)
        spans, row, status = self.narrowed(encoder, tokens, (spans, row, status))
        of_spans = objective.context_notes(tokens, row, spans)
        np.bitwise_or.at(notes, row, of_spans | objective.whole_text_notes(tokens, spans))
        notes |= objective.typo_notes(texts, whole(texts))
        notices = warnings_for(notes[status == Status.OK])

        n_tokens = np.bincount(row, spans.count, len(texts)).astype(np.int32)
        kinds = OBJECTIVES if self.among_models else [encoder.objective]
        names = {OBJECTIVES[kind].total_name: kind == encoder.objective for kind in kinds}
        totals = _Totals(np.zeros(len(texts)), status, n_tokens, notes, names)
        done, outputs, every = 0, self.outputs(encoder.sizes), np.ones(len(row), bool)
        for some, readouts in score_spans(objective, tokens, spans, every, outputs):
            ended = np.arange(done, row[some.stop] if some.stop < len(row) else len(texts))
            finish = partial(totals.add, row[some], spans.count[some], readouts, ended)
            yield OutputSlice(ended, readouts.bucket, finish, notices)
            done += len(ended)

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
        readouts: ScoreReadouts,
        ended: np.ndarray,
        results: Results,
    ) -> Columns:
        """Add some spans' scores to their texts, and give the columns of the `ended` texts."""
        log_probs = results["log_prob"][: count.sum()].astype(np.float64)
        np.add.at(self.log_probs, np.repeat(row, count), log_probs)
        nats = self.log_probs[ended]
        status = flag(self.status[ended], ~np.isfinite(nats), Status.NON_FINITE)
        is_null = status != Status.OK
        columns = verdict_columns(status, self.notes[ended])
        columns["surprisal_bits"] = pa.array(0.0 - nats * BITS_PER_NAT, mask=is_null)
        if readouts.correction:  # A causal model's text is one span.
            corrected = nats.copy()
            corrected[np.searchsorted(ended, row)] += readouts.correction(results)
            is_undefined = is_null | ~np.isfinite(corrected)
            bits = -corrected * BITS_PER_NAT
            columns["corrected_surprisal_bits"] = pa.array(bits, mask=is_undefined)
        columns |= {n: pa.array(nats, mask=is_null | (not own)) for n, own in self.names.items()}
        return columns | {"n_pieces": pa.array(self.n_tokens[ended], mask=is_null)}
