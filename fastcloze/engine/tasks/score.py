"""Cloze scores: the surprisal of a target in a context's blank."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.contexts import (
    context_columns,
    contexts_of,
    require_one_context,
    require_one_group,
    take_out_targets,
)
from fastcloze.engine.encode.status import all_ok
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.objectives.base import View
from fastcloze.engine.options import ScoreOptions
from fastcloze.engine.tasks.base import Columns, OutputSlice
from fastcloze.engine.tasks.scoring import Scoring
from fastcloze.errors import FastclozeError, option
from fastcloze.tables.ragged import Strings
from fastcloze.tables.read.columns import WantedColumn, text_column


@dataclass(frozen=True, kw_only=True)
class Score(ScoreOptions, Scoring):
    command = "score"
    hint = (
        "A context needs one blank: [MASK], <mask> or at least three underscores. Or it needs one "
        f"match of a {option('target_pattern')}."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_context(self.context_column != "context", self.context_template)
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
        if not self.target:
            self.refuse(
                option("target", False),
                target_column=self.target_column != "target" and self.target_column,
                surprisal_only=self.surprisal_only,
                correct_boundaries=self.correct_boundaries,
                lens=self.lens,
                vector_at=self.reads_own_vectors and self.vector_at,
            )
        at_target = option("vector_at", "target")
        if self.reads_own_vectors and self.layers is None:
            raise FastclozeError(
                f"{at_target} needs {option('layers')}, to say which vectors to give."
            )
        if self.pool != "mean" and not self.reads_own_vectors:
            raise FastclozeError(
                f"{option('pool')} needs {at_target}, since a blank has one token."
            )
        is_one = self.context_template is None and self.context_column == self.target_column
        if self.target and self.target_pattern is None and is_one:
            raise FastclozeError(
                f"{option('context_column')} and {option('target_column')} must name two columns."
            )

    @property
    def view(self) -> View:
        return replace(super().view, has_stand_ins=not self.target)

    @property
    def reads_own_vectors(self) -> bool:
        return self.vector_at == "target"

    def options(self) -> dict[str, object]:
        """Earlier releases stored no `vector_at`, so the usual one is stored as none."""
        return super().options() | {"vector_at": None if self.vector_at == "blank" else "target"}

    def columns(self) -> list[WantedColumn]:
        wanted = context_columns(self.context_column, self.context_template)
        if self.target and self.target_pattern is None:
            wanted.append(WantedColumn(self.target_column, option("target_column")))
        return wanted

    def examples(self, table: pa.Table) -> dict[str, Strings]:
        is_given = self.target and self.target_pattern is None
        target = {"word": text_column(table, self.target_column)} if is_given else {}
        return {"text": self._contexts(table)} | target

    def sample_of_shared_rows(self, table: pa.Table, count: int) -> pa.Table:
        coded = self._contexts(table).to_arrow().dictionary_encode()
        order = np.random.default_rng(0).permutation(len(coded.dictionary))
        return table.take(np.argsort(order[coded.indices.to_numpy()], kind="stable")[:count])

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        objective, contexts = objective_of(encoder, self.view), self._contexts(table)
        labels, faults = {}, all_ok(len(contexts))
        if self.target_pattern is not None:
            contexts, labels["target"], faults = take_out_targets(contexts, self.target_pattern)
            targets = Strings.from_arrow(labels["target"])
        elif self.target:
            targets = text_column(table, self.target_column)
        else:
            targets = objective.stand_ins(contexts)
        texts, spans, notes = objective.fill(contexts, targets)
        spans = replace(spans, status=np.where(faults, faults, spans.status))
        for some, output in self.score_targets(texts, spans, encoder, notes):
            output = output.labelled(labels, some)
            yield output if self.target else output.finished_by(_without_target)

    def _contexts(self, table: pa.Table) -> Strings:
        return contexts_of(table, self.context_column, self.context_template)


def _without_target(columns: Columns) -> Columns:
    return {k: v for k, v in columns.items() if k not in {"surprisal_bits", "n_pieces", "rank"}}
