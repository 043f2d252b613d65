"""bf16 on OpenVINO, held against the stored results of plain transformers in fp32.

On any CPU the back end is run in f32, where it must match closely. That proves the graphs and the
plumbing. On a CPU with bf16 the same rows are also run in bf16, within its rounding error.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import psutil
import pytest

import fastcloze.runtime.backends.openvino_cpu as openvino_cpu
from fastcloze import Engine, FastclozeError, provenance
from fastcloze.models.batch import Outputs
from fastcloze.models.bundles.bundle import PROBES
from fastcloze.runtime.backends import OutOfMemoryError
from fastcloze.runtime.device import count_cores
from fastcloze.runtime.self_check.probes import read_probes
from tests.support.checkpoints import KINDS, long_context, write_checkpoint
from tests.support.comparisons import assert_scores_match, assert_vectors_match, digests
from tests.support.helpers import (
    ROOT,
    assert_same_rows,
    cloze_rows,
    largest_difference,
    n_shards,
    reference,
)
from tests.support.internals import bundle_of, executor_of

try:
    HAS_BF16 = openvino_cpu.has_bf16()
except FastclozeError:
    pytest.skip("needs the openvino extra", allow_module_level=True)

needs_bf16 = pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16")
EVERY_KIND = [
    kind if kind in {"bert", "modernbert"} else pytest.param(kind, marks=pytest.mark.full)
    for kind in KINDS
]
# Rounding every weight and every step's result of the small checkpoints to bf16, which is more
# than OpenVINO does, gives errors of less than half of these.
MEAN_BITS, MAX_BITS, MAX_VECTOR_ERROR = 0.1, 0.4, 0.2


@pytest.fixture
def in_f32(monkeypatch):
    monkeypatch.setattr(openvino_cpu, "_TYPE", "f32")
    monkeypatch.setattr(openvino_cpu, "has_bf16", lambda: True)


def open_engine(model, **options):
    """The self-check runs where bf16 is real. In f32 it would only take time."""
    options = {"self_check": openvino_cpu._TYPE == "bf16"} | options
    return Engine(model, device="cpu", precision="bf16", **options)


def errors_by_length(folder):
    """The rows lie on each side of every length at which ModernBERT's graph branches."""
    rows = reference("lengths")["modernbert"]
    model = write_checkpoint(folder / "model", "modernbert", max_position_embeddings=1300)
    cloze = [{"context": long_context(row["length"], row["at"]), "target": "dog"} for row in rows]
    found = open_engine(model, max_batch_tokens=4096).score(cloze, as_written=True)[
        "surprisal_bits"
    ]
    return np.abs(found.to_numpy() - [row["bits"] for row in rows])


def vector_error(engine, kind):
    rows = pl.DataFrame(reference("vectors")[kind])
    layers = rows["layers"][0].to_list()
    cloze = rows.select(context=pl.format("{}___{}", "before", "after"), target="word")
    found = digests(engine.score(cloze, layers=layers), layers)
    return largest_difference(found, rows["mask"].to_list())


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_scores_and_vectors_match_transformers(in_f32, checkpoint, kind):
    engine = open_engine(checkpoint(kind))
    assert_scores_match(engine, reference("scores")[kind])
    assert vector_error(engine, kind) < 2e-4


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_every_pooling_and_depth_matches_transformers(in_f32, checkpoint, kind):
    assert_vectors_match(open_engine(checkpoint(kind)), reference("vectors")[kind])


def test_every_length_matches_transformers(in_f32, tmp_path):
    assert errors_by_length(tmp_path).max() < 1e-3


@needs_bf16
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_real_bf16_is_near_transformers_and_is_recorded(checkpoint, kind, tmp_path):
    engine, rows = open_engine(checkpoint(kind)), pl.DataFrame(reference("scores")[kind])
    found = engine.score(rows.select("context", "target"), out=tmp_path).collect()
    errors = (found["surprisal_bits"] - rows["l2r"]).abs() / rows["n_pieces"]
    assert 1e-4 < errors.mean() < MEAN_BITS  # An error of nothing would mean that it ran in fp32.
    assert errors.max() < MAX_BITS
    assert {footer["precision"] for footer in provenance(tmp_path)} == {"bf16"}
    assert vector_error(engine, kind) < MAX_VECTOR_ERROR


@needs_bf16
def test_real_bf16_is_near_transformers_at_every_length(tmp_path):
    errors = errors_by_length(tmp_path)
    assert errors.mean() < MEAN_BITS
    assert errors.max() < MAX_BITS


def test_words_and_combined_layers_are_those_of_fp32(in_f32, tiny, tiny_model):
    engine, texts = open_engine(tiny_model), {"text": ["We saw a hummingbird.", "Her dog ran."]}
    assert_same_rows(engine.words(texts), tiny.words(texts))
    marked = {"text": ["a <strong>hummingbird</strong> ran", "<strong>dog</strong>"]}
    for options in {"layers": "0"}, {"layers": "1,3", "combine": "concat"}:
        assert_same_rows(engine.embed(marked, **options), tiny.embed(marked, **options))


