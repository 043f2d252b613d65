"""Read any table, and write and scan shards. This package knows nothing of models."""
