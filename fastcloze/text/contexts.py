"""Make each row's context: from several columns, from a sentence in which the target is marked, or
by cutting a text down to a few words around each span."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from fastcloze.errors import FastclozeError, Option, OptionError
from fastcloze.ragged import Strings, join, split_by_cost
from fastcloze.tables.read.columns import WantedColumn, text_column
from fastcloze.text import spacing, typos
from fastcloze.text.cleaning import clean
from fastcloze.text.edits import Spans
from fastcloze.text.patterns import Pattern
from fastcloze.text.status import Status

_BRACES = re.compile(r"(\{\{|}}|\{[^{}]+}|[{}])")

_EXAMPLE = r"as in '\*+(.+?)\*+'"


def _parse_template(template: str, option: str = "context_template") -> tuple[list[str], list[str]]:
    """Return the columns of "{first} {second} ___.", and the texts around them."""
    names, texts = [], [""]
    for part in _BRACES.split(template):
        if part in {"{", "}"}:
            raise OptionError(
                Option(option),
                f"{template!r} has a brace without a column.",
                "Write a column as {name}, and a brace that is part of the text twice.",
            )
        if part in {"{{", "}}"}:
            texts[-1] += part[0]
        elif part.startswith("{"):
            names.append(part[1:-1])
            texts.append("")
        else:
            texts[-1] += part
    return names, texts


def fill_template(
    template: str, table: pa.Table, as_written: bool, *, trims: bool = True
) -> Strings:
    """A row with an empty cell gets an empty context, so that it is not scored without it.

    If it `trims`, a cell's stray spaces go where the template has a space of its own, or ends. A
    doubled space would change the scores of most models.
    """
    names, texts = _parse_template(template)
    parts, is_whole = [pa.repeat(texts[0], len(table))], np.ones(len(table), bool)
    padded = [" " + texts[0], *texts[1:]]
    padded[-1] += " "
    for at, name in enumerate(names):
        column = text_column(table, name)
        is_whole &= ~column.is_blank() & (as_written or ~typos.is_missing(column))
        cells = column.to_arrow()
        if trims and padded[at][-1:].isspace():
            cells = pc.utf8_ltrim_whitespace(cells)
        if trims and padded[at + 1][:1].isspace():
            cells = pc.utf8_rtrim_whitespace(cells)
        parts += [cells, texts[at + 1]]
    return Strings.from_arrow(pc.if_else(is_whole, join(*parts).to_arrow(), None))


def require_one_context(is_column_named: bool, template: str | None) -> None:
    if template is not None and is_column_named:
        raise FastclozeError(
            f"Give {Option('context_column')} or {Option('context_template')}, not both."
        )


def template_columns(template: str | None, option: str) -> list[WantedColumn]:
    names = dict.fromkeys(_parse_template(template or "", option)[0])
    return [WantedColumn(name, Option(option)) for name in names]


def context_columns(column: str | None, template: str | None) -> list[WantedColumn]:
    """List the columns that the contexts come from."""
    if template is not None:
        return template_columns(template, "context_template")
    return [] if column is None else [WantedColumn(column, Option("context_column"))]


def contexts_of(
    table: pa.Table, column: str | None, template: str | None, *, as_written: bool
) -> Strings:
    if template is not None:
        return fill_template(template, table, as_written)
    return text_column(table, column or "")


def require_one_group(pattern: str) -> None:
    n_groups = Pattern("target_pattern", pattern).require_valid(f"Write it {_EXAMPLE}.")
    if n_groups != 1:
        raise OptionError(
            Option("target_pattern"),
            f"needs one group, around the target, {_EXAMPLE}.",
            "Write any other group as (?:...).",
        )


def take_out_targets(
    sentences: Strings, pattern: str, *, as_written: bool
) -> tuple[Strings, pa.Array, np.ndarray]:
    """Return the sentences with a blank in place of their match, the targets and statuses."""
    find, contexts, targets, status = Pattern("target_pattern", pattern).matches, [], [], []
    sentences = sentences if as_written else clean(sentences)
    for sentence in sentences.to_arrow().to_pylist():
        matches = [match for match in find(sentence) if (match[1] or "").strip()]
        target, fault = None, Status.MULTIPLE_BLANKS if matches else Status.NO_BLANK
        if len(matches) == 1:
            (match,), fault = matches, Status.OK
            before, after = sentence[: match.start()], sentence[match.end() :]
            target = match[1].strip()
            if _leaves_a_mark(match) and not as_written:
                fault = Status.UNKNOWN_TARGET
            # A space inside the marks stays only where the words would otherwise run together.
            before += " " if match[1][0].isspace() and before[-1:].isalnum() else ""
            after = f" {after}" if match[1][-1].isspace() and after[:1].isalnum() else after
            sentence = f"{before}[MASK]{after}"
        contexts.append(sentence)
        targets.append(target)
        status.append(fault)
    blanked = Strings.from_arrow(pa.array(contexts, pa.string()))
    is_missing = sentences.is_blank() | (False if as_written else typos.is_missing(sentences))
    faults = np.where(is_missing, Status.MISSING_VALUE, status).astype(np.int8)
    return blanked, pa.array(targets, pa.string()), faults


def _leaves_a_mark(match: regex.Match) -> bool:
    """Whether the marks stand twice, as in `**spoon**` where the pattern has one star a side."""
    sentence, (start, end), (first, last) = match.string, match.span(), match.span(1)
    opening, closing = sentence[start:first].strip(), sentence[last:end].strip()
    before, target, after = sentence[:start], match[1].strip(), sentence[end:]
    is_doubled = opening and (target.startswith(opening) or before.endswith(opening))
    return bool(is_doubled and closing and (target.endswith(closing) or after.startswith(closing)))


def limited_contexts(
    texts: Strings,
    spans: Spans,
    words: Spans,
    n_before: int,
    n_after: int,
    max_bytes: int,
    added_bytes: np.ndarray,
) -> Iterator[tuple[slice, Strings, Spans]]:
    """Cut a short text around each span, and yield them in groups that fit `max_bytes`.

    `added_bytes` are those that each will have put before it.
    A part of one of the `words` that touches the span, such as a quote mark, counts as a word.
    """
    text_start, text_end = texts.starts[spans.row], texts.ends[spans.row]
    word_starts, word_ends = np.append(-1, words.start), np.append(words.end, len(texts.data))
    first = np.searchsorted(words.start, spans.start) - n_before  # The first word that is kept.
    first_start = word_starts[(first + 1).clip(0, len(words.start))]
    start = np.where(word_starts[first.clip(0)] >= text_start, first_start, text_start)
    last = np.searchsorted(words.end, spans.end, "right") + n_after - 1
    end = np.minimum(word_ends[last.clip(0, len(words.end))], text_end) if n_after else spans.end

    is_ok = spans.status == Status.OK
    start, end = start * is_ok, end * is_ok
    for some in split_by_cost(end - start + added_bytes, max_bytes):
        cut = texts.gather(start[some], end[some])
        within = (np.array([spans.start[some], spans.end[some]]) - start[some]) * is_ok[some]
        moved = within + cut.starts
        yield some, cut, Spans(np.arange(len(cut)), moved[0], moved[1], spans.status[some])


def has_uncounted_words(texts: Strings, spans: Spans) -> np.ndarray:
    """Return a mask of the cut texts in which white space does not part the words."""
    is_uncounted = spacing.count_unspaced(texts, texts.starts, texts.ends) > 0
    for at in np.flatnonzero(is_uncounted):
        sides = (texts.starts[at], spans.start[at]), (spans.end[at], texts.ends[at])
        before, after = (texts.text(*side) for side in sides)
        touches = any(map(spacing.is_in_unspaced_text, before[-1:] + after[:1]))
        is_uncounted[at] = touches or any(
            map(spacing.looks_like_a_phrase, f"{before} {after}".split())
        )
    return is_uncounted
