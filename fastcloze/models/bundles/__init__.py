"""A bundle is the folder that holds all that a run needs of a model. `export/` makes one."""
