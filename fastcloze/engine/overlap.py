"""Let one stage of the pipeline work ahead of the next in a thread of its own, and time them."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05
_ITEMS_AHEAD = 2  # One waits while the next is made, which bounds the memory.


class Overlap:
    """Leaving the block, for any reason, stops every stage and waits for it."""

    def __init__(self) -> None:
        self._is_stopping, self._lock = False, threading.Lock()
        self._threads: set[ThreadPoolExecutor] = set()
        self.seconds: dict[str, float] = {}

    def __enter__(self) -> "Overlap":
        return self

    def __exit__(self, *failure: object) -> None:
        with self._lock:
            self._is_stopping = True
        for thread in list(self._threads):
            thread.shutdown(cancel_futures=True)

    def check(self) -> None:
        """A stage calls this during long work. It raises if the pipeline is stopping."""
        if self._is_stopping:
            raise CancelledError

    def ahead(self, items: Iterable[T]) -> Iterator[T]:
        """Start to make the items, none of which may be None, in another thread."""
        thread = ThreadPoolExecutor(1, "fastcloze-stage")
        ask = partial(thread.submit, next, iter(items), None)
        with self._lock:  # A stage may start another.
            self.check()
            self._threads.add(thread)
            asked = deque(ask() for _ in range(_ITEMS_AHEAD))

        def consume() -> Iterator[T]:
            while (item := self._result(asked.popleft())) is not None:
                asked.append(ask())
                yield item
            self._threads.remove(thread)

        return consume()

    def each_ahead(self, groups: Iterable[Iterable[T]]) -> Iterator[T]:
        """Make each group's items in a thread of its own, for up to three groups at once."""
        return chain.from_iterable(self.ahead(map(self.ahead, groups)))

    def _result(self, future: Future[Any]) -> Any:
        while not wait([future], _POLL_SECONDS).done:
            self.check()
        return future.result()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the block's time to that of a stage, which is summed over all of its threads."""
        started = time.perf_counter()
        yield
        with self._lock:
            self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - started

    def timed(self, stage: str, items: Iterable[T]) -> Iterator[T]:
        """Time the making of each item, none of which may be None."""
        source = iter(items)
        while True:
            with self.timing(stage):
                item = next(source, None)
            if item is None:
                return
            yield item
