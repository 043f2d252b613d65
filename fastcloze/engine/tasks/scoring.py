"""Score spans of texts. `score`, `words` and the studies differ only in where the spans are, and in
how they add up the tokens' log probabilities."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.contexts import limited_contexts, uncounted_notes
from fastcloze.engine.encode.status import Note, Status, flag, warnings_for
from fastcloze.engine.encode.tokens import Encoder, SpanTokens, Tokens
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import Located, Objective, ScoreReadouts, View
from fastcloze.engine.options import ScoringOptions, parse_layers
from fastcloze.engine.tasks.base import (
    Columns,
    OutputSlice,
    Task,
    pooled,
    result_columns,
    slice_ranges,
    vector_columns,
)
from fastcloze.errors import FastclozeError, option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.tables.ragged import Strings, offsets_of

BITS_PER_NAT = 1 / math.log(2)


def score_spans(
    objective: Objective, tokens: Tokens, spans: SpanTokens, is_ok: np.ndarray, outputs: Outputs
) -> Iterator[tuple[slice, ScoreReadouts]]:
    """Cut the spans into slices that fit in memory, and give the readouts of those that are ok."""
    n_readouts, n_tokens = (cost * is_ok for cost in objective.cost(spans))
    for some in slice_ranges(n_readouts, n_tokens, outputs, objective.encoder):
        yield some, objective.score(tokens, spans[some][is_ok[some]], outputs)


def surprisals(results: Results, outputs: Outputs, n_tokens: int) -> dict[str, np.ndarray]:
    """Give each scored token's `surprisal_bits`, and the same for each layer of the logit lens."""
    log_probs = {"surprisal_bits": results["log_prob"]}
    for at, layer in enumerate(outputs.lens):
        log_probs[f"surprisal_bits_layer_{layer}"] = results["lens"][:, at]
    return {n: 0.0 - p[:n_tokens].astype(np.float64) * BITS_PER_NAT for n, p in log_probs.items()}


def total_columns(bits: np.ndarray, readouts: ScoreReadouts, results: Results) -> Columns:
    """Give the spans' `surprisal_bits`, and any `corrected_surprisal_bits`."""
    columns = {"surprisal_bits": pa.array(bits)}
    if readouts.correction:
        corrected = bits - readouts.correction(results) * BITS_PER_NAT
        columns["corrected_surprisal_bits"] = pa.array(corrected, mask=~np.isfinite(corrected))
    return columns


