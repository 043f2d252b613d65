"""Other tools that give the same numbers, to be timed beside ours. They need the `peers` extra."""
