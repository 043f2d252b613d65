"""Under the dry run, make several runs in one process and save the log of each.

Usage: python -m tests.cuda.trace OUT.json RUNS, where RUNS is JSON:
{name: [model, engine options, method, data, method options]}
"""

import json
import os
import sys
from pathlib import Path

from fastcloze import Engine
from fastcloze.runtime.device import Gpu
from tests.support.dry_run import events

Gpu.max_compared_targets = 64  # So that the small vocabularies reach the ranking by a sort.
log, traces = Path(os.environ["CUDA_DRY_RUN_LOG"]), {}
for name, (model, engine_options, method, data, options) in json.loads(sys.argv[2]).items():
    engine = Engine(model, device="cuda", self_check=False, **engine_options)
    getattr(engine, method)(data, **options)  # Loads the weights, which is not of interest.
    start = log.stat().st_size
    getattr(engine, method)(data, **options)
    traces[name] = events(log, start)
Path(sys.argv[1]).write_text(json.dumps(traces))
