"""A row for each token: of whole texts, or of the cells that `--by` joins into texts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.spans import failed, text_status
from fastcloze.engine.encode.status import Note, Status, flag, verdict_columns
from fastcloze.engine.encode.tokens import Encoder, SpanTokens, Tokens
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import Located, ScoreReadouts
from fastcloze.engine.options import WordsOptions
from fastcloze.engine.tasks.base import Columns, OutputSlice, Task, slice_ranges, span_columns
from fastcloze.engine.tasks.per_text import WholeTexts, spans_to_score
from fastcloze.engine.tasks.regions import Regions
from fastcloze.engine.tasks.score import BITS_PER_NAT
from fastcloze.errors import log, option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.tables.footer import Footer
from fastcloze.tables.ragged import Strings, expand, ranges
from fastcloze.tables.read.columns import text_column


@dataclass(frozen=True, kw_only=True)
class _WithEntropy(WordsOptions, Task):
    def outputs(self, sizes: Sizes) -> Outputs:
        return Outputs(log_prob=True, top_k=0 if self.surprisal_only else 1)

    def options(self) -> dict[str, object]:
        """Version 0.1 gave no entropy, and stored `surprisal_only` as false all the same."""
        return super().options() | {"surprisal_only": False, "entropy": not self.surprisal_only}

    def as_begun(self, stored: Footer) -> Self:
        lacks_entropy = stored["command"] == self.command and not stored["options"].get("entropy")
        if self.surprisal_only or self.among_models or not lacks_entropy:
            return self
        log.warning(
            f"This run was begun without entropy_bits. Add {option('overwrite', True)} to have "
            "that column."
        )
        return replace(self, surprisal_only=True)


@dataclass(frozen=True, kw_only=True)
class PerToken(_WithEntropy, WholeTexts):
    command = "words --per-token"

    def unrepeated_columns(self, names: list[str]) -> list[str]:
        return [self.text_column]

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        given, objective = text_column(table, self.text_column), objective_of(encoder, self)
        texts, shift = objective.bare(given)
        tokens = encoder.tokenize(texts)
        status = flag(text_status(texts), np.diff(tokens.offsets) == 0, Status.UNKNOWN_TARGET)
        spans, _, status = spans_to_score(objective, tokens, status)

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
            passes = objective.score(tokens, spans[some], Outputs(log_prob=True))
            yield OutputSlice(row[rows], passes.bucket, finish).labelled(labels, rows)
            done = rows.stop


def _token_columns(
    scored: np.ndarray, status: np.ndarray, notes: np.ndarray, results: Results
) -> Columns:
    """The first readouts are those of the `scored` rows, in order."""
    values = {"surprisal_bits": -results["log_prob"]}
    values |= {"entropy_bits": results["entropy"]} if "entropy" in results else {}
    bits = np.zeros((len(values), len(status)))
    bits[:, scored] += np.array(list(values.values()), float)[:, : len(scored)] * BITS_PER_NAT
    status = flag(status, ~np.isfinite(bits.sum(axis=0)), Status.NON_FINITE)
    columns = (pa.array(column, mask=status != Status.OK) for column in bits)
    return verdict_columns(status, notes) | dict(zip(values, columns, strict=True))


@dataclass(frozen=True, kw_only=True)
class RegionTokens(_WithEntropy, Regions):
    """The tokens of a cell are scored as that cell is, so they add up to its score."""

    command = "words --by --per-token"

    def output_slice(
        self, encoder: Encoder, found: Located, some: slice, passes: ScoreReadouts
    ) -> OutputSlice:
        spans, located, is_ok = found.spans[some], found.span_tokens[some], found.status[some] == 0
        cell, step = expand(np.where(is_ok, located.count, 1))
        status, is_token = found.status[some][cell], is_ok[cell]
        cells = found.tokens.texts.gather(spans.start, np.where(is_ok, spans.end, spans.start))
        token, shift = located.first[cell] + step, (cells.starts - spans.start)[cell]
        labels = _labels(encoder, found.tokens, token, cells, cell, shift, status)
        finish = partial(_token_columns, np.flatnonzero(is_token), status, found.notes[some][cell])
        return OutputSlice(some.start + cell, passes.bucket, finish).labelled(labels, slice(None))


def _labels(
    encoder: Encoder,
    tokens: Tokens,
    token: np.ndarray,
    texts: Strings,
    row: np.ndarray,
    shift: np.ndarray,
    status: np.ndarray,
) -> Columns:
    """Spell each token, and place it in its `row` of `texts`, which is `shift` bytes on."""
    is_token = status == Status.OK
    token = np.where(is_token, token, len(tokens.ids))
    places = (np.append(place, 0)[token] + shift for place in encoder.places(tokens))
    start, end = (place.clip(texts.starts[row], texts.ends[row]) for place in places)
    found = span_columns(texts, Spans(row, start, end, status), "token_index")
    spelled = encoder.decode(np.append(tokens.ids, 0)[token])
    found["token"] = spelled.take(pa.array(np.arange(len(token)), mask=~is_token))
    return {name: found[name] for name in ("token_index", "token", "start", "end")}
