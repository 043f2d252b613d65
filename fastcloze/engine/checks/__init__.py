"""What is checked before a run: its input, its precision and its process."""
