"""Released programs may import these names from here."""

from fastcloze.tables.footer import provenance, scan

__all__ = ["provenance", "scan"]
