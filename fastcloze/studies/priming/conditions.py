"""Put a prime before a context, by a built-in scenario or a user's template, and score it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.engine.objectives import objective_of
from fastcloze.engine.options import ScoringOptions
from fastcloze.engine.tasks.base import OutputSlice
from fastcloze.engine.tasks.scoring import Scoring
from fastcloze.errors import FastclozeError, Option, OptionError, require_choice
from fastcloze.ragged import Strings, join
from fastcloze.tables.read.columns import WantedColumn, text_column
from fastcloze.text.blanks import count_blanks, has_blank
from fastcloze.text.cleaning import clean
from fastcloze.text.edits import Edited
from fastcloze.text.status import Status
from fastcloze.text.tokens import Encoder
from fastcloze.text.typos import is_missing

PRIMES = ["related", "unrelated"]
TRIPLE = ["target", *PRIMES]

_PRIME, _CONTEXT = "{prime}", "{context}"
_BUILT_IN = {"word": "{prime}. {context}", "sentence": "the next word is {prime}. {context}"}


def templates_by_name(scenarios: Sequence[str] | None, templates: Sequence[str]) -> dict[str, str]:
    """A user's template is its own name."""
    by_name = {}
    for name in _BUILT_IN if scenarios is None else scenarios:
        require_choice(Option("scenario"), name, _BUILT_IN)
        by_name[name] = _BUILT_IN[name]
    for template in templates:
        whole = template if _CONTEXT in template else f"{template.rstrip(' ')} {_CONTEXT}"
        has_marker = re.search(r"\[CLS]|\[SEP]|</?s>|\{(?!prime}|context})\w*}", whole)
        if _PRIME not in whole or whole.count(_CONTEXT) > 1 or count_blanks(whole) or has_marker:
            raise OptionError(
                Option("template"),
                f"{template!r} needs {_PRIME}, may have one {_CONTEXT}, and takes no other "
                "placeholder, blank, [CLS] or [SEP].",
                f"For example: 'I thought of {_PRIME}.'",
            )
        by_name[template.strip()] = whole
    if not by_name:
        raise FastclozeError(
            "There is no scenario to run.",
            f"Give a {Option('scenario')} or a {Option('template')}.",
        )
    return by_name


@dataclass(frozen=True, kw_only=True)
class ConditionOptions(ScoringOptions):
    template: str | None = None
    prime_column: str | None = None
    # None stands for the usual name, which is how stored studies have it.
    context_column: str | None = None
    target_column: str | None = None


@dataclass(frozen=True)
class Condition(Scoring):
    """The target's score after one kind of prime, or with no template, after none."""

    options: ConditionOptions = field(default_factory=ConditionOptions)

    command = "prime"
    hint = "A row needs a target, two primes, and a context with one blank (___ or [MASK])."
    may_window = False  # It could cut off the prime.

    def columns(self) -> list[WantedColumn]:
        names = (
            self.options.context_column or "context",
            self.options.target_column or "target",
            self.options.prime_column,
        )
        return [WantedColumn(name) for name in names if name]

    def left_out(self, names: list[str]) -> list[str]:
        return names

    def slices(self, table: pa.Table, encoder: Encoder) -> Iterator[OutputSlice]:
        contexts = text_column(table, self.options.context_column or "context")
        targets = text_column(table, self.options.target_column or "target")
        objective = objective_of(encoder, self.settings)
        template, as_written = self.options.template, self.options.as_written
        if template and self.options.prime_column:
            if not objective.sees_both_sides and _PRIME not in template.partition(_CONTEXT)[0]:
                raise OptionError(
                    Option("template"),
                    f"{template!r} has the prime after the blank, where a causal model never sees "
                    "it.",
                    f"Put {_PRIME} before {_CONTEXT}.",
                )
            given = text_column(table, self.options.prime_column)
            given = given if as_written else clean(given)
            primes = Strings.from_arrow(pc.utf8_trim_whitespace(given.to_arrow()))
            bare = objective.read(Edited(contexts)).texts.to_arrow()
            texts, spans, notes = objective.fill(_primed(template, primes, bare), targets)
            if not template.endswith(_CONTEXT):  # Then a causal model needs the blank written.
                spans = spans.flagged(~has_blank(contexts), Status.NO_BLANK)
            is_lost = primes.is_blank() | (False if as_written else is_missing(primes))
            spans = spans.flagged(is_lost, Status.MISSING_VALUE)
            is_unknown = encoder.is_unscorable(encoder.tokenize(primes))
            spans = spans.flagged(is_unknown, Status.UNKNOWN_PRIME)
        else:
            texts, spans, notes = objective.fill(contexts, targets)
        for _, output in self.score_targets(texts, spans, encoder, notes):
            yield output


def _primed(template: str, primes: Strings, contexts: pa.Array) -> Strings:
    """The prime goes inside a written [CLS] and [SEP]."""
    values = {_PRIME: primes.to_arrow(), _CONTEXT: contexts}
    for placeholder in values:
        template = template.replace(placeholder, f"\0{placeholder}\0")
    return join(*(values.get(part, part) for part in template.split("\0")))
