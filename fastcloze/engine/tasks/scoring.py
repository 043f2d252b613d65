"""Score spans of texts. `score`, `words` and the studies differ only in where the spans are, and in
how they add up the tokens' log probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import ContextSettings, Located, Objective, ScoreReadouts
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
from fastcloze.errors import FastclozeError, Option, OptionError, refuse_beside
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import BITS_PER_NAT, Outputs, Results
from fastcloze.ragged import Strings, offsets_of
from fastcloze.text.contexts import has_uncounted_words, limited_contexts
from fastcloze.text.edits import Spans
from fastcloze.text.prefixes import NO_PREFIXES, Prefixes
from fastcloze.text.spans import at_every_space
from fastcloze.text.status import Status, flag
from fastcloze.text.tokens import Encoder, SpanTokens, Tokens
from fastcloze.text.typos import is_no_word


def score_spans(
    objective: Objective, tokens: Tokens, spans: SpanTokens, is_ok: np.ndarray, outputs: Outputs
) -> Iterator[tuple[slice, ScoreReadouts]]:
    """Cut the spans into slices that fit in memory, and give the readouts of those that are ok."""
    n_readouts, n_tokens = (cost * is_ok for cost in objective.cost(spans))
    for some in slice_ranges(n_readouts, n_tokens, outputs, objective.encoder):
        yield some, objective.score(tokens, spans[some][is_ok[some]], outputs)


@dataclass(frozen=True)
class Measures:
    """What is asked for beside the plain surprisal and entropy."""

    lens: Sequence[int]
    temperatures: Sequence[float]
    orders: Sequence[float]  # Of Rényi entropies.

    @property
    def powers(self) -> tuple[float, ...]:
        return *(1 / temperature for temperature in self.temperatures), *self.orders


def surprisals(results: Results, measures: Measures, n_tokens: int) -> dict[str, np.ndarray]:
    """Return each scored token's `surprisal_bits`, and the same for each layer and temperature."""
    log_probs = {"surprisal_bits": results["log_prob"]}
    for at, layer in enumerate(measures.lens):
        log_probs[f"surprisal_bits_layer_{layer}"] = results["lens"][:, at]
    for at, temperature in enumerate(measures.temperatures):
        name = f"surprisal_bits_temperature_{_spelled(temperature)}"
        log_probs[name] = results["tempered"][:, at]
    return {n: 0.0 - p[:n_tokens].astype(np.float64) * BITS_PER_NAT for n, p in log_probs.items()}


def entropies(results: Results, measures: Measures) -> dict[str, np.ndarray]:
    """Return each readout's `entropy_bits`, and its Rényi entropies.

    The target's tempered log probability is its own times the power, less log(sum(p ** power)).
    """
    nats = {"entropy_bits": results["entropy"].astype(np.float64)}
    for at, order in enumerate(measures.orders, len(measures.temperatures)):
        power = float(np.float32(order))  # As the head has it.
        log_sum = power * results["log_prob"].astype(np.float64) - results["tempered"][:, at]
        nats[f"renyi_bits_{_spelled(order)}"] = (
            log_sum / (1 - power) if order != 1 else nats["entropy_bits"]
        )
    return {name: each * BITS_PER_NAT + 0.0 for name, each in nats.items()}


def _spelled(number: float) -> str:
    return repr(number).removesuffix(".0")


def total_columns(bits: np.ndarray, readouts: ScoreReadouts, results: Results) -> Columns:
    """Return the spans' `surprisal_bits`, and any `corrected_surprisal_bits`."""
    columns = {"surprisal_bits": pa.array(bits)}
    if readouts.correction:
        corrected = bits - readouts.correction(results) * BITS_PER_NAT
        columns["corrected_surprisal_bits"] = pa.array(corrected, mask=~np.isfinite(corrected))
    return columns


