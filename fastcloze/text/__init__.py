"""From cells to texts, spans and tokens, with each row's status and notes."""
