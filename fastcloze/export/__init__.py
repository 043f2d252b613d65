"""Turn a checkpoint into a bundle, and keep bundles in the cache. Start at `cache.py`."""
