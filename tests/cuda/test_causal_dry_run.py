"""What the real CUDA provider does with causal models. A node left on the CPU fails the run."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.checkpoints import CAUSAL_KINDS, CAUSAL_POSITIONS, LAYERS, write_checkpoint
from tests.support.dry_run import copied_back_bytes, dry_run, is_attention, needs_dry_run
from tests.support.helpers import ROOT

pytestmark = needs_dry_run
LOCAL_LAYERS = {"mistral": (0, 1, 2), "qwen3": (1, 2), "gemma2": (0, 2), "gemma3_text": (0, 2)}
LOCAL_LAYERS["olmo3"] = 0, 2

BATCHES = """
import json, os, pathlib, sys
import numpy as np
from fastcloze.runtime.self_check.probes import causal_probe
from fastcloze.models.batch import Outputs
from fastcloze.runtime.device import Gpu
from tests.support.causal_variants import open_network, plain_batch, tree_batch
from tests.support.dry_run import events

log, traces = pathlib.Path(os.environ["CUDA_DRY_RUN_LOG"]), {}
for folder in map(pathlib.Path, sys.argv[1:]):
    for precision in "fp16", "fp32":
        network = open_network(folder, precision, Gpu(0))
        network.prepare(Outputs(log_prob=True))
        batches = {"plain": plain_batch(), "tree": tree_batch()}
        batches["long"] = causal_probe(np.arange(104, dtype=np.int32))
        for name, batch in batches.items():
            start = log.stat().st_size
            network.run(batch, Outputs(log_prob=True))
            traces[f"{folder.name} {precision} {name}"] = events(log, start)
print(json.dumps(traces))
"""


@pytest.fixture(
    scope="module", params=[80, *(pytest.param(sm, marks=pytest.mark.full) for sm in (75, 90))]
)
def sm(request):
    return request.param


@pytest.fixture(scope="module")
def traces(sm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("causal")

    def longer(tensors):
        for name in [name for name in tensors if "wpe" in name or "positions" in name]:
            tensors[name] = np.pad(tensors[name], [(0, 4096 - CAUSAL_POSITIONS), (0, 0)])

    limit = {"n_positions": 4096, "max_position_embeddings": 4096}
    models = [write_checkpoint(folder / kind, kind, edit=longer, **limit) for kind in CAUSAL_KINDS]
    command = [*dry_run("--sm", sm, "--log", folder / "log"), sys.executable, "-c", BATCHES]
    done = subprocess.run([*command, *models], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("kind", CAUSAL_KINDS)
def test_attention_is_fused_and_only_the_scores_come_back(traces, sm, kind, precision):
    for batch, n_readouts in {"plain": 9, "tree": 9, "long": 3}.items():
        log = traces[f"{kind} {precision} {batch}"]
        # Flash attention has no fp32 form, in which two families always attend, and takes no mask.
        may_flash = (batch, precision) == ("long", "fp16") and "neo" not in kind and sm >= 80
        is_flash = [
            may_flash and layer not in LOCAL_LAYERS.get(kind, ()) for layer in range(LAYERS)
        ]
        assert ["flash" in event for event in filter(is_attention, log)] == is_flash
        assert copied_back_bytes(log) == 4 * n_readouts
        assert not [event for event in log if event.startswith("call cudnn")]


@pytest.mark.parametrize("kind", CAUSAL_KINDS)
def test_the_head_is_one_launch_for_every_family(traces, kind):
    work = [e for e in traces[f"{kind} fp16 plain"] if e.startswith(("gemm", "kernel", "memset"))]
    assert work[-2].startswith("gemm m=9 ")
    assert work[-1] == "kernel nvrtc grid=9,1,1 block=256,1,1 fused_head_float16"


def test_a_gpt2_layer_launches_eight_kernels_beside_its_matmuls_and_attention(traces):
    log = traces["gpt2 fp16 long"]
    first, second = [at for at, event in enumerate(log) if is_attention(event)][:2]
    kinds = [event.split()[0] for event in log[first:second] if "flash_fwd" not in event]
    assert (kinds.count("gemm"), kinds.count("kernel")) == (6, 8)
