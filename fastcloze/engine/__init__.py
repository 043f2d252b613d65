"""Run a task on a model. Start at `api.py`, which leads to `job.py` and then to `pipeline.py`."""
