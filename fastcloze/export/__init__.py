"""Checkpoint -> bundle (weights, tokenizer, self-check), and the graphs that run on it."""
