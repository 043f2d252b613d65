"""Now `fastcloze.tables.read`."""
