"""What the figures of the studies and of the benchmark share."""
