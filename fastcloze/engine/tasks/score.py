"""Cloze scores: the surprisal of a target in a context's blank."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import ContextSettings
from fastcloze.engine.options import ScoreOptions
from fastcloze.engine.tasks.base import OutputSlice
from fastcloze.engine.tasks.scoring import Scoring
from fastcloze.errors import FastclozeError, Option, OptionError, refuse_beside
from fastcloze.ragged import Strings
from fastcloze.tables.read.columns import WantedColumn, text_column
from fastcloze.tables.read.source import Source
from fastcloze.text.cleaning import clean
from fastcloze.text.contexts import (
    context_columns,
    contexts_of,
    require_one_context,
    require_one_group,
    take_out_targets,
)
from fastcloze.text.doubts import Doubts
from fastcloze.text.patterns import Pattern
from fastcloze.text.prefixes import Prefixes
from fastcloze.text.status import all_ok
from fastcloze.text.tokens import Encoder


@dataclass(frozen=True)
class Score(Scoring):
    options: ScoreOptions = field(default_factory=ScoreOptions)

    command, shares_contexts = "score", True

    @property
    def hint(self) -> str:
        return (
            "A context needs one blank: [MASK], <mask> or at least three underscores. Or it needs "
            f"one match of a {Option('target_pattern')}."
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_context(self.options.context_column != "context", self.options.context_template)
        if self.options.target_pattern is not None:
            require_one_group(self.options.target_pattern)
            if self.options.target_column != "target" or not self.options.target:
                raise OptionError(
                    Option("target_pattern"),
                    "finds the targets.",
                    f"Drop {Option('target_column')} and {Option('target', False)}.",
                )
        if not self.options.target:
            refuse_beside(
                Option("target", False),
                target_column=self.options.target_column != "target" and self.options.target_column,
                surprisal_only=self.options.surprisal_only,
                correct_boundaries=self.options.correct_boundaries,
                lens=self.options.lens,
                temperature=self.options.temperature,
                vector_at=self.reads_own_vectors and self.options.vector_at,
            )
        at_target = Option("vector_at", "target")
        if self.reads_own_vectors and self.options.layers is None:
            raise FastclozeError(
                f"{at_target} needs {Option('layers')}, to say which vectors to give."
            )
        if self.options.pool != "mean" and not self.reads_own_vectors:
            raise OptionError(Option("pool"), f"needs {at_target}, since a blank has one token.")
        is_one = (
            self.options.context_template is None
            and self.options.context_column == self.options.target_column
        )
        if self.options.target and self.options.target_pattern is None and is_one:
            raise OptionError(
                Option("context_column"), f"and {Option('target_column')} must name two columns."
            )

    @property
    def settings(self) -> ContextSettings:
        return replace(super().settings, has_stand_ins=not self.options.target)

    @property
    def reads_own_vectors(self) -> bool:
        return self.options.vector_at == "target"

    def columns(self) -> list[WantedColumn]:
        wanted = context_columns(self.options.context_column, self.options.context_template)
        if self.options.target and self.options.target_pattern is None:
            wanted.append(WantedColumn(self.options.target_column, Option("target_column")))
        return wanted + self.prefix_columns()

    def doubts(self, source: Source) -> Doubts:
        written, first_row = self.options.target_pattern, 0
        for table in source.tables() if written else ():
            texts = self._contexts(table)
            texts = texts if self.options.as_written else clean(texts)
            Pattern("target_pattern", written or "").require_quick(texts, first_row)
            first_row += len(table)
        return Doubts()

    def texts(self, table: pa.Table) -> dict[str, Strings]:
        is_given = self.options.target and self.options.target_pattern is None
        target = {"word": text_column(table, self.options.target_column)} if is_given else {}
        return {"text": self._contexts(table)} | target

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        return self.after(objective_of(encoder, self.settings).prefixes(table), table, encoder)

    def after(self, prefixes: Prefixes, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        """Score each row after its prefix."""
        objective, contexts = objective_of(encoder, self.settings), self._contexts(table)
        labels, faults = {}, all_ok(len(contexts))
        if self.options.target_pattern is not None:
            contexts, labels["target"], faults = take_out_targets(
                contexts, self.options.target_pattern, as_written=self.options.as_written
            )
            targets = Strings.from_arrow(labels["target"])
        elif self.options.target:
            targets = text_column(table, self.options.target_column)
        else:
            targets = objective.stand_ins(contexts)
        texts, spans, notes = objective.fill(contexts, targets)
        own_targets = targets if self.options.target else None
        prefixes = objective.keeping_spaces(prefixes, contexts, texts, own_targets)
        spans = replace(spans, status=np.where(faults, faults, spans.status))
        for some, output in self.score_targets(texts, spans, encoder, notes, None, prefixes):
            yield output.labelled(labels, some)

    def _contexts(self, table: pa.Table) -> Strings:
        column, template = self.options.context_column, self.options.context_template
        return contexts_of(table, column, template, as_written=self.options.as_written)
