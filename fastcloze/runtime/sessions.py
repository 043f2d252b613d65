"""Open a model's graphs when they are first needed, and keep them open."""

import ctypes
import platform
import threading

from fastcloze.models.graph import Body, Graph
from fastcloze.runtime.backends import Backend, Session
from fastcloze.runtime.cgroups import free_memory


class Sessions:
    def __init__(self, backend: Backend, max_open_bodies: int) -> None:
        self._backend, self._max_open_bodies = backend, max_open_bodies
        self._opening = threading.Lock()
        self.by_graph: dict[Graph, Session] = {}  # The least recently used comes first.
        self.concurrent_batches = 1  # The batches that the open graphs expect at once.

    def open(self, graph: Graph) -> Session:
        """Give the graph's session, which may be open already."""
        with self._opening:
            if graph not in self.by_graph and type(graph) is Body:
                self._close_old_bodies(graph.weights.path.stat().st_size)
            session = self.by_graph.pop(graph, None) or self._backend.open(
                graph, self.concurrent_batches
            )
            self.by_graph[graph] = session
        return session

    def close(self) -> None:
        with self._opening:
            self.by_graph.clear()
        # glibc would keep the freed weights, so each reopening would add a copy of the model.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL("libc.so.6").malloc_trim(0)

    def _close_old_bodies(self, weight_bytes: int) -> None:
        has_free_memory = free_memory() > 3 * weight_bytes
        n_kept = self._max_open_bodies - 1 if has_free_memory else 0
        bodies = [graph for graph in self.by_graph if type(graph) is Body]
        for graph in bodies[::-1][n_kept:]:
            del self.by_graph[graph]
