"""Where a prime goes, and the engine's task for a primed or unprimed context."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.choices import Scenario
from fastcloze.engine.encode.blanks import fill_blanks, find_blanks, without_markers
from fastcloze.engine.encode.ragged import Strings, join
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.read.columns import text_column
from fastcloze.engine.status import Status
from fastcloze.engine.tasks.base import Part
from fastcloze.engine.tasks.score import Scoring
from fastcloze.errors import FastclozeError, require_choice

PRIMES = ["related", "unrelated"]
TRIPLE = ["target", *PRIMES]

_PRIME, _CONTEXT = "{prime}", "{context}"
_BUILT_IN = {"word": "{prime}. {context}", "sentence": "the next word is {prime}. {context}"}


def templates_by_name(scenarios: Sequence[str] | None, templates: Sequence[str]) -> dict[str, str]:
    """A user's template is its own name."""
    found = {}
    for name in get_args(Scenario) if scenarios is None else scenarios:
        require_choice("--scenario", name, get_args(Scenario))
        found[name] = _BUILT_IN[name]
    for template in templates:
        whole = template if _CONTEXT in template else f"{template.rstrip(' ')} {_CONTEXT}"
        has_blank = len(find_blanks(Strings.from_arrow(pa.array([whole])))[0])
        has_marker = re.search(r"\[CLS]|\[SEP]|</?s>|\{(?!prime}|context})\w*}", whole)
        if _PRIME not in whole or whole.count(_CONTEXT) > 1 or has_blank or has_marker:
            raise FastclozeError(
                f"--template {template!r} needs {_PRIME}, may have one {_CONTEXT}, and takes no "
                f"other placeholder, blank, [CLS] or [SEP]. For example: 'I thought of {_PRIME}.'"
            )
        found[template.strip()] = whole
    if not found:
        raise FastclozeError("There is no scenario to run. Give a --scenario or a --template.")
    return found


@dataclass(frozen=True, kw_only=True)
class Condition(Scoring):
    """The target's score after one kind of prime, or with no template, after none."""

    command = "prime"
    cure = "A row needs a target, two primes, and a context with one blank (___ or [MASK])."
    may_window = False  # It could cut off the prime.

    template: str | None = None
    prime_column: str | None = None

    def columns(self) -> dict[str, str]:
        return dict.fromkeys([*TRIPLE, "context"], "")

    def unrepeated_columns(self, names: list[str]) -> list[str]:
        return names

    def parts(self, table: pa.Table, encoder: Encoder) -> Iterator[Part]:
        contexts, targets = text_column(table, "context"), text_column(table, "target")
        if self.template and self.prime_column:
            given = text_column(table, self.prime_column).to_arrow()
            primes = Strings.from_arrow(pc.utf8_trim_whitespace(given))
            texts, spans = fill_blanks(_primed(self.template, primes, contexts), targets)
            spans = spans.flagged(np.diff(primes.offsets) == 0, Status.MISSING_VALUE)
            is_unknown = encoder.is_unscorable(encoder.tokenize(primes))
            spans = spans.flagged(is_unknown, Status.UNKNOWN_PRIME)
        else:
            texts, spans = fill_blanks(contexts, targets)
        for _, part in self.score_spans(texts, spans, encoder):
            yield part


def _primed(template: str, primes: Strings, contexts: Strings) -> Strings:
    """The prime goes inside a written [CLS] and [SEP]."""
    values = {_PRIME: primes.to_arrow(), _CONTEXT: contexts.between(*without_markers(contexts))}
    for placeholder in values:
        template = template.replace(placeholder, f"\0{placeholder}\0")
    return join(*(values.get(p, pa.scalar(p, pa.large_string())) for p in template.split("\0")))
