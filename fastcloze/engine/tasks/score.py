"""Cloze scores: the surprisal of a target in a context's blank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.blanks import Spans
from fastcloze.engine.encode.marked_targets import require_one_group, take_out_targets
from fastcloze.engine.encode.status import Note, Status, flag, warnings_for
from fastcloze.engine.encode.templates import context_columns, contexts_of, require_one_context
from fastcloze.engine.encode.tokens import Encoder, SpanTokens
from fastcloze.engine.encode.typos import is_spaced_punctuation
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import Located, ScoreReadouts
from fastcloze.engine.options import ScoreOptions, ScoringOptions, parse_layers
from fastcloze.engine.tasks.base import (
    Columns,
    OutputSlice,
    Task,
    result_columns,
    slice_ranges,
    vector_columns,
)
from fastcloze.errors import FastclozeError, option
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Outputs, Results
from fastcloze.tables.ragged import Strings, offsets_of
from fastcloze.tables.read.columns import text_column

BITS_PER_NAT = 1 / math.log(2)


@dataclass(frozen=True, kw_only=True)
class Scoring(ScoringOptions, Task):
    """Scores spans of texts as targets. Subclasses say where the spans are."""

    may_window: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k and self.surprisal_only:
            raise FastclozeError(
                f"{option('surprisal_only', True)} skips what {option('top_k')} asks for. Drop one "
                "of them."
            )

    def outputs(self, sizes: Sizes) -> Outputs:
        if self.top_k and self.top_k > sizes.vocabulary:
            raise FastclozeError(
                f"{option('top_k')} is at most this model's {sizes.vocabulary:,} tokens."
            )
        top_k = 0 if self.surprisal_only else self.top_k or 1
        return Outputs(
            log_prob=True, top_k=top_k, segments=self.segments, boundaries=self.correct_boundaries
        )

    def score_spans(
        self, texts: Strings, spans: Spans, encoder: Encoder, notes: np.ndarray | int = 0
    ) -> Iterator[tuple[slice, OutputSlice]]:
        objective, outputs = objective_of(encoder, self), self.outputs(encoder.sizes)
        found = objective.locate(texts, spans)
        tokens, located = found.tokens, found.span_tokens
        is_cut = objective.is_windowed(located) & (not self.may_window)
        status = flag(found.status, is_cut, Status.TOO_LONG)
        status = np.where(status == Status.OK, objective.score_status(located), status)
        notes = notes | found.notes | objective.score_notes(found)
        notes |= Note.VOCABULARY_PIECE.where(_is_written_as_a_piece(texts, spans, encoder))
        if encoder.keeps_spaces:
            notes |= Note.SPACED_PUNCTUATION.where(is_spaced_punctuation(texts, spans))
        notes |= Note.TARGET_LINE_BREAK.where(texts.has_at(spans.end - 1, b"\n", spans.end))
        notices = objective.notices + warnings_for(notes[status == Status.OK])
        n_readouts, n_tokens = (cost * (status == Status.OK) for cost in objective.cost(located))

        found = replace(found, status=status, notes=notes)
        for some in slice_ranges(n_readouts, n_tokens, outputs, encoder.sizes):
            passes = objective.score(tokens, located[some][status[some] == Status.OK], outputs)
            yield some, replace(self.output_slice(encoder, found, some, passes), notices=notices)

    def output_slice(
        self, encoder: Encoder, found: Located, some: slice, passes: ScoreReadouts
    ) -> OutputSlice:
        """Make a row for each of some spans."""
        status, notes = found.status[some], found.notes[some]
        scored = found.span_tokens[some][status == Status.OK]
        finish = partial(self._columns, encoder, scored, passes, status, notes)
        return OutputSlice(found.spans.row[some], passes.bucket, finish)

    def _columns(
        self,
        encoder: Encoder,
        scored: SpanTokens,
        passes: ScoreReadouts,
        status: np.ndarray,
        notes: np.ndarray,
        results: Results,
    ) -> Columns:
        bounds = offsets_of(scored.count)
        log_probs = results.pop("log_prob")[: bounds[-1]].astype(np.float64)
        surprisal = 0.0 - np.add.reduceat(log_probs, bounds[:-1]) * BITS_PER_NAT
        values = {"surprisal_bits": pa.array(surprisal)}
        if passes.correction:
            corrected = surprisal - passes.correction(results) * BITS_PER_NAT
            values["corrected_surprisal_bits"] = pa.array(corrected, mask=~np.isfinite(corrected))
        values["n_pieces"] = pa.array(scored.count, "i4")
        at_blank = {name: array[passes.at_blank] for name, array in results.items()}
        if not self.surprisal_only:
            values |= self._distribution(at_blank, scored.count > 1, encoder)
        vector_names = self.outputs(encoder.sizes).vector_widths(encoder.sizes.hidden)
        values |= vector_columns({name: at_blank[name] for name in vector_names})
        return result_columns(status, notes, values, [surprisal, *at_blank.values()])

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


def _is_written_as_a_piece(texts: Strings, spans: Spans, encoder: Encoder) -> np.ndarray:
    """Whether each span is a token as a vocabulary spells it (##bird). It is scored as text."""
    found = np.zeros(len(spans.row), bool)
    for mark in "##", "Ġ", "▁":
        for at in np.flatnonzero(texts.has_at(spans.start, mark.encode(), spans.end - 1)):
            word = texts.data[spans.start[at] : spans.end[at]].tobytes().decode()
            found[at] = encoder.tokenizer.token_to_id(word) is not None
    return found


@dataclass(frozen=True, kw_only=True)
class Score(ScoreOptions, Scoring):
    command = "score"
    hint = (
        "A context needs one blank: [MASK], <mask> or at least three underscores. Or it needs one "
        f"match of a {option('target_pattern')}."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_context(self.context_column, self.context_template)
        if self.target_pattern is not None:
            require_one_group(self.target_pattern)
            if self.target_column != "target" or not self.target:
                raise FastclozeError(
                    f"{option('target_pattern')} finds the targets. Drop {option('target_column')} "
                    f"and {option('target', False)}."
                )
        if not isinstance(self.target, bool):
            raise FastclozeError(
                f"`target` is True or False. Name a column with {option('target_column')}."
            )
        of_targets = {
            option("target_column"): self.target_column != "target",
            option("surprisal_only", True): self.surprisal_only,
            option("correct_boundaries", True): self.correct_boundaries,
        }
        if not self.target and (given := [flag for flag, is_on in of_targets.items() if is_on]):
            raise FastclozeError(
                f"{given[0]} has no meaning with {option('target', False)}. Drop one of them."
            )
        is_one = self.context_template is None and self.context_column == self.target_column
        if self.target and self.target_pattern is None and is_one:
            raise FastclozeError(
                f"{option('context_column')} and {option('target_column')} must name two columns."
            )

    def columns(self) -> dict[str, str]:
        is_given = self.target and self.target_pattern is None
        target = {self.target_column: option("target_column")} if is_given else {}
        return context_columns(self.context_column, self.context_template) | target

    def examples(self, table: pa.Table) -> dict[str, Strings]:
        is_given = self.target and self.target_pattern is None
        target = {"word": text_column(table, self.target_column)} if is_given else {}
        return {"text": self._contexts(table)} | target

    def outputs(self, sizes: Sizes) -> Outputs:
        layers = () if self.layers is None else parse_layers(self.layers, sizes.n_layers)
        return replace(super().outputs(sizes), layers=layers, combine=self.combine)

    def sample_of_shared_rows(self, table: pa.Table, count: int) -> pa.Table:
        coded = self._contexts(table).to_arrow().dictionary_encode()
        order = np.random.default_rng(0).permutation(len(coded.dictionary))
        return table.take(np.argsort(order[coded.indices.to_numpy()], kind="stable")[:count])

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        if self.target_pattern is not None:
            yield from self._marked(table, encoder, self.target_pattern)
            return
        if self.target:
            targets = text_column(table, self.target_column)
        else:
            targets = Strings.from_arrow(pa.repeat(" " + stand_in(encoder), len(table)))
        texts, spans, notes = objective_of(encoder, self).fill(self._contexts(table), targets)
        for _, output in self.score_spans(texts, spans, encoder, notes):
            yield output if self.target else output.finished_by(_without_target)

    def _marked(self, table: pa.Table, encoder: Encoder, pattern: str) -> Iterator[OutputSlice]:
        contexts, targets, status = take_out_targets(self._contexts(table), pattern)
        texts, spans, notes = objective_of(encoder, self).fill(
            contexts, Strings.from_arrow(targets)
        )
        spans = replace(spans, status=np.where(status, status, spans.status))
        for some, output in self.score_spans(texts, spans, encoder, notes):
            yield output.labelled({"target": targets}, some)

    def _contexts(self, table: pa.Table) -> Strings:
        return contexts_of(table, self.context_column, self.context_template)


def stand_in(encoder: Encoder) -> str:
    """A word to hold the blank's place while the context is tokenized. The model never sees it."""
    if encoder.tokenizer.token_to_id("x") is not None:
        return "x"
    letters = (token for token in encoder.tokenizer.get_vocab() if token.isalpha())
    return min(letters, key=lambda token: (len(token), not token.islower(), token))


def _without_target(columns: Columns) -> Columns:
    return {k: v for k, v in columns.items() if k not in {"surprisal_bits", "n_pieces", "rank"}}


def _lists(flat: pa.Array, size: int) -> pa.Array:
    offsets = np.arange(0, len(flat) + 1, size, dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, flat)
