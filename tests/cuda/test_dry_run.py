"""What the real CUDA provider does with our graphs. No number and no speed is checked here."""

from itertools import product

import numpy as np
import pytest

from fastcloze import provenance, scan
from tests.support.checkpoints import (
    HIDDEN,
    KINDS,
    LAYERS,
    VOCABULARY,
    long_context,
    write_checkpoint,
)
from tests.support.dry_run import copied_back_bytes, dry_run, is_attention, needs_dry_run, number
from tests.support.helpers import CPU_DEFAULT, ROOT, cloze_rows, fastcloze

pytestmark = needs_dry_run

LONG = {"max_position_embeddings": 1300}
TRACED = ROOT / "tests" / "stored" / "v1" / "traced"
ONE_BATCH = {"context": [f"the {a} {b} saw a ___ ." for a in "abcde" for b in "fghi"]}
ONE_BATCH["target"] = ["dog"] * 20
TAGGED = {"text": [f"<strong>{a}</strong> saw a <strong>hummingbird</strong> ." for a in "abcde"]}
EMBEDDINGS = {
    "apart": {"layers": "0,2"},
    "concat": {"layers": "0,2", "combine": "concat", "pool": "last"},
    "sum": {"layers": "0-2", "combine": "sum", "pool": "first"},
    "mean": {"layers": "0-2", "combine": "mean"},
}


def longer(tensors):
    name = "bert.embeddings.position_embeddings.weight"
    tensors[name] = np.resize(tensors[name], (LONG["max_position_embeddings"], HIDDEN))


@pytest.fixture(scope="module", params=[75, pytest.param(80, marks=pytest.mark.full), 90])
def sm(request):
    return request.param


@pytest.fixture(scope="module")
def traces(sm, trace, checkpoint, tmp_path_factory):
    runs = {
        f"{kind} {precision}": [
            checkpoint(kind),
            {"precision": precision},
            "score",
            ONE_BATCH,
            {},
        ]
        for kind in KINDS
        for precision in ("fp16", "fp32")
    }
    for kind in KINDS:
        model = checkpoint(kind)
        runs[f"{kind} masks"] = [
            model,
            {},
            "score",
            ONE_BATCH,
            {"layers": "1", "surprisal_only": True},
        ]
        for name, options in EMBEDDINGS.items():
            runs[f"{kind} {name}"] = [model, {}, "embed", TAGGED, options]
    long = write_checkpoint(tmp_path_factory.mktemp("long") / "m", "modernbert", **LONG)
    for length in 100, 1100:
        cloze = {"context": [long_context(length, 5)], "target": ["dog"]}
        runs[length] = [long, {}, "score", cloze, {"surprisal_only": True}]
    for precision in "fp16", "fp32":
        options = {"precision": precision}
        runs[f"traced {precision}"] = [TRACED, options, "score", ONE_BATCH, {"layers": "1"}]
    bert = write_checkpoint(tmp_path_factory.mktemp("long") / "m", edit=longer, **LONG)
    both = {"context": [long_context(length, 5) for length in (15, 512)], "target": "dog"}
    for tuning in None, "flash", "efficient", "summed-entropy":
        runs[f"tuning {tuning}"] = [bert, {"gpu_tuning": tuning}, "score", both, {}]
    for count in 3, 70:
        crowd = {
            "context": "a ___ .",
            "target": [t for t in VOCABULARY[5:] if "#" not in t][:count],
        }
        for tuning in None, "summed-entropy":
            runs[f"{count} targets {tuning}"] = [bert, {"gpu_tuning": tuning}, "score", crowd, {}]
    runs["top 2"] = [bert, {}, "score", ONE_BATCH, {"top_k": 2}]
    return trace(sm, runs)


def test_one_run_gives_long_rows_flash_attention_and_short_rows_the_other_kernel(traces, sm):
    for tuning, (long, short) in {None: (1, 0), "flash": (1, 1), "efficient": (0, 0)}.items():
        found = ["flash" in event for event in filter(is_attention, traces[f"tuning {tuning}"])]
        assert sorted(found) == sorted([long and sm >= 80, short and sm >= 80] * LAYERS)


def after_the_decoder(log):
    """Return the launches that follow the last matmul."""
    last = max(at for at, event in enumerate(log) if event.startswith("gemm"))
    return [event for event in log[last + 1 :] if event.startswith(("kernel", "memset", "call"))]


def test_the_default_columns_take_one_launch_after_the_decoders_matmul(traces):
    for kind, precision in product(KINDS, (16, 32)):
        launch = f"kernel nvrtc grid=20,1,1 block=256,1,1 fused_head_float{precision}"
        assert after_the_decoder(traces[f"{kind} fp{precision}"]) == [launch]


def test_summed_entropy_selects_the_plain_head(traces):
    for tuning, n_fused in {None: 2, "summed-entropy": 0}.items():
        assert sum("fused_head" in event for event in traces[f"tuning {tuning}"]) == n_fused


def test_a_contexts_targets_share_one_pass_and_are_ranked_on_the_gpu(traces):
    for count, tuning in product((3, 70), (None, "summed-entropy")):
        log = traces[f"{count} targets {tuning}"]
        assert len(list(filter(is_attention, log))) == LAYERS
        assert copied_back_bytes(log) <= 8 * count + 8 * 12 + 8


