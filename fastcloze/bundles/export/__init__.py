"""Turn a checkpoint into a bundle: its weights, tokenizer and self-check sentences."""
