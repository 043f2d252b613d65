"""Say now and then how far a long export has come."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from fastcloze.errors import log

_Part = TypeVar("_Part")
_EVERY_SECONDS = 10


def with_progress(
    parts: Iterable[tuple[str, _Part]], n_layers: int, doing: str = "Converting the weights"
) -> Iterator[tuple[str, _Part]]:
    """Pass a model's named parts on, and log the layer number with which their names begin."""
    last = time.monotonic()
    for name, part in parts:
        layer = name.partition(".")[0]
        if layer.isdigit() and time.monotonic() - last >= _EVERY_SECONDS:
            last = time.monotonic()
            log.info(f"{doing}: layer {int(layer) + 1} of {n_layers}.")
        yield name, part
        del part  # Before the next is read: a table can take gigabytes.
