"""Several devices, on Ray. The shard stays the unit of work. See docs/gpu.md."""
