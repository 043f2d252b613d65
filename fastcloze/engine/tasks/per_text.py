"""Score every token of whole texts, and give each text's sum.

For a masked model the sum is the pseudo-log-likelihood (Salazar et al., 2020; Kauf and Ivanova,
2023).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from fastcloze.engine.objectives import OBJECTIVES, objective_of
from fastcloze.engine.objectives.base import ScoreReadouts
from fastcloze.engine.tasks.base import (
    Columns,
    OutputSlice,
    pooled,
    result_columns,
    some_texts_at_a_time,
    vector_columns,
)
from fastcloze.engine.tasks.running_text import Covering, RunningText, cover
from fastcloze.engine.tasks.scoring import Measures, score_spans, surprisals, total_columns
from fastcloze.errors import Option, refuse_beside
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import BITS_PER_NAT, Outputs, Results
from fastcloze.options import Pool
from fastcloze.ragged import Strings
from fastcloze.text.edits import Edited
from fastcloze.text.prefixes import Prefixes
from fastcloze.text.status import Note, Status, flag
from fastcloze.text.tokens import Encoder, Tokens


@dataclass(frozen=True)
class PerText(RunningText):
    command, unit = "words --per-text", "texts"
    hint = "A text needs no blank, and the model must know all of its characters."

    def __post_init__(self) -> None:
        self.refuse_options_of_words("per_text")
        refuse_beside(
            Option("per_text", True),
            by=self.options.by,
            one_text=self.options.one_text,
            per_token=self.options.per_token,
            renyi=self.options.renyi,
        )
        super().__post_init__()

    def left_out(self, names: list[str]) -> list[str]:
        return []

    def outputs(self, sizes: Sizes) -> Outputs:
        return replace(super().outputs(sizes), top_k=0)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        objective = objective_of(encoder, self.settings)

        def of_texts(rows: pa.Table) -> Iterator[OutputSlice]:
            return self.score_texts(self.shown_texts(rows).texts, objective.prefixes(rows), encoder)

        return some_texts_at_a_time(table, self.options.text_column, encoder, of_texts)

    def score_texts(
        self, given: Strings, prefixes: Prefixes, encoder: Encoder, faults: np.ndarray | None = None
    ) -> Iterator[OutputSlice]:
        """A long text may span several slices, and its row comes out with the last of them.

        `faults` are the statuses that the texts have already.
        """
        objective = objective_of(encoder, self.settings)
        texts = objective.spaced(objective.read(Edited(given))).texts
        prefixes = objective.keeping_spaces(prefixes, given, texts)
        tokens, status = objective.whole_texts(texts, prefixes)
        status = status if faults is None else np.where(faults, faults, status)
        status = flag(status, encoder.is_unscorable(tokens), Status.UNKNOWN_TARGET)
        spans, row, status = cover(objective, tokens, status)
        n_seen = tokens.offsets[1:] - tokens.firsts
        notes = Note.FIRST_TOKEN_UNSCORED.where(np.bincount(row, spans.count, len(texts)) < n_seen)
        spans, row, status = self.narrowed(encoder, tokens, (spans, row, status))
        np.bitwise_or.at(notes, row, objective.context_notes(tokens, row, spans))

        n_tokens = np.bincount(row, spans.count, len(texts)).astype(np.int32)
        kinds = OBJECTIVES if self.has_model_column else [encoder.objective]
        names = {OBJECTIVES[kind].total_name: kind == encoder.objective for kind in kinds}
        done, outputs, every = 0, self.outputs(encoder.sizes), np.ones(len(row), bool)
        totals = _Totals(
            outputs, self.measures(encoder.sizes), self.options.pool, status, n_tokens, notes, names
        )
        for some, readouts in score_spans(objective, tokens, spans, every, outputs):
            ended = np.arange(done, row[some.stop] if some.stop < len(row) else len(texts))
            finish = partial(totals.add, row[some], spans.count[some], readouts, ended)
            yield OutputSlice(ended, readouts.bucket, finish)
            done += len(ended)

    def narrowed(self, encoder: Encoder, tokens: Tokens, covering: Covering) -> Covering:
        """A subclass may leave some of the spans' tokens out of the sums."""
        return covering


@dataclass(frozen=True)
class _Totals:
    """The sums over each text's tokens. Slices come in order, so at most one text is under way."""

    outputs: Outputs
    measures: Measures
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
        row = np.repeat(row, count)
        by_token = {"row": row} | surprisals(results, self.measures, len(row))
        shares = 1 / self.n_tokens[row, None].astype(np.float32) if self.pool == "mean" else 1
        for name in (vector_names := self.outputs.vector_widths(1)):
            by_token[name] = results[name][readouts.own_tokens] * shares
        totals = self._of_ended(by_token, int((self.status[ended] == Status.OK).sum()))

        texts, bits = totals.pop("row"), totals["surprisal_bits"]
        values = total_columns(bits, readouts, results)  # A corrected text is one span.
        for name, is_ours in self.names.items():
            values[name] = pa.array(-bits / BITS_PER_NAT, mask=np.full(len(bits), not is_ours))
        values["n_pieces"] = pa.array(self.n_tokens[texts])
        values |= {name: pa.array(each) for name, each in totals.items() if each.ndim == 1}
        values |= vector_columns({name: totals[name] for name in vector_names})
        return result_columns(self.status[ended], self.notes[ended], values, [*totals.values()])

    def _of_ended(self, by_token: Results, n_ended: int) -> Results:
        """Sum each text's tokens. Return the first `n_ended` sums, and keep the unfinished one."""
        for name, earlier in self.under_way.items():
            by_token[name] = np.concatenate([earlier, by_token[name]])
        texts, firsts, counts = np.unique(by_token["row"], return_index=True, return_counts=True)
        totals = {}
        for name, each in by_token.items():
            if each.ndim > 1 and self.pool != "mean":
                totals[name] = pooled(each, counts, self.pool)
            else:
                totals[name] = texts if name == "row" else np.add.reduceat(each, firsts)
        self.under_way.update({name: each[n_ended:].copy() for name, each in totals.items()})
        return {name: each[:n_ended] for name, each in totals.items()}
