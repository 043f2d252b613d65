"""Find targets that are marked inside whole sentences, as in `a cup of *tea*`."""

import re

import numpy as np
import pyarrow as pa

from fastcloze.engine.encode.status import Status
from fastcloze.errors import FastclozeError, log, option
from fastcloze.tables.ragged import Strings

_EXAMPLE = r"as in '\*+(.+?)\*+'"


def require_one_group(pattern: str) -> None:
    try:
        n_groups = re.compile(pattern).groups
    except re.error as error:
        raise FastclozeError(
            f"{option('target_pattern')} is not a regular expression ({error}). Write it "
            f"{_EXAMPLE}."
        ) from None
    if n_groups != 1:
        raise FastclozeError(
            f"{option('target_pattern')} needs one group, around the target, {_EXAMPLE}. Write any "
            "other group as (?:...)."
        )


def take_out_targets(sentences: Strings, pattern: str) -> tuple[Strings, pa.Array, np.ndarray]:
    """Give each sentence with a blank in place of its one match, that target, and a status."""
    find, contexts, targets, status = re.compile(pattern).finditer, [], [], []
    for sentence in sentences.to_arrow().to_pylist():
        matches = [match for match in find(sentence) if (match[1] or "").strip()]
        target, fault = None, Status.MULTIPLE_BLANKS if matches else Status.NO_BLANK
        if len(matches) == 1:
            (match,), fault = matches, Status.OK
            before, after, target = (
                sentence[: match.start()],
                sentence[match.end() :],
                match[1].strip(),
            )
            if (
                match.start(1) > match.start()
                and target[0] == match[0][0]
                and not target[0].isalnum()
            ):
                log.warning(
                    f"Some targets begin with {target[0]!r}, as their mark does, and are scored "
                    f"with it. If a mark may be doubled, write {option('target_pattern')} "
                    f"{_EXAMPLE}."
                )
            # A space inside the marks stays only where the words would otherwise run together.
            before += " " * (match[1][0].isspace() and before[-1:].isalnum())
            sentence = (
                f"{before}[MASK]{' ' * (match[1][-1].isspace() and after[:1].isalnum())}{after}"
            )
        contexts.append(sentence)
        targets.append(target)
        status.append(fault if sentence.strip() else Status.MISSING_VALUE)
    blanked = Strings.from_arrow(pa.array(contexts, pa.string()))
    return blanked, pa.array(targets, pa.string()), np.array(status, np.int8)
