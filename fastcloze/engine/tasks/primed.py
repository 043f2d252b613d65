"""The score of a target in a context that a prime word has been put before."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.encode.blanks import find_blanks
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.objectives import objective_of
from fastcloze.engine.ragged import Strings, join
from fastcloze.engine.read.columns import text_column
from fastcloze.engine.status import Status
from fastcloze.engine.tasks.base import OutputSlice
from fastcloze.engine.tasks.score import Scoring

_PRIME, _CONTEXT = "{prime}", "{context}"


@dataclass(frozen=True, kw_only=True)
class Condition(Scoring):
    """The target's score after one kind of prime, or with no template, after none."""

    command = "prime"
    cure = "A row needs a target, two primes, and a context with one blank (___ or [MASK])."
    may_window = False  # It could cut off the prime.

    template: str | None = None
    prime_column: str | None = None
    # None stands for the usual name, as in the shards of version 0.1.
    context_column: str | None = None
    target_column: str | None = None

    def columns(self) -> dict[str, str]:
        names = self.context_column or "context", self.target_column or "target", self.prime_column
        return dict.fromkeys(filter(None, names), "")

    def unrepeated_columns(self, names: list[str]) -> list[str]:
        return names

    def notices(self, encoder: Encoder) -> tuple[str, ...]:
        is_unseen = (
            encoder.objective == "causal"
            and _PRIME not in (self.template or _PRIME).partition(_CONTEXT)[0]
        )
        unseen = (
            f"A causal model never sees a prime that follows the blank, as in {self.template!r}."
        )
        return super().notices(encoder) + (unseen,) * is_unseen

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        contexts = text_column(table, self.context_column or "context")
        targets = text_column(table, self.target_column or "target")
        objective = objective_of(encoder, self)
        if self.template and self.prime_column:
            given = text_column(table, self.prime_column).to_arrow()
            primes = Strings.from_arrow(pc.utf8_trim_whitespace(given))
            bare = contexts.between(*objective.without_markers(contexts))
            texts, spans, notes = objective.fill(_primed(self.template, primes, bare), targets)
            if not self.template.endswith(_CONTEXT):  # Then a causal model needs the blank written.
                rows = contexts.row_of(find_blanks(contexts)[0])
                spans = spans.flagged(np.bincount(rows, minlength=len(table)) == 0, Status.NO_BLANK)
            spans = spans.flagged(np.diff(primes.offsets) == 0, Status.MISSING_VALUE)
            is_unknown = encoder.is_unscorable(encoder.tokenize(primes))
            spans = spans.flagged(is_unknown, Status.UNKNOWN_PRIME)
        else:
            texts, spans, notes = objective.fill(contexts, targets)
        for _, output in self.score_spans(texts, spans, encoder, notes):
            yield output


def _primed(template: str, primes: Strings, contexts: pa.Array) -> Strings:
    """The prime goes inside a written [CLS] and [SEP]."""
    values = {_PRIME: primes.to_arrow(), _CONTEXT: contexts}
    for placeholder in values:
        template = template.replace(placeholder, f"\0{placeholder}\0")
    return join(*(values.get(p, pa.scalar(p, pa.large_string())) for p in template.split("\0")))
