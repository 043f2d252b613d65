"""Text -> token ids, and the masked sequences to run."""
