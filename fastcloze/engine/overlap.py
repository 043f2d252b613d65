"""Let one stage of the pipeline work ahead of the next, in a thread of its own."""

import queue
import threading
from collections.abc import Iterable, Iterator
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

    def __enter__(self) -> "Overlap":
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        with self._starting:
            self._stopping.set()
        for thread in self._threads:
            thread.join()

    def check(self) -> None:
        """For a stage to call during long work."""
        if self._stopping.is_set():
            raise _StoppedError

    def ahead(self, items: Iterable[T]) -> Iterator[T]:
        """One finished item waits, and items are bounded in bytes, so memory is too."""
        channel: queue.Queue[Any] = queue.Queue(1)
        thread = threading.Thread(target=self._produce, args=(items, channel), daemon=True)
        with self._starting:  # A stage may start another.
            self.check()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        return self._consume(channel)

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
