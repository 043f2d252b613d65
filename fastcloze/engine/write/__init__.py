"""Now `fastcloze.tables.write`."""