def test_a_list_of_top_tokens_is_made_on_the_gpu(traces):
    assert copied_back_bytes(traces["top 2"]) == 20 * (5 * 4 + (2 + 7) * (4 + 8))


def test_long_modernbert_rows_stay_on_fused_kernels(traces, sm):
    """Its layers are global, local and global, and the longest rows' global layers are tiled."""
    for length, n_tiles in {"100": 1, "1100": 16}.items():
        found = ["flash" in event for event in filter(is_attention, traces[length])]
        assert found == [sm >= 80] * n_tiles + [False] + [sm >= 80] * n_tiles
        assert copied_back_bytes(traces[length]) == 4


def test_a_traced_graph_multiplies_on_the_gpu_and_its_logits_stay_there(traces):
    for precision, suffix in {"fp16": "f16", "fp32": "f32"}.items():
        gemms = [event for event in traces[f"traced {precision}"] if event.startswith("gemm")]
        assert sum(event.endswith(suffix) for event in gemms) >= 6 * 3
        assert any((number(e, "m"), number(e, "n")) == (20, len(VOCABULARY)) for e in gemms)
        assert copied_back_bytes(traces[f"traced {precision}"]) == 20 * (5 * 4 + 4 * 32)
        assert "fused_head_float32" in after_the_decoder(traces[f"traced {precision}"])[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_attention_is_fused_and_short_rows_take_the_small_tiles(traces, kind):
    attention = list(filter(is_attention, traces[f"{kind} fp16"]))
    assert ["flash" in event for event in attention] == [False] * LAYERS
    assert len(list(filter(is_attention, traces[f"{kind} fp32"]))) == LAYERS


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "modernbert"])
def test_a_full_layer_is_six_gemms_and_five_kernels(traces, kind):
    log = traces[f"{kind} fp16"]
    first, second = [at for at, event in enumerate(log) if is_attention(event)][:2]
    layer = [event for event in log[first:second] if not event.startswith("malloc")]
    gemms = [event for event in layer if event.startswith("gemm")]
    assert len(gemms) <= 6
    assert len(layer) - len(gemms) <= 5
    assert all(event.endswith("f16") for event in gemms)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_reductions_come_back_and_only_at_the_end(traces, kind, precision):
    log = traces[f"{kind} {precision}"]
    assert copied_back_bytes(log) == 20 * 5 * 4
    gemms = [event for event in log if event.startswith("gemm") and number(event, "n") > 1]
    assert not copied_back_bytes(log[: log.index(gemms[-1])])
    assert not [event for event in log if event.startswith("call cudnn")]
    assert number(gemms[-1], "m") == 20


@pytest.mark.parametrize("kind", KINDS)
def test_only_pooled_vectors_come_back_and_no_higher_layer_runs(traces, kind):
    for name, options in EMBEDDINGS.items():
        log = traces[f"{kind} {name}"]
        n_vectors = 1 if options.get("combine") in {"sum", "mean"} else 2
        assert copied_back_bytes(log) == 10 * n_vectors * HIDDEN * 4
        assert len(list(filter(is_attention, log))) == 2
        assert not [event for event in log if event.startswith("call cudnn")]
    assert copied_back_bytes(traces[f"{kind} masks"]) == 20 * (1 + HIDDEN) * 4


@pytest.fixture
def score(tiny_model, tmp_path):
    cloze_rows(30).write_csv(tmp_path / "rows.csv")
    return ["score", tmp_path / "rows.csv", "-m", tiny_model, "-o", tmp_path / "out"]


def test_shards_record_the_gpu_and_a_skipped_check(score, tmp_path):
    before = dry_run("--devices", 2, "--log", tmp_path / "log")
    fastcloze(*score, "--device", "cuda:1", "--no-self-check", before=before)
    (footer,) = provenance(tmp_path / "out")
    assert [footer[key] for key in ("device", "precision", "self_check")] == [
        "cuda:1",
        "fp16",
        "skipped",
    ]
    lines = (tmp_path / "log").read_text().splitlines()
    assert {line.split()[1] for line in lines if " gemm " in line} == {"1"}
    assert any("fused_head" in line for line in lines)  # It is refused in another context.


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--devices", 0], "no CUDA-capable device"),
        (["--no-code"], "has no code for the card"),
        ([], "fp16 on cuda:0 failed the self-check"),
    ],
)
def test_auto_warns_of_a_driver_that_it_cannot_use(score, tmp_path, options, cause):
    done = fastcloze(*score, before=dry_run(*options))
    assert "Warning: There is an NVIDIA driver" in done.stderr
    assert cause in done.stderr
    assert ("goes on with the plain head" in done.stderr) == ("self-check" in cause)
    assert ("goes on in tf32" in done.stderr) == ("self-check" in cause)
    assert provenance(tmp_path / "out")[0]["precision"] == CPU_DEFAULT
    assert scan(tmp_path / "out").collect()["surprisal_bits"].min() > 0


@pytest.mark.parametrize(
    ("devices", "device", "hint"),
    [(0, "cuda", 'pip install ".[cuda]"'), (1, "cuda:3", "no cuda:3")],
)
def test_cuda_never_falls_back(score, tmp_path, devices, device, hint):
    done = fastcloze(*score, "--device", device, before=dry_run("--devices", devices), ok=False)
    assert hint in done.stderr
    assert not (tmp_path / "out").exists()
