"""Score every token of whole texts, and give each text's sum.

For a masked model the sum is the pseudo-log-likelihood (Salazar et al., 2020; Kauf and Ivanova,
2023).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.spans import text_status
from fastcloze.engine.encode.status import Note, Status, flag, warnings_for
from fastcloze.engine.encode.tokens import Encoder, Tokens
from fastcloze.engine.objectives import OBJECTIVES, objective_of
from fastcloze.engine.objectives.base import ScoreReadouts
from fastcloze.engine.tasks.base import Columns, OutputSlice, pooled, result_columns, vector_columns
from fastcloze.engine.tasks.running_text import Covering, RunningText, cover, whole
from fastcloze.engine.tasks.scoring import BITS_PER_NAT, score_spans, surprisals
from fastcloze.errors import option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.options import Pool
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
        return replace(super().outputs(sizes), top_k=0)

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
        done, outputs, every = 0, self.outputs(encoder.sizes), np.ones(len(row), bool)
        totals = _Totals(outputs, self.pool, status, n_tokens, notes, names)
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
    """The sums over each text's tokens. Slices come in order, so at most one text is under way."""

    outputs: Outputs
    pool: Pool
    status: np.ndarray
    n_tokens: np.ndarray
    notes: np.ndarray
    names: dict[str, bool]  # The columns of log probabilities, and whether each is this model's.
    under_way: dict[str, np.ndarray] = field(default_factory=dict)  # With its `row`.

    def add(
        self,
        row: np.ndarray,
        count: np.ndarray,
        readouts: ScoreReadouts,
        ended: np.ndarray,
        results: Results,
    ) -> Columns:
        """Add some spans' tokens to their texts, and give the columns of the `ended` texts."""
        by_token = {"row": np.repeat(row, count)} | surprisals(results, self.outputs, count.sum())
        vector_names = list(self.outputs.vector_widths(1))
        shares = (
            1 / self.n_tokens[by_token["row"], None].astype(np.float32)
            if self.pool == "mean"
            else 1
        )
        by_token |= {name: results[name][readouts.own_tokens] * shares for name in vector_names}
        if self.under_way:
            by_token = {
                n: np.concatenate([self.under_way[n], each]) for n, each in by_token.items()
            }
        texts, firsts, counts = np.unique(
            by_token.pop("row"), return_index=True, return_counts=True
        )
        totals = {"row": texts}
        for name, each in by_token.items():
            is_picked = name in vector_names and self.pool != "mean"
            totals[name] = (
                pooled(each, counts, self.pool) if is_picked else np.add.reduceat(each, firsts)
            )
        n_ended = np.count_nonzero(self.status[ended] == Status.OK)
        self.under_way.update({name: each[n_ended:].copy() for name, each in totals.items()})
        totals = {name: each[:n_ended] for name, each in totals.items() if name != "row"}

        bits = totals["surprisal_bits"]
        values = {"surprisal_bits": pa.array(bits)}
        if readouts.correction:  # A causal model's text is then one span.
            corrected = bits - readouts.correction(results) * BITS_PER_NAT
            values["corrected_surprisal_bits"] = pa.array(corrected, mask=~np.isfinite(corrected))
        for name, is_ours in self.names.items():
            values[name] = pa.array(-bits / BITS_PER_NAT, mask=np.full(n_ended, not is_ours))
        values["n_pieces"] = pa.array(self.n_tokens[texts[:n_ended]])
        values |= {
            n: pa.array(each) for n, each in totals.items() if each.ndim == 1 and n not in values
        }
        values |= vector_columns({name: totals[name] for name in vector_names})
        return result_columns(self.status[ended], self.notes[ended], values, [*totals.values()])