def test_several_threads_may_run_one_session(in_f32, checkpoint):
    engine, wanted = open_engine(checkpoint("modernbert")), Outputs(log_prob=True, layers=(1,))
    runner, probes = (
        executor_of(engine).runner(wanted),
        read_probes(bundle_of(engine).folder / PROBES) * 10,
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(runner.run_batch, [batch for batch, _ in probes]))
    for found, (_, expected) in zip(results, probes, strict=True):
        for name in "log_prob", "layer_1":
            assert largest_difference(found[name], expected[name]) < 1e-3


def layers_session(model, **options):
    network = executor_of(open_engine(model, **options)).runner(Outputs(log_prob=True)).network
    return network.session(network.body(Outputs(log_prob=True)))


@pytest.mark.parametrize("threads", [1, 2])
def test_it_takes_the_threads_that_it_is_given(in_f32, tiny_model, threads):
    if threads > count_cores():
        pytest.skip("needs two cores")
    compiled = layers_session(tiny_model, threads=threads).compiled
    assert compiled.get_property("INFERENCE_NUM_THREADS") == threads


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")
def test_a_batch_that_cannot_fit_raises_the_typed_error(in_f32, tiny_model):
    import resource

    session, limits = layers_session(tiny_model), resource.getrlimit(resource.RLIMIT_AS)
    feed = {"position_ids": np.arange(64, dtype=np.int32)[None], "token_indices": np.array([0])}
    ids = np.zeros((100_000, 64), np.int32)  # Their embeddings take 3 GB.
    room = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        with pytest.raises(OutOfMemoryError):
            session.run(feed | {"input_ids": ids})
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_cpu_without_bf16_is_told_the_better_choice(tiny_model, monkeypatch):
    monkeypatch.setattr(openvino_cpu, "has_bf16", lambda: False)
    with pytest.raises(FastclozeError, match=r"no bf16 .* Leave out `precision`"):
        open_engine(tiny_model).score(cloze_rows(2))


def test_a_run_that_openvino_would_make_in_fp32_writes_no_shard(tiny_model, monkeypatch, tmp_path):
    core = openvino_cpu.import_openvino().Core
    compile_model = core.compile_model

    def ignoring_the_hint(self, model, device, settings):
        return compile_model(self, model, device, settings | {"INFERENCE_PRECISION_HINT": "f32"})

    monkeypatch.setattr(core, "compile_model", ignoring_the_hint)
    monkeypatch.setattr(openvino_cpu, "has_bf16", lambda: True)
    with pytest.raises(FastclozeError, match="no bf16"):
        open_engine(tiny_model, self_check=False).score(cloze_rows(2), out=tmp_path)
    assert n_shards(tmp_path) == 0


def test_without_the_extra_the_message_has_the_install_command(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(FastclozeError, match=r'pip install "\.\[openvino\]"'):
        open_engine(tiny_model).score(cloze_rows(2))


def test_a_model_whose_attention_needs_fp32_is_refused(in_f32, checkpoint):
    with pytest.raises(FastclozeError, match="attention needs fp32"):
        open_engine(checkpoint("gpt_neox")).score(cloze_rows(2))


def test_a_traced_model_is_refused(in_f32):
    with pytest.raises(FastclozeError, match="direct route, which bf16 needs"):
        open_engine(ROOT / "tests" / "stored" / "v1" / "traced").score(cloze_rows(2))


WATCHED_RUN = """
import json, sys, fastcloze, fastcloze.runtime.backends.openvino_cpu as backend
if not backend.has_bf16():
    backend._TYPE, backend.has_bf16 = "f32", lambda: True
engine = fastcloze.Engine(sys.argv[1], device="cpu", precision="bf16", self_check=False)
found = engine.score({"context": ["a ___ ran"], "target": ["dog"]}, layers="1")
loaded = [name for name, module in sys.modules.items() if module and name.startswith("openvino")]
print(json.dumps([found["status"][0], sorted({name.split(".")[0] for name in loaded})]))
"""


def test_a_run_loads_no_telemetry_and_tries_to_reach_nothing(tiny_model, tmp_path):
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    alone += ["strace", "-f", "--seccomp-bpf", "-qq", "-o", tmp_path / "calls"]
    alone += ["-e", "trace=connect,sendto,sendmsg,sendmmsg,openat"]
    can_watch = shutil.which("unshare") and subprocess.run([*alone, "true"]).returncode == 0
    # These variables turn telemetry off, which would hide a fault.
    env = {k: v for k, v in os.environ.items() if k not in {"CI", "ORT_DISABLE_TELEMETRY"}}
    command = [*(alone if can_watch else []), sys.executable, "-c", WATCHED_RUN, tiny_model]
    printed = subprocess.check_output(command, env=env, cwd=ROOT, timeout=300)
    assert json.loads(printed) == ["ok", ["openvino"]]
    if not can_watch:
        pytest.skip("the run passed, but watching its network needs root, unshare, ip and strace")
    calls = (tmp_path / "calls").read_text()
    assert "libopenvino_intel_cpu_plugin" in calls
    assert "/openvino_telemetry/" not in calls
    assert "AF_INET" not in calls
