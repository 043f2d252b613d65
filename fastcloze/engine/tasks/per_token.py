"""A row for each token: of whole texts, or of the cells that `--by` joins into texts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import ScoreReadouts
from fastcloze.engine.tasks import regions
from fastcloze.engine.tasks.base import (
    Columns,
    OutputSlice,
    result_columns,
    some_texts_at_a_time,
    span_columns,
    vector_columns,
)
from fastcloze.engine.tasks.per_text import PerText
from fastcloze.engine.tasks.running_text import RunningText, cover
from fastcloze.engine.tasks.scoring import entropies, score_spans, surprisals
from fastcloze.errors import Option, refuse_beside
from fastcloze.models.batch import Outputs, Results
from fastcloze.ragged import Strings, expand, ranges
from fastcloze.tables.read.columns import text_column
from fastcloze.text.edits import Spans
from fastcloze.text.status import Status, flag
from fastcloze.text.tokens import Encoder, Tokens


@dataclass(frozen=True)
class PerToken(RunningText):
    unit = "tokens"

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
        return "words --by --per-token" if self.options.has_cells else "words --per-token"

    @property
    def hint(self) -> str:
        return regions.HINT if self.options.has_cells else PerText.hint

    def _of_each_token(self, encoder: Encoder) -> Outputs:
        """Return the outputs without top-k, since each token's own readout has its entropy."""
        return replace(self.outputs(encoder.sizes), top_k=0)

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        if self.options.has_cells:
            return self._of_cells(table, encoder)
        of_texts = partial(self._of_texts, encoder=encoder)
        return some_texts_at_a_time(table, self.options.text_column, encoder, of_texts)

    def _of_cells(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        """The tokens of a cell are scored as that cell is, so they add up to its score."""
        objective = objective_of(encoder, self.settings)
        texts, spans, seams, n_skipped, prefixes = self.regions.cells_of(table, objective)
        trimmed = pc.utf8_trim_whitespace(text_column(table, self.options.text_column).to_arrow())
        read = self.regions.read(given := Strings.from_arrow(trimmed))
        firsts, outputs = read.texts.trimmed()[0] + n_skipped, self._of_each_token(encoder)
        parts = self.read_targets(objective, texts, spans, outputs, 0, seams, prefixes)
        for some, targets, readouts in parts:
            is_ok = targets.status == Status.OK
            cell, step = expand(np.where(is_ok, targets.span_tokens.count, 1))
            status, notes, whole = targets.status[cell], targets.notes[cell], targets.spans[cell]
            token = np.where(is_ok[cell], targets.span_tokens.first[cell] + step, -1)
            edges = np.clip(_places(encoder, targets.tokens, token), whole.start, whole.end)
            start, end = (edges - whole.start + firsts[some][cell]) * is_ok[cell]
            places = read.back(Spans(some.start + cell, start, end, status))
            labels = _labels(encoder, targets.tokens, token, given, places)
            scored = np.flatnonzero(is_ok[cell])
            finish = partial(self._columns_of_tokens, encoder, readouts, scored, status, notes)
            output = OutputSlice(some.start + cell, readouts.bucket, finish, objective.notices)
            yield output.labelled(labels, slice(None))

    def _of_texts(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        objective = objective_of(encoder, self.settings)
        read = objective.spaced(objective.read(self.shown_texts(table)))
        given = text_column(table, self.options.text_column)
        prefixes = objective.keeping_spaces(objective.prefixes(table), given, read.texts)
        tokens, status = objective.whole_texts(read.texts, prefixes)
        counts = tokens.offsets[1:] - tokens.firsts
        status = flag(status, counts == 0, Status.UNKNOWN_TARGET)
        spans, _, status = cover(objective, tokens, status)

        # An output row for each token, and one for each text that cannot be scored.
        row, step = expand(np.where(status == Status.OK, counts, 1))
        status, is_token = status[row], status[row] == Status.OK
        token = np.where(is_token, tokens.firsts[row] + step, -1)
        ids = np.append(tokens.ids, 0)[token]
        start, end = np.maximum(
            _places(encoder, tokens, token) - tokens.shifts[row], read.texts.starts[row]
        )
        places = read.back(Spans(row, start, end, status))
        labels = _labels(encoder, tokens, token, given, places)

        scored = np.flatnonzero(is_token)
        scored = scored[np.searchsorted(token[scored], ranges(spans.first, spans.count))]
        status = flag(status, np.bincount(scored, minlength=len(row)) == 0, Status.NO_CONTEXT)
        status = flag(status, np.isin(ids, encoder.special.unscorable), Status.UNKNOWN_TARGET)
        notes = objective.context_notes(tokens, row, tokens.spans(row, token, np.ones_like(row)))

        outputs = self._of_each_token(encoder)
        done, n_scored, every = 0, 0, np.ones(len(spans.first), bool)
        for some, readouts in score_spans(objective, tokens, spans, every, outputs):
            slice_scored = scored[n_scored : (n_scored := n_scored + spans.count[some].sum())]
            rows = slice(done, scored[n_scored] if n_scored < len(scored) else len(row))
            finish = partial(
                self._columns_of_tokens,
                encoder,
                readouts,
                slice_scored - done,
                status[rows],
                notes[rows],
            )
            yield OutputSlice(row[rows], readouts.bucket, finish).labelled(labels, rows)
            done = rows.stop

    def _columns_of_tokens(
        self,
        encoder: Encoder,
        readouts: ScoreReadouts,
        scored: np.ndarray,
        status: np.ndarray,
        notes: np.ndarray,
        results: Results,
    ) -> Columns:
        """The first readouts are those of the `scored` rows, in order."""
        # An unknown token's score is dropped.
        was_run = np.flatnonzero(status[scored] == Status.OK)
        measures = self.measures(encoder.sizes)
        widths = self.outputs(encoder.sizes).vector_widths(1)
        bits = surprisals(results, measures, len(scored))
        if "entropy" in results:
            bits = {"surprisal_bits": bits["surprisal_bits"]} | entropies(results, measures) | bits
        bits = {name: each[was_run] for name, each in bits.items()}
        vectors = {name: results[name][readouts.own_tokens][was_run] for name in widths}
        values = {name: pa.array(each) for name, each in bits.items()} | vector_columns(vectors)
        return result_columns(status, notes, values, [*bits.values(), *vectors.values()])


def _places(encoder: Encoder, tokens: Tokens, token: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the end of each chosen token. The index -1 stands for none."""
    start, end = encoder.places(tokens)
    return np.append(start, 0)[token], np.append(end, 0)[token]


def _labels(
    encoder: Encoder, tokens: Tokens, token: np.ndarray, given: Strings, places: Spans
) -> Columns:
    """Return each token's index and text, and its offsets in the user's own text."""
    labels, ids = span_columns(given, places, "token_index"), np.append(tokens.ids, 0)[token]
    labels["token"] = pc.if_else(places.status == Status.OK, encoder.decode(ids), None)
    labels["token_id"] = pa.array(ids, pa.int32(), mask=places.status != Status.OK)
    return {name: labels[name] for name in ("token_index", "token", "token_id", "start", "end")}
