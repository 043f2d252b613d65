"""Released programs may import this name from here."""

from fastcloze.tables.read.options import ReadOptions

__all__ = ["ReadOptions"]
