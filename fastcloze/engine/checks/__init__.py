"""What is checked before a run: its input, its precision, its process and its earlier shards."""
