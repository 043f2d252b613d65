"""Bundles, which hold all that a run needs of a model, and their cache. `export/` makes them."""
