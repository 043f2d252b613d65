"""An engine on the real CUDA provider: its self-check, its memory and its settings."""

import json
import subprocess
import sys

import pytest

from fastcloze import Engine
from tests.support.checkpoints import KINDS, write_checkpoint
from tests.support.dry_run import dry_run, needs_dry_run
from tests.support.helpers import BASE, ROOT

pytestmark = needs_dry_run

TRACED = ROOT / "tests" / "stored" / "v1" / "traced"
USES_TF32 = {("gpt_neox", "fp16"): "1", ("gpt_neo", "fp16"): "1"}
USES_TF32 |= {("gpt_neox", "fp32"): "0", ("gpt2", "fp16"): "0"}


def run_cases(cases, folder, *options):
    """Run functions of cases.py in one process, in order, and give their results by name."""
    script = [sys.executable, "-m", "tests.cuda.cases", json.dumps(cases, default=str)]
    command = [*dry_run("--log", folder / "log", *options), *script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def found(tiny_model, checkpoint, tmp_path_factory):
    def huge(tensors):
        tensors["bert.encoder.layer.0.output.dense.weight"][0, 0] = 1e6

    folder = tmp_path_factory.mktemp("cases")
    Engine(BASE, device="cpu")  # Puts the pinned commit in the cache that both processes share.
    cases = {
        "unloading": ["unloading", tiny_model, 2],
        "large": ["unloading", BASE, 1],
        "turns": ["taking_turns", tiny_model],
        "default": ["settings", tiny_model, None],
        "spinning": ["settings", tiny_model, "spin,one-run"],
        "traced": ["settings", TRACED, None],
        "fp32": ["tensor_float", tiny_model, "fp32"],
        "tf32": ["tensor_float", tiny_model, "tf32"],
        "overflow": ["tensor_float", write_checkpoint(folder / "huge", edit=huge), None],
        "cpu node": ["with_a_cpu_node", tiny_model],
    }
    for kind, precision in USES_TF32:
        cases[f"{kind} {precision}"] = ["tensor_float_in_the_layers", checkpoint(kind), precision]
    return run_cases(cases, folder, "--devices", 2)


@pytest.fixture(scope="module", params=[75, pytest.param(80, marks=pytest.mark.full), 90])
def on_a_small_gpu(request, checkpoint, tmp_path_factory):
    names = "many_rows", "refusal"
    cases = {f"{case} {kind}": [case, checkpoint(kind)] for case in names for kind in KINDS}
    options = "--sm", request.param, "--memory-mb", 24
    return run_cases(cases, tmp_path_factory.mktemp("cases"), *options)


def test_the_self_check_refuses_zeros(on_a_small_gpu):
    for kind in KINDS:
        assert "fp32 on cuda:0 failed the self-check" in on_a_small_gpu[f"refusal {kind}"]


def test_a_run_completes_under_a_cap_that_its_first_batch_exceeds(on_a_small_gpu):
    runs = [on_a_small_gpu[f"many_rows {kind}"] for kind in KINDS]
    assert [run["n_scored"] for run in runs] == [1500] * len(KINDS)
    assert all(run["batch_tokens"] < 16_384 for run in runs)
    assert any(run["ran_out"] for run in runs)


def test_a_node_that_cuda_lacks_is_an_error_and_not_a_fallback(found):
    assert "CUDA cannot be used" in found["cpu node"]
    assert "CPU EP" in found["cpu node"]


def test_the_weights_reach_the_gpu_once_whatever_is_asked_for(found):
    copied_bytes, weight_bytes = found["turns"]
    assert 0.98 < copied_bytes / weight_bytes < 1.02


def test_a_loaded_model_takes_little_more_than_its_weights(found):
    ((loaded, _, weight_bytes),) = found["large"]
    assert 1 < loaded / weight_bytes < 1.5


def test_unload_returns_all_of_the_memory(found):
    assert len(found["unloading"]) == 2
    for loaded, unloaded, weight_bytes in found["unloading"]:
        assert loaded > weight_bytes
        assert unloaded == 0


@pytest.mark.parametrize(
    ("name", "in_flight", "flags"), [("default", 2, 4), ("spinning", 1, 0), ("traced", 1, 4)]
)
def test_waiting_threads_sleep_norms_are_strict_and_traced_graphs_run_alone(
    found, name, in_flight, flags
):
    """Only some versions of ONNX Runtime, such as 1.26, have the option for strict norms."""
    # In cuda.h, CU_CTX_SCHED_BLOCKING_SYNC is 4 and CU_CTX_SCHED_AUTO is 0.
    contexts = [f"context device=1 flags={flags}"]
    assert found[name] == {"batches_in_flight": in_flight, "strict": "1", "contexts": contexts}


def test_fp32_queries_and_keys_take_tensor_cores_in_fp16_but_not_in_fp32(found):
    assert {key: found[" ".join(key)] for key in USES_TF32} == USES_TF32


def test_tf32_is_used_when_asked_for_and_when_a_model_overflows_fp16(found):
    assert (found["fp32"], found["tf32"]) == (["fp32", "0", ""], ["tf32", "1", ""])
    precision, use_tf32, warning = found["overflow"]
    assert (precision, use_tf32) == ("tf32", "1")
    assert "overflows fp16. This run goes on in tf32" in warning
