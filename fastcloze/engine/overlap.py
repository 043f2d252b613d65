"""Let one stage of the pipeline work ahead of the next in a thread of its own, and time them."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from types import TracebackType
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05
_END = object()


class _StoppedError(Exception):
    pass


class Overlap:
    """Leaving the block, for any reason, stops every stage and waits for it."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._starting = threading.Lock()
        self._threads: list[threading.Thread] = []
        self.seconds: dict[str, float] = {}

    def __enter__(self) -> "Overlap":
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        with self._starting:
            self._stopping.set()
        for thread in self._threads:
            thread.join()

    def check(self) -> None:
        """A stage calls this during long work. It raises if the pipeline is stopping."""
        if self._stopping.is_set():
            raise _StoppedError

    def ahead(self, items: Iterable[T]) -> Iterator[T]:
        """Make the items in another thread. Only one waits at a time, which bounds the memory."""
        channel: queue.Queue[Any] = queue.Queue(1)
        thread = threading.Thread(target=self._produce, args=(items, channel), daemon=True)
        with self._starting:  # A stage may start another.
            self.check()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        return self._consume(channel)

    def each_ahead(self, groups: Iterable[Iterable[T]]) -> Iterator[T]:
        """Make each group's items in a thread of its own, for up to three groups at once."""
        return chain.from_iterable(self.ahead(map(self.ahead, groups)))

    def _produce(self, items: Iterable[T], channel: queue.Queue[Any]) -> None:
        try:
            try:
                for item in items:
                    self._put(channel, item)
                self._put(channel, _END)
            except BaseException as error:
                self._put(channel, error)
        except _StoppedError:
            pass

    def _put(self, channel: queue.Queue[Any], item: object) -> None:
        while True:
            self.check()
            try:
                return channel.put(item, timeout=_POLL_SECONDS)
            except queue.Full:
                continue

    def _consume(self, channel: queue.Queue[Any]) -> Iterator[Any]:
        while True:
            self.check()
            try:
                item = channel.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if item is _END:
                return
            if isinstance(item, BaseException):
                raise item
            yield item

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the block's time to that of a stage, which is summed over all of its threads."""
        started = time.perf_counter()
        yield
        with self._starting:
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
