"""Released programs may import these names from here."""

from fastcloze.engine.api import Engine as Core
from fastcloze.engine.job import Report

__all__ = ["Core", "Report"]