@dataclass(frozen=True, kw_only=True)
class Scoring(ScoringOptions, Task):
    """A task whose spans are targets, each of which gets a row."""

    may_window: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k and self.surprisal_only:
            skips = f"{option('surprisal_only', True)} skips what {option('top_k')} asks for"
            raise FastclozeError(f"{skips}. Drop one of them.")
        if self.context_words:
            self.refuse(option("context_words"), segments=self.segments)

    @property
    def view(self) -> View:
        return View(
            multi_piece=self.multi_piece,
            segments=self.segments,
            correct_boundaries=self.correct_boundaries,
            bos=self.bos,
            leading_space=self.leading_space,
            window=self.window,
            reads_own_vectors=self.reads_own_vectors,
        )

    @property
    def reads_own_vectors(self) -> bool:
        return self.layers is not None

    def for_several_models(self) -> Self:
        if self.layers is not None:
            raise FastclozeError(
                f"{option('layers')} gives each model other columns, so it needs one "
                f"{option('model')}."
            )
        return super().for_several_models()

    def options(self) -> dict[str, object]:
        """Earlier releases stored no `pool`, so the usual one is stored as none."""
        return super().options() | {"pool": None if self.pool == "mean" else self.pool}

    def outputs(self, sizes: Sizes) -> Outputs:
        if self.top_k and self.top_k > sizes.vocabulary:
            raise FastclozeError(
                f"{option('top_k')} is at most this model's {sizes.vocabulary:,} tokens."
            )
        return Outputs(
            log_prob=True,
            top_k=0 if self.surprisal_only else self.top_k or 1,
            layers=() if self.layers is None else parse_layers(self.layers, sizes.n_layers),
            combine=self.combine,
            boundaries=self.correct_boundaries,
            lens=() if self.lens is None else parse_layers(self.lens, sizes.n_layers, "lens"),
            segments=self.segments,
        )

    def _find_targets(
        self, objective: Objective, texts: Strings, spans: Spans, notes: np.ndarray | int = 0
    ) -> Located:
        """Find each span's tokens, and give it the status and the notes of a target."""
        found = objective.locate(texts, spans)
        is_cut = objective.is_windowed(found.span_tokens) & (not self.may_window)
        status = flag(found.status, is_cut, Status.TOO_LONG)
        status = np.where(status == Status.OK, objective.score_status(found.span_tokens), status)
        notes = notes | found.notes | objective.score_notes(found)
        notes |= objective.typo_notes(texts, spans)
        notes |= Note.VOCABULARY_PIECE.where(_is_a_piece(texts, spans, objective.encoder))
        notes |= Note.TARGET_LINE_BREAK.where(texts.has_at(spans.end - 1, b"\n", spans.end))
        return replace(found, status=status, notes=notes)

    def read_targets(
        self,
        objective: Objective,
        texts: Strings,
        spans: Spans,
        notes: np.ndarray | int,
        outputs: Outputs,
    ) -> Iterator[tuple[slice, Located, ScoreReadouts]]:
        """Yield some of the spans at a time: which they are, where they are, and their readouts."""
        parts: Iterable[tuple[slice, Strings, Spans]] = [(slice(0, len(spans.row)), texts, spans)]
        if n_words := self.context_words:
            n_after = n_words if objective.sees_both_sides else 0
            max_bytes = objective.encoder.limits.block_bytes // 8
            parts = limited_contexts(texts, spans, n_words, n_after, max_bytes)
        notes = np.broadcast_to(notes, len(spans.row))
        for part, own_texts, own_spans in parts:
            own_notes = notes[part] | (uncounted_notes(own_texts, own_spans) if n_words else 0)
            found = self._find_targets(objective, own_texts, own_spans, own_notes)
            located, is_ok = found.span_tokens, found.status == Status.OK
            for some, readouts in score_spans(objective, found.tokens, located, is_ok, outputs):
                yield slice(part.start + some.start, part.start + some.stop), found[some], readouts

    def score_targets(
        self, texts: Strings, spans: Spans, encoder: Encoder, notes: np.ndarray | int = 0
    ) -> Iterator[tuple[slice, OutputSlice]]:
        """Yield some of the spans at a time, with an output row for each."""
        objective, outputs = objective_of(encoder, self.view), self.outputs(encoder.sizes)
        for some, found, readouts in self.read_targets(objective, texts, spans, notes, outputs):
            notices = objective.notices + warnings_for(found.notes[found.status == Status.OK])
            finish = partial(self._columns, encoder, found, readouts)
            yield some, OutputSlice(spans.row[some], readouts.bucket, finish, notices)

    def _columns(
        self, encoder: Encoder, found: Located, readouts: ScoreReadouts, results: Results
    ) -> Columns:
        """Add up each target's tokens, and describe the distribution at its first one."""
        outputs = self.outputs(encoder.sizes)
        n_pieces = found.span_tokens.count[found.status == Status.OK]
        bounds = offsets_of(n_pieces)
        by_token = surprisals(results, outputs, int(bounds[-1]))
        bits = {name: np.add.reduceat(each, bounds[:-1]) for name, each in by_token.items()}
        values = total_columns(bits["surprisal_bits"], readouts, results)
        values["n_pieces"] = pa.array(n_pieces, "i4")
        vectors = {
            name: results.pop(name)[readouts.at_blank]
            if readouts.own_tokens is None
            else pooled(results.pop(name)[readouts.own_tokens], n_pieces, self.pool)
            for name in outputs.vector_widths(encoder.sizes.hidden)
        }
        at_blank = {name: array[readouts.at_blank] for name, array in results.items()}
        if not self.surprisal_only:
            values |= self._distribution(at_blank, n_pieces > 1, encoder)
        values |= {name: pa.array(each) for name, each in bits.items() if name not in values}
        checked = [*bits.values(), *at_blank.values(), *vectors.values()]
        return result_columns(found.status, found.notes, values | vector_columns(vectors), checked)

    def _distribution(self, at_blank: Results, is_several: np.ndarray, encoder: Encoder) -> Columns:
        top_ids = at_blank["top_ids"].clip(0, encoder.sizes.vocabulary - 1)  # NaN rows are nulled.
        top_probs = np.exp(at_blank["top_log_probs"].astype(np.float64))
        values = {
            "rank": pa.array(at_blank["n_above"].astype(np.int32) + 1, mask=is_several),
            "top_token": encoder.decode(top_ids[:, 0]),
            "top_prob": pa.array(top_probs[:, 0]),
            "entropy_bits": pa.array(at_blank["entropy"].astype(np.float64) * BITS_PER_NAT + 0.0),
        }
        if self.top_k:
            values["top_tokens"] = _lists(encoder.decode(top_ids.ravel()), self.top_k)
            values["top_probs"] = _lists(pa.array(top_probs.ravel()), self.top_k)
        return values


def _is_a_piece(texts: Strings, spans: Spans, encoder: Encoder) -> np.ndarray:
    """Whether each span is a token as a vocabulary spells it (##bird). It is scored as text."""
    found = np.zeros(len(spans.row), bool)
    for mark in "##", "Ġ", "▁":
        for at in np.flatnonzero(texts.has_at(spans.start, mark.encode(), spans.end - 1)):
            word = texts.text(spans.start[at], spans.end[at])
            found[at] = encoder.tokenizer.token_to_id(word) is not None
    return found


def _lists(flat: pa.Array, size: int) -> pa.Array:
    offsets = np.arange(0, len(flat) + 1, size, dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, flat)
