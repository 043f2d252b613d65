"""Text that the model sees before a row's own, and that is not scored: --prefix and --chat."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.errors import Option, OptionError, first_line
from fastcloze.models.bundles.special_tokens import ChatTemplate
from fastcloze.ragged import Strings, join, matches
from fastcloze.text.edits import Spans


@dataclass(frozen=True)
class Prefixes:
    """A prefix for each row or span. An empty one stands for a missing cell."""

    coded: pa.DictionaryArray | None = None  # None if the run has no prefix.

    def __getitem__(self, some: slice | np.ndarray) -> "Prefixes":
        if self.coded is None:
            return self
        return Prefixes(self.coded[some] if isinstance(some, slice) else self.coded.take(some))

    @property
    def texts(self) -> Strings | None:
        return None if self.coded is None else Strings.from_arrow(self.coded.dictionary_decode())

    def sizes(self, count: int) -> np.ndarray:
        """Return the bytes of each of the `count` prefixes."""
        if self.coded is None:
            return np.zeros(count, np.int64)
        return np.diff(Strings.from_arrow(self.coded.dictionary).offsets)[self.coded.indices]

    def is_missing(self, count: int) -> np.ndarray:
        return (self.sizes(count) == 0) & (self.coded is not None)

    def rewritten(self, rewrite: Callable[[str], str]) -> "Prefixes":
        """Rewrite each distinct prefix once."""
        if self.coded is None:
            return self
        texts = [text and rewrite(text) for text in self.coded.dictionary.to_pylist()]
        rewritten = pa.array(texts, pa.large_string())
        return Prefixes(pa.DictionaryArray.from_arrays(self.coded.indices, rewritten))

    def with_spaces(self, where: np.ndarray) -> "Prefixes":
        """End those prefixes with a space, unless they are missing or end in white space."""
        if self.coded is None or not where.any():
            return self
        plain = self.coded.dictionary
        spaced = join(plain, pc.if_else(matches(plain, r"[^\s\p{Zs}]\z"), " ", "")).to_arrow()
        indices = self.coded.indices.to_numpy() + len(plain) * where
        return Prefixes(pa.DictionaryArray.from_arrays(indices, pa.concat_arrays([plain, spaced])))

    def by_text(self, texts: Strings, spans: Spans) -> tuple[Strings, Spans, "Prefixes"]:
        """Go from a prefix for each span to one for each text, with a copy of it for each."""
        if self.coded is None:
            return texts, spans, self
        keys = spans.row * len(self.coded.dictionary) + self.coded.indices.to_numpy()
        _, first, row = np.unique(keys, return_index=True, return_inverse=True)
        repeated = Strings.from_arrow(texts.to_arrow().take(spans.row[first]))
        moved = spans.moved(repeated.starts[row] - texts.starts[spans.row])
        return repeated, Spans(row, moved.start, moved.end, moved.status), self[first]


NO_PREFIXES = Prefixes()


def chat_prompt(chat: ChatTemplate, date: str | None, *turns: str) -> str:
    """Return what transformers' `apply_chat_template` does for the user's turn, with
    `add_generation_prompt`, or for that turn and the assistant's."""
    now = datetime.fromisoformat(date) if date else datetime.now()
    messages = zip(("user", "assistant"), turns, strict=False)
    try:
        return str(
            _compiled(chat["template"]).render(
                messages=[{"role": role, "content": content} for role, content in messages],
                tools=None,
                documents=None,
                add_generation_prompt=len(turns) == 1,
                strftime_now=now.strftime,
                **chat["tokens"],
            )
        )
    except Exception as error:
        raise OptionError(
            Option("chat", True),
            f"fails in this model's chat template ({first_line(error)}).",
            f"Drop it, and write the whole prompt in {Option('prefix')}.",
        ) from error


def spaces_its_answers(chat: ChatTemplate, date: str | None) -> bool:
    """Whether the template writes a space between its prompt and an answer, as Llama 2's does."""
    with suppress(OptionError):
        return chat_prompt(chat, date, "a", "b").startswith(chat_prompt(chat, date, "a") + " b")
    return False


@cache
def _compiled(template: str) -> Any:
    """A template is a stranger's code, so it runs in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> None:
        raise ValueError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"], environment.globals["raise_exception"] = tojson, raise_exception
    # A `generation` block only marks the assistant's text for training.
    return environment.from_string(
        re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    )