@dataclass(frozen=True)
class Scoring(Task):
    """A task whose spans are targets, each of which gets a row."""

    options: ScoringOptions
    may_window: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name, value in {"top_k": self.options.top_k, "renyi": self.options.renyi}.items():
            if value and self.options.surprisal_only:
                skips = f"{Option('surprisal_only', True)} skips what {Option(name)} asks for"
                raise FastclozeError(f"{skips}.", "Drop one of them.")
        if self.options.context_words:
            refuse_beside(Option("context_words"), segments=self.options.segments)
        if self.options.prefix:
            refuse_beside(Option("prefix"), segments=self.options.segments)

    @property
    def settings(self) -> ContextSettings:
        return ContextSettings(
            as_written=self.options.as_written,
            multi_piece=self.options.multi_piece,
            segments=self.options.segments,
            correct_boundaries=self.options.correct_boundaries,
            bos=self.options.bos,
            leading_space=self.options.leading_space,
            window=self.options.window,
            prefix=self.options.prefix,
            chat=self.options.chat,
            chat_date=self.options.chat_date,
            reads_own_vectors=self.reads_own_vectors,
        )

    @property
    def reads_own_vectors(self) -> bool:
        return self.options.layers is not None

    def measures(self, sizes: Sizes) -> Measures:
        options = self.options
        lens = () if options.lens is None else parse_layers(options.lens, sizes.n_layers, "lens")
        return Measures(lens, options.temperature or (), options.renyi or ())

    def outputs(self, sizes: Sizes) -> Outputs:
        if self.options.top_k and self.options.top_k > sizes.vocabulary:
            raise OptionError(
                Option("top_k"), f"is at most this model's {sizes.vocabulary:,} tokens."
            )
        measures = self.measures(sizes)
        return Outputs(
            log_prob=True,
            top_k=0 if self.options.surprisal_only else self.options.top_k or 1,
            layers=()
            if self.options.layers is None
            else parse_layers(self.options.layers, sizes.n_layers),
            combine=self.options.combine,
            boundaries=self.options.correct_boundaries,
            lens=tuple(measures.lens),
            powers=measures.powers,
            least_temperature=min([1, *measures.temperatures]),
            segments=self.options.segments,
        )

    def _find_targets(
        self,
        objective: Objective,
        texts: Strings,
        spans: Spans,
        notes: np.ndarray,
        prefixes: Prefixes,
    ) -> Located:
        """Return each span's tokens, with the status and the notes that it has as a target."""
        if not self.options.as_written:
            is_marked = is_no_word(texts, spans, objective.encoder.tokenizer)
            spans = spans.flagged(is_marked, Status.UNKNOWN_TARGET)
        targets = objective.locate(texts, spans, prefixes)
        is_cut = objective.is_windowed(targets.span_tokens) & (not self.may_window)
        targets = replace(targets, status=flag(targets.status, is_cut, Status.TOO_LONG))
        status = objective.target_status(targets)
        return replace(targets, status=status, notes=notes | targets.notes)

    def _contexts_of(
        self,
        objective: Objective,
        texts: Strings,
        spans: Spans,
        seams: np.ndarray | None,
        prefixes: Prefixes,
    ) -> Iterator[tuple[slice, Strings, Spans]]:
        """Yield the texts whole, or with --context-words some cut ones at a time."""
        if not (n_words := self.options.context_words):
            yield slice(0, len(spans.row)), texts, spans
            return
        n_after = n_words if objective.sees_both_sides else 0
        words, max_bytes = at_every_space(texts, seams), objective.encoder.limits.block_bytes // 8
        limits = n_words, n_after, max_bytes, prefixes.sizes(len(spans))
        for some, cut, in_cut in limited_contexts(texts, spans, words, *limits):
            is_counted = seams is not None or self.options.as_written
            is_lost = np.zeros(len(cut), bool) if is_counted else has_uncounted_words(cut, in_cut)
            yield some, cut, in_cut.flagged(is_lost, Status.NO_WORD_BOUNDARIES)

    def read_targets(
        self,
        objective: Objective,
        texts: Strings,
        spans: Spans,
        outputs: Outputs,
        notes: np.ndarray | int = 0,
        seams: np.ndarray | None = None,
        prefixes: Prefixes = NO_PREFIXES,
    ) -> Iterator[tuple[slice, Located, ScoreReadouts]]:
        """Yield (range of spans, their tokens and statuses, their readouts) for each slice.

        `seams` are the places at which words meet with no space, if those are known.
        `prefixes` has one for each span.
        """
        notes = np.broadcast_to(notes, len(spans.row))
        for part, part_texts, part_spans in self._contexts_of(
            objective, texts, spans, seams, prefixes
        ):
            targets = self._find_targets(
                objective, part_texts, part_spans, notes[part], prefixes[part]
            )
            span_tokens, is_ok = targets.span_tokens, targets.status == Status.OK
            for some, readouts in score_spans(
                objective, targets.tokens, span_tokens, is_ok, outputs
            ):
                yield (
                    slice(part.start + some.start, part.start + some.stop),
                    targets[some],
                    readouts,
                )

    def score_targets(
        self,
        texts: Strings,
        spans: Spans,
        encoder: Encoder,
        notes: np.ndarray | int = 0,
        seams: np.ndarray | None = None,
        prefixes: Prefixes = NO_PREFIXES,
    ) -> Iterator[tuple[slice, OutputSlice]]:
        """Yield (range of spans, output slice), with one output row for each span."""
        objective, outputs = objective_of(encoder, self.settings), self.outputs(encoder.sizes)
        parts = self.read_targets(objective, texts, spans, outputs, notes, seams, prefixes)
        for some, targets, readouts in parts:
            finish = partial(self._columns, encoder, targets, readouts)
            yield some, OutputSlice(spans.row[some], readouts.bucket, finish, objective.notices)

    def _columns(
        self, encoder: Encoder, targets: Located, readouts: ScoreReadouts, results: Results
    ) -> Columns:
        """Return the result columns of `score` and `words`, for the target and its blank."""
        outputs = self.outputs(encoder.sizes)
        n_pieces = targets.span_tokens.count[targets.status == Status.OK]
        bounds = offsets_of(n_pieces)
        by_token = surprisals(results, self.measures(encoder.sizes), int(bounds[-1]))
        bits = {name: np.add.reduceat(each, bounds[:-1]) for name, each in by_token.items()}
        of_target = total_columns(bits["surprisal_bits"], readouts, results)
        of_target["n_pieces"] = pa.array(n_pieces, "i4")
        vectors = {
            name: results.pop(name)[readouts.at_blank]
            if readouts.own_tokens is None
            else pooled(results.pop(name)[readouts.own_tokens], n_pieces, self.options.pool)
            for name in outputs.vector_widths(encoder.sizes.hidden)
        }
        at_blank = {name: array[readouts.at_blank] for name, array in results.items()}
        of_blank = {}
        if not self.options.surprisal_only:
            of_target["rank"] = pa.array(
                at_blank["n_above"].astype(np.int32) + 1, mask=n_pieces > 1
            )
            of_blank = self._distribution(at_blank, encoder)
        further = {name: pa.array(each) for name, each in bits.items() if name not in of_target}
        # With --no-target, the target is a placeholder, and only the blank is described.
        values = of_blank if self.settings.has_stand_ins else of_target | of_blank | further
        checked = [*bits.values(), *at_blank.values(), *vectors.values()]
        return result_columns(
            targets.status, targets.notes, values | vector_columns(vectors), checked
        )

    def _distribution(self, at_blank: Results, encoder: Encoder) -> Columns:
        top_ids = at_blank["top_ids"].clip(0, encoder.sizes.vocabulary - 1)  # NaN rows are nulled.
        top_probs = np.exp(at_blank["top_log_probs"].astype(np.float64))
        values = {
            "top_token": encoder.decode(top_ids[:, 0]),
            "top_prob": pa.array(top_probs[:, 0]),
        }
        bits = entropies(at_blank, self.measures(encoder.sizes))
        values |= {name: pa.array(each) for name, each in bits.items()}
        if self.options.top_k:
            values["top_tokens"] = _lists(encoder.decode(top_ids.ravel()), self.options.top_k)
            values["top_probs"] = _lists(pa.array(top_probs.ravel()), self.options.top_k)
            values["top_token_ids"] = _lists(pa.array(top_ids.ravel(), "i4"), self.options.top_k)
        return values


def _lists(flat: pa.Array, size: int) -> pa.Array:
    offsets = np.arange(0, len(flat) + 1, size, dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, flat)
