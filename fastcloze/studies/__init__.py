"""Studies on top of the engine: polars over its output, and figures."""
