"""The GPU's kernel: on the host against float64, under the sanitizers, and compiled by NVRTC."""

import ctypes
import subprocess

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcloze.kernels import cuda
from tests.support.cuda_on_host import build, needs_cxx
from tests.support.dry_run import needs_dry_run

pytestmark = needs_cxx

POINTERS = [name for name, kind in cuda.Request._fields_ if kind is ctypes.c_void_p]
SANITIZERS = {
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
ODD_VALUES = [np.inf, -np.inf, np.nan]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """A block of two warps takes every path, and is much quicker than a whole one."""
    started = {}

    def program(sanitizer, threads=64):
        if (sanitizer, threads) not in started:
            path = build(tmp_path_factory.mktemp("cuda") / "head", threads, *SANITIZERS[sanitizer])
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            options = {"TSAN_OPTIONS": "halt_on_error=1"}
            started[sanitizer, threads] = subprocess.Popen([path], env=options, **pipes)
        return started[sanitizer, threads]

    yield program
    for process in started.values():
        process.communicate()
        assert process.returncode == 0


def reduce(
    process, logits, size, targets, bias=None, classes=None, cap=0, is_ranked=True, powers=None
):
    """`targets` has a list for each row. Outputs begin as 7, which no test expects of them all."""
    n_rows, flat = len(logits), np.concatenate(targets).astype("i4")
    arrays = {"logits": logits, "bias": bias, "classes": classes, "targets": flat, "powers": powers}
    arrays["first_targets"] = np.cumsum([0, *map(len, targets)]).astype("i4")
    shapes = {"log_prob": len(flat)} | ({} if classes is None else {"class_probs": (n_rows, 2)})
    if powers is not None:
        shapes["tempered"] = len(flat), len(powers)
    if is_ranked:
        shapes |= {"n_above": len(flat), "entropy": n_rows, "top_log_probs": n_rows}
        arrays["top_ids"] = np.full(n_rows, -7, "i4")
    arrays |= {name: np.full(shape, 7, "f4") for name, shape in shapes.items()}
    process.stdin.write(np.array([size, logits.shape[1], cap, logits.itemsize == 2], "f4").data)
    for array in map(arrays.get, POINTERS):
        content = b"" if array is None else array.tobytes()
        process.stdin.write(np.int64(len(content)).tobytes() + content)
    process.stdin.flush()
    found = {}
    for name in [name for name in POINTERS if arrays.get(name) is not None]:
        content = process.stdout.read(arrays[name].nbytes)
        assert content, "the program stopped: see its report"
        found[name] = np.frombuffer(content, arrays[name].dtype).reshape(arrays[name].shape)
    return found


def assert_as_in_float64(process, logits, size, targets, **options):
    found, cap, bias = (
        reduce(process, logits, size, targets, **options),
        *map(options.get, ("cap", "bias")),
    )
    row, flat = np.repeat(range(len(logits)), list(map(len, targets))), np.concatenate(targets)
    with np.errstate(all="ignore"):
        x = logits[:, :size].astype("f8")
        x = cap * np.tanh(x / cap) if cap else x
        x = x if bias is None else (x + bias[:size]).astype("f4").astype("f8")
        shifted = x - x.max(axis=1, keepdims=True)
        exact = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        probs, scores = np.exp(exact), exact[row, flat].astype("f4")
        entropy = -np.where(probs == 0, 0, probs * exact).sum(axis=1)
    close = {"abs": 2e-5, "rel": 1e-6, "nan_ok": True}
    assert found["log_prob"] == pytest.approx(scores, **close)
    if (classes := options.get("classes")) is not None:
        assert found["class_probs"] == pytest.approx(probs @ classes[:, :size].T, **close)
    for at, power in enumerate(options.get("powers", ())):
        with np.errstate(all="ignore"):
            tempered = shifted * power - np.log(np.exp(shifted * power).sum(axis=1, keepdims=True))
            tempered = np.where(np.isfinite(scores), tempered[row, flat], scores).astype("f4")
        assert found["tempered"][:, at] == pytest.approx(tempered, abs=5e-5, rel=2e-6, nan_ok=True)
    if not options.get("is_ranked", True):
        return
    assert found["entropy"] == pytest.approx(entropy, **close)
    assert found["top_log_probs"] == pytest.approx(exact.max(axis=1), **close)
    assert ((found["top_ids"] >= 0) & (found["top_ids"] < size)).all()
    is_sound = ~np.isnan(entropy)
    if cap:  # tanh may round two logits to one.
        above = x[row] - x[row, flat, None]
        ranks = found["n_above"].clip((above > 1e-5).sum(1), (above > -1e-5).sum(1) - 1)
        top_ids = found["top_ids"]
        assert (x.max(axis=1) - x[range(len(x)), top_ids] < 1e-5)[is_sound].all()
    else:
        order = np.argsort(-x, axis=1, kind="stable")
        ranks, top_ids = np.argsort(order, axis=1)[row, flat], order[:, 0]
    assert found["n_above"][is_sound[row]].tolist() == ranks[is_sound[row]].tolist()
    assert found["top_ids"][is_sound].tolist() == top_ids[is_sound].tolist()


@st.composite
def requests(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    size = draw(st.sampled_from([1, 2, 7, 8, 9, 63, 511, 512, 513, 1025]) | st.integers(1, 3000))
    width = size + draw(st.sampled_from([0, 3, -size % 8, -size % 64]))
    dtype, n_rows = draw(st.sampled_from(["f2", "f4"])), draw(st.integers(1, 3))
    largest = float(np.finfo(dtype).max)
    spread = draw(st.sampled_from([0, 1e-6, 1, 10, 300, largest / 2]))
    x = random.normal(draw(st.sampled_from([0, -200, 3e4])), spread, (n_rows, width))
    x = np.round(x) if draw(st.booleans()) else x  # Whole numbers tie.
    logits = x.clip(-largest * 0.999, largest * 0.999).astype(dtype)
    for value in draw(st.lists(st.sampled_from(ODD_VALUES), max_size=2)):
        share = draw(st.sampled_from([0.001, 0.5, 1]))
        logits[0, random.random(width) < share] = logits[0, random.integers(size)] = value
    logits[:, size:] = random.choice([*ODD_VALUES, largest], width - size)  # It must not be read.
    counts = draw(st.lists(st.sampled_from([1, 2, 9, 10, 70]), min_size=n_rows, max_size=n_rows))
    options = {"cap": draw(st.sampled_from([0, 0, 30])), "is_ranked": draw(st.integers(0, 3)) > 0}
    if draw(st.booleans()):
        options["bias"] = np.round(random.normal(0, 3, width), draw(st.integers(0, 3))).astype("f4")
    if draw(st.booleans()):
        options["classes"] = random.random((2, width), "f4")
    if n_powers := draw(st.sampled_from([0, 0, 1, 8, 11])):
        options["powers"] = random.choice([0.01, 0.4, 2, 10], n_powers).astype("f4")
    return logits, size, [random.integers(size, size=count) for count in counts], options


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@settings(max_examples=120)
@given(case=requests())
def test_every_output_is_that_of_float64(programs, sanitizer, case):
    assert_as_in_float64(programs(sanitizer), *case[:3], **case[3])


@pytest.mark.parametrize("sanitizer", SANITIZERS)
@pytest.mark.parametrize("size", [50_257, 262_144])
def test_a_whole_block_takes_real_vocabularies(programs, sanitizer, size):
    """One row rises throughout, so that its sums are scaled again at every step."""
    random, width = np.random.default_rng(0), size + -size % 64
    logits = np.stack([random.normal(0, 3, width), np.linspace(-30, 10, width)]).astype("f2")
    targets = [[size - 1, 0, logits[0, :size].argmax()], [size - 1, size - 2]]
    classes = random.random((2, width), "f4")
    assert_as_in_float64(programs(sanitizer, cuda.THREADS), logits, size, targets, classes=classes)


def test_python_lays_out_the_request_as_the_header_does(tmp_path):
    fields = [(name, getattr(cuda.Request, name)) for name, _ in cuda.Request._fields_]
    claims = [f"offsetof(Request, {name}) == {field.offset}" for name, field in fields]
    claims += [f"sizeof(Request) == {ctypes.sizeof(cuda.Request)}", f"THREADS == {cuda.THREADS}"]
    lines = ["#include <cstddef>", *(f"static_assert({claim});" for claim in claims)]
    command = ["g++", "-std=c++17", "-fsyntax-only", "-include", cuda.HEADER, "-x", "c++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


@needs_dry_run
@pytest.mark.parametrize("sm", [75, 80, 86, 89, 90, 100, 120])
def test_nvrtc_compiles_it(sm):
    code = cuda.compiled(sm, int(ort.cuda_version.split(".")[0]))
    assert code.startswith(b"\x7fELF")
    assert b".text.fused_head_float16" in code
    assert b".text.fused_head_float32" in code


@needs_dry_run
@pytest.mark.parametrize(
    ("sm", "major", "cause"),
    [(11, None, r"NVRTC failed for sm 11 \(.*gpu-architecture"), (90, 99, "NVRTC does not load")],
)
def test_a_failure_names_its_cause(sm, major, cause):
    with pytest.raises(cuda.KernelError, match=cause):
        cuda.compiled(sm, major or int(ort.cuda_version.split(".")[0]))
