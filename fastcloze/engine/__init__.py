"""Run a task with models. Start at `api.py`, which leads to `run.py` and then `pipeline.py`."""
