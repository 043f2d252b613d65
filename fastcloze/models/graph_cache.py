"""Keep built graphs, because importing ONNX's libraries takes longer than a small run."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import onnxruntime

from fastcloze.files import cache_folder, checksum, keep_cached, text_checksum
from fastcloze.kernels.build import library_name
from fastcloze.models.graph import Graph

_MAX_GRAPHS = 200


def serialized(graph: Graph, uses_kernels: bool = False) -> bytes:
    """A file begins with the checksum of its key and content, so no other graph can pass for it."""
    model, weights = graph.architecture, graph.weights
    made_from = model.config, weights.path.name, weights.checksum
    key = text_checksum(_source(), made_from, graph, uses_kernels)
    path = cache_folder() / "graphs" / key
    with suppress(OSError):
        seal, _, content = path.read_bytes().partition(b"\n")
        if seal == _seal(key, content):
            return content
    content = graph.serialize(uses_kernels)
    keep_cached(path, _seal(key, content) + b"\n" + content, _MAX_GRAPHS)
    return content


def _seal(key: str, content: bytes) -> bytes:
    return text_checksum(key, content).encode()


@cache
def _source() -> str:
    """All code that builds graphs is in this package, and any change to it or to the kernels
    outdates them."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return text_checksum(onnxruntime.__version__, library_name(), *map(checksum, files))
