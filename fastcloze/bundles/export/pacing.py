"""Say now and then how far a long export has come."""

import re
import time
from collections.abc import Callable

from fastcloze.errors import log
from fastcloze.models.weights import NamedTensors

_EVERY_SECONDS = 10


def pacer() -> Callable[[str], None]:
    """Make a function that logs its message, unless the last one was logged a moment ago."""
    last = time.monotonic()

    def say(message: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _EVERY_SECONDS:
            last = time.monotonic()
            log.info(message)

    return say


def with_progress(tensors: NamedTensors, n_layers: int) -> NamedTensors:
    """Pass tensors on, and say which layer they have reached."""
    say = pacer()
    for name, tensor in tensors:
        if layer := re.match(r"(\d+)\.", name):
            say(f"Converting the weights: layer {int(layer[1]) + 1} of {n_layers}.")
        yield name, tensor
        del tensor  # Before the next is read: a table can take gigabytes.
