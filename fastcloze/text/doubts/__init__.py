"""What makes a table doubtful as a whole, so that none of it is scored. See docs/text.md."""

import re
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
from tokenizers import Tokenizer

from fastcloze.errors import FastclozeError, Option
from fastcloze.ragged import Strings, matches
from fastcloze.text.typos import is_special

_MOST_MARKERS = 30


@dataclass
class Doubts:
    """The first fault of each kind in an input. Each of them stops a run."""

    faults: dict[str, str] = field(default_factory=dict)  # By kind.
    markers: dict[str, int] = field(default_factory=dict)  # Each one's first row.
    allowed: Container[str] = ()  # These are no faults, whatever the model.
    ignored: str | None = None  # The pattern that the user has given for markers.
    is_certain: bool = False  # One of them stops even a run of the text as it is written.

    def add(self, kind: str, row: int, problem: str) -> None:
        self.faults.setdefault(kind, f"Row {row:,} (counting from 0) {problem}")

    def add_markers(self, texts: Strings, pattern: str, first_row: int) -> None:
        """Note the markers in these rows. Whether they are faults depends on the model."""
        rows = np.flatnonzero(matches(texts.to_arrow(), pattern))
        for row, text in zip(rows.tolist(), texts.to_arrow().take(rows).to_pylist(), strict=True):
            for match in re.finditer(pattern, text):
                if match[0] not in self.allowed:
                    self.markers.setdefault(match[0], first_row + row)
            if len(self.markers) >= _MOST_MARKERS:
                return

    def refuse(self, *tokenizers: Tokenizer) -> None:
        """Raise one error with every fault. Markers count only against models' tokenizers."""
        faults = list(self.faults.values())
        unknown = [m for m in self.markers if not all(is_special(m, t) for t in tokenizers)]
        if unknown:
            pattern = "|".join(filter(None, [self.ignored, *map(re.escape, unknown)]))
            faults.append(
                f"Row {self.markers[unknown[0]]:,} (counting from 0) holds {unknown[0]}, which is "
                "neither a word nor one of this model's tokens. To hide such markers from the "
                f"model, add {Option('ignore', pattern)}."
            )
        if faults:
            hint = f"If the table is meant as it is, add {Option('as_written', True)}."
            raise FastclozeError(" ".join(faults), "" if self.is_certain else hint)
