"""A row for each token: of whole texts, or of the cells that `--by` joins into texts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import Objective, ScoreReadouts
from fastcloze.engine.tasks import regions
from fastcloze.engine.tasks.base import (
    Columns,
    OutputSlice,
    result_columns,
    span_columns,
    vector_columns,
)
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.running_text import RunningText, cover
from fastcloze.engine.tasks.scoring import score_spans, surprisals
from fastcloze.errors import Option, refuse_beside
from fastcloze.models.batch import BITS_PER_NAT, Outputs, Results
from fastcloze.ragged import Strings, expand, ranges
from fastcloze.tables.read.columns import text_column
from fastcloze.text.blanks import Spans
from fastcloze.text.spans import at_every_space, text_status
from fastcloze.text.status import Status, flag, warnings_for
from fastcloze.text.tokens import Encoder, SpanTokens, Tokens


@dataclass(frozen=True)
class PerToken(RunningText):
    def __post_init__(self) -> None:
        self.refuse_options_of_words("per_token")
        refuse_beside(
            Option("per_token", True),
            correct_boundaries=self.options.correct_boundaries,
            pool=self.options.pool != "mean" and self.options.pool,
        )
        super().__post_init__()

    @property
    def command(self) -> str:
        return "words --by --per-token" if self.options.by else "words --per-token"

    @property
    def hint(self) -> str:
        return regions.HINT if self.options.by else PerText.hint

    def _of_each_token(self, encoder: Encoder) -> Outputs:
        """Return the outputs without top-k, since each token's own readout has its entropy."""
        return replace(self.outputs(encoder.sizes), top_k=0)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        return self._of_cells(table, encoder) if self.options.by else self._of_texts(table, encoder)

    def _of_cells(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        """The tokens of a cell are scored as that cell is, so they add up to its score."""
        objective = objective_of(encoder, self.settings)
        texts, spans, notes = self.regions.spans_of_cells(table, objective)
        outputs = self._of_each_token(encoder)
        for some, targets, readouts in self.read_targets(objective, texts, spans, notes, outputs):
            tokens, spans, is_ok = targets.tokens, targets.spans, targets.status == Status.OK
            cell, step = expand(np.where(is_ok, targets.span_tokens.count, 1))
            status, notes = targets.status[cell], targets.notes[cell]
            cells = tokens.texts.gather(spans.start, np.where(is_ok, spans.end, spans.start))
            token, shift = (
                targets.span_tokens.first[cell] + step,
                (cells.starts - spans.start)[cell],
            )
            labels = _labels(encoder, tokens, token, cells, cell, shift, status)
            scored = np.flatnonzero(is_ok[cell])
            finish = partial(_columns, outputs, readouts, scored, status, notes)
            notices = objective.notices + warnings_for(targets.notes[is_ok])
            output = OutputSlice(some.start + cell, readouts.bucket, finish, notices)
            yield output.labelled(labels, slice(None))

    def _of_texts(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        given, objective = (
            text_column(table, self.options.text_column),
            objective_of(encoder, self.settings),
        )
        texts, shift = objective.normalized(given)
        tokens = encoder.tokenize(texts)
        status = flag(text_status(texts), np.diff(tokens.offsets) == 0, Status.UNKNOWN_TARGET)
        spans, _, status = cover(objective, tokens, status)

        # An output row for each token, and one for each text that cannot be scored.
        row, step = expand(np.where(status == Status.OK, np.diff(tokens.offsets), 1))
        status, is_token = status[row], status[row] == Status.OK
        token = np.where(is_token, tokens.offsets[row] + step, len(tokens.ids))
        ids = np.append(tokens.ids, 0)[token]
        labels = _labels(encoder, tokens, token, given, row, shift[row], status)

        scored = np.flatnonzero(is_token)
        scored = scored[np.searchsorted(token[scored], ranges(spans.first, spans.count))]
        status = flag(status, np.bincount(scored, minlength=len(row)) == 0, Status.NO_CONTEXT)
        status = flag(status, np.isin(ids, encoder.special.unscorable), Status.UNKNOWN_TARGET)
        edges = objective.text_starts(tokens)[row], tokens.offsets[row + 1]
        notes = objective.context_notes(tokens, row, SpanTokens(token, np.ones_like(row), *edges))
        notes[is_token] |= _typo_notes(objective, tokens)[token[is_token]]
        notes[scored] |= np.repeat(objective.whole_text_notes(tokens, spans), spans.count)
        notices = warnings_for(notes[status == Status.OK])

        outputs = self._of_each_token(encoder)
        done, n_scored, every = 0, 0, np.ones(len(spans.first), bool)
        for some, readouts in score_spans(objective, tokens, spans, every, outputs):
            slice_scored = scored[n_scored : (n_scored := n_scored + spans.count[some].sum())]
            rows = slice(done, scored[n_scored] if n_scored < len(scored) else len(row))
            finish = partial(
                _columns, outputs, readouts, slice_scored - done, status[rows], notes[rows]
            )
            yield OutputSlice(row[rows], readouts.bucket, finish, notices).labelled(labels, rows)
            done = rows.stop


def _typo_notes(objective: Objective, tokens: Tokens) -> np.ndarray:
    """Return each token's typo notes, which are those of the word that it begins in."""
    words = at_every_space(tokens.texts)
    notes = np.append(objective.typo_notes(tokens.texts, words), np.int32(0))
    return notes[np.searchsorted(words.end, objective.encoder.places(tokens)[0], "right")]


def _columns(
    outputs: Outputs,
    readouts: ScoreReadouts,
    scored: np.ndarray,
    status: np.ndarray,
    notes: np.ndarray,
    results: Results,
) -> Columns:
    """The first readouts are those of the `scored` rows, in order."""
    was_run = np.flatnonzero(status[scored] == Status.OK)  # An unknown token's score is dropped.
    bits = surprisals(results, outputs, len(scored))
    if "entropy" in results:
        entropy = results["entropy"][: len(scored)].astype(np.float64) * BITS_PER_NAT + 0.0
        bits = {"surprisal_bits": bits["surprisal_bits"], "entropy_bits": entropy} | bits
    bits = {name: each[was_run] for name, each in bits.items()}
    vectors = {n: results[n][readouts.own_tokens][was_run] for n in outputs.vector_widths(1)}
    values = {name: pa.array(each) for name, each in bits.items()} | vector_columns(vectors)
    return result_columns(status, notes, values, [*bits.values(), *vectors.values()])


def _labels(
    encoder: Encoder,
    tokens: Tokens,
    token: np.ndarray,
    texts: Strings,
    row: np.ndarray,
    shift: np.ndarray,
    status: np.ndarray,
) -> Columns:
    """Return each token's index, text and offsets. `shift` maps its bytes into `texts`."""
    is_token = status == Status.OK
    token = np.where(is_token, token, len(tokens.ids))
    places = (np.append(place, 0)[token] + shift for place in encoder.places(tokens))
    start, end = (place.clip(texts.starts[row], texts.ends[row]) for place in places)
    labels = span_columns(texts, Spans(row, start, end, status), "token_index")
    labels["token"] = pc.if_else(is_token, encoder.decode(np.append(tokens.ids, 0)[token]), None)
    return {name: labels[name] for name in ("token_index", "token", "start", "end")}
