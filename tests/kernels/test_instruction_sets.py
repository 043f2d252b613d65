"""Each instruction set's code against NumPy in float64, under the sanitizers.

Code that this CPU cannot run is emulated with SIMDe. `make test-full` emulates all of it.
"""

import hashlib
import math
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.special

from fastcloze import kernels
from fastcloze.files import atomic
from fastcloze.kernels import build
from fastcloze.runtime.device import cpu_flags

HERE = Path(__file__).parent
NEEDED_FLAGS = {"avx512": "avx512bw", "avx512_vnni_amd": "avx512_vnni"}
EDGES = [1, 2, 3, 15, 16, 17, 31, 33, 127, 129, 193, 383, 384, 385, 769, 1100]
POWERS = np.array([0.01, 0.4, 2], "f4")
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


class Driver:
    """A process of `driver.c`."""

    def __init__(self, program):
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, shape, *arrays):
        for array in arrays:
            content = b"" if array is None else array.tobytes("A")
            self.process.stdin.write(np.int64(len(content)).tobytes() + content)
        self.process.stdin.flush()
        content = self.process.stdout.read(4 * math.prod(shape))
        assert content, "the driver stopped: see its report"
        return np.frombuffer(content, "f4").reshape(shape)

    def linear(self, x, weights, activation=None, multiplier=None, residual=None, **settings):
        (n_in, n_out), is_int8 = weights.shape, weights.dtype == np.int8
        weights = weights if is_int8 else weights.astype("f4", "K")
        numbers = [0, 8 if is_int8 else 16, n_in, n_out, settings.get("rotation_size", 1)]
        numbers += [settings.get("zero_point", 128), *np.array(weights.strides) // weights.itemsize]
        numbers += [len(x), kernels.ACTIVATIONS.index(activation), settings.get("part", 384) // 2]
        defaults = {"weight_mean": (n_in, 0), "weight_scales": (n_out, 1), "input_mean": (n_in, 0)}
        defaults |= {"input_gain": (n_in, 1), "bias": (n_out, 0)}
        vectors = [np.full(n, settings.get(name, v), "f4") for name, (n, v) in defaults.items()]
        rows = [None if a is None else a.astype("f4", "C") for a in (x, multiplier, residual)]
        return self.call((len(x), n_out), np.array(numbers), weights, *vectors, *rows)

    def attend(self, query, key, value, scale, cap=0, window=0, ends=None, positions=None):
        numbers = np.array([1, *query.shape[:3], *key.shape[2:], window])
        floats = (np.array(each, "f4", order="C") for each in ([scale, cap], query, key, value))
        return self.call(query.shape, numbers, *floats, ends, positions)

    def softmax(self, logits, targets_by_row, classes=None):
        firsts = np.cumsum([0, *map(len, targets_by_row)])
        n_rows, n_targets = len(logits), firsts[-1]
        sizes = {"log_probs": n_targets, "n_above": n_targets, "top_logits": n_rows}
        sizes |= {"top_log_probs": n_rows, "entropy": n_rows, "classes": 2 * n_rows}
        sizes |= {"tempered": n_targets * len(POWERS), "top": n_rows}
        numbers, targets = (
            np.array([2, *logits.shape, n_targets, len(POWERS)]),
            np.concatenate(targets_by_row),
        )
        found = self.call([sum(sizes.values())], numbers, logits, firsts, targets, classes, POWERS)
        return dict(zip(sizes, np.split(found, np.cumsum([*sizes.values()])), strict=False))


def compiled(flags, folder):
    """An emulated build is slow, so it is kept until its compiler, flags or source change."""
    compiler = os.environ.get("CC", "cc")
    command = [compiler, *flags, "-I", build.SOURCES, HERE / "driver.c"]
    inputs = [subprocess.check_output(run) for run in ([compiler, "--version"], [*command, "-E"])]
    program = folder / hashlib.sha256(b"".join([*inputs, repr(command).encode()])).hexdigest()
    if not program.exists():
        with atomic(program) as temporary:
            subprocess.run([*command, "-lm", "-o", temporary], check=True)
    return program


def builds():
    for name in build.INSTRUCTION_SETS:
        is_native = NEEDED_FLAGS.get(name, name) in cpu_flags()
        if is_native:
            yield pytest.param((name, False), id=name)
        marks = [pytest.mark.full] if is_native else []
        yield pytest.param((name, True), id=f"{name}-emulated", marks=marks)


@pytest.fixture(scope="module", params=builds())
def driver(request):
    name, is_emulated = request.param
    if cause := kernels.why_unavailable():
        pytest.skip(cause)
    flags = [*build.INSTRUCTION_SETS[name].flags, "-fsanitize=address,undefined"]
    if is_emulated:
        if not Path("/usr/include/simde").is_dir():
            pytest.skip("emulation needs SIMDe, which Debian has as libsimde-dev")
        # SIMDe writes the instructions' wrapping sums as signed ones.
        flags = ["-include", HERE / "emulated.h", flags[-1], "-fwrapv", "-Wno-psabi"]
    flags += [*build.FLAGS, "-O0", "-fno-sanitize-recover=all", *build.definitions(name)]
    driver = Driver(compiled(flags, request.config.cache.mkdir("drivers")))
    yield driver
    driver.process.communicate()
    assert driver.process.returncode == 0


def odd_shapes(count):
    """Yield a seeded generator and rows, inputs and outputs, of which two are at a loop's edge."""
    for seed in range(count):
        random = np.random.default_rng(seed)
        shape = random.choice(EDGES, 3).tolist()
        shape[seed % 3] = int(random.integers(1, 15))
        yield random, *shape


def norms_product(x, weights):
    """By Cauchy-Schwarz this bounds each result, so errors are measured against it."""
    return np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights, axis=0))


def normal(random, *shape):
    return random.standard_normal(shape).astype("f4").astype("f8")


@pytest.mark.parametrize("part", [64, 384])
def test_int16_is_near_the_exact_product(driver, part):
    for random, n_rows, n_in, n_out in odd_shapes(24):
        x = normal(random, n_rows, n_in) * 10.0 ** random.integers(-12, 12, (n_rows, 1))
        weights = normal(random, n_in, n_out) * 10.0 ** random.integers(-12, 12, n_out)
        x[:, random.integers(n_in)] *= 300
        stored = np.asfortranarray(weights) if n_rows % 2 else weights
        error = np.abs(driver.linear(x, stored, part=part) - x @ weights)
        assert (error <= 1e-4 * norms_product(x, weights)).all(), (n_rows, n_in, n_out)


def test_an_outlier_coarsens_only_its_own_part(driver):
    """It meets weights of 0, so that all of the error is in the other channels."""
    random = np.random.default_rng(0)
    x, weights = normal(random, 13, 768), normal(random, 768, 40)
    x[:, 448:512], weights[448:512] = 1e4, 0
    errors = {n: np.abs(driver.linear(x, weights, part=n) - x @ weights).max() for n in (64, 384)}
    assert errors[64] < 0.01 < 1 < errors[384]


@pytest.mark.parametrize("part", [64, 384])
@pytest.mark.parametrize("n_loud", [1, 2, 5, 6, 13, 14, 384, 800])
def test_the_largest_dot_products_do_not_overflow_int16(driver, n_loud, part):
    """Parallel vectors meet the limit on norms, and a few channels the one on magnitudes."""
    signs = np.random.default_rng(n_loud).choice([-1.0, 1.0], 800) * (np.arange(800) < n_loud)
    x = np.stack([signs, -signs, np.abs(signs), -np.abs(signs)])
    for size in 1.0, 3e38:
        found = driver.linear(x * size, x.T / 1000, part=part)
        np.testing.assert_allclose(found / size * 1000, x @ x.T, rtol=0, atol=5e-4 * n_loud)


def test_int8_is_the_exact_product_of_its_integers(driver):
    """The inputs are made so that smoothing and rotating them gives whole numbers."""
    for random, n_rows, n_in, n_out in odd_shapes(18):
        size = int(random.choice([1, 2, 4, 8, 16, 32]))
        n_in, zero = -(-n_in // size) * size, int(random.choice([100, 128]))
        levels = random.integers(-zero, 256 - zero, (n_rows, n_in)).astype(float)
        levels[:, ::768] = 255 - zero  # So that each block's scale is 1.
        mean, gain = random.integers(-3, 3, n_in), 2.0 ** random.integers(-2, 2, n_in)
        x = (levels.reshape(-1, size) @ scipy.linalg.hadamard(size) / size).reshape(levels.shape)
        weights = random.integers(-64, 65, (n_in, n_out), np.int8)
        scales, bias = 2.0 ** random.integers(-4, 4, n_out), random.integers(-9, 9, n_out)
        settings = {"input_mean": mean, "input_gain": gain, "weight_scales": scales, "bias": bias}
        found = driver.linear(
            x / gain + mean, weights, rotation_size=size, zero_point=zero, **settings
        )
        np.testing.assert_array_equal(found, levels @ weights * scales + bias)


def test_the_largest_int8_sums_are_not_clipped(driver):
    weights = np.tile(np.array([[64, -64, 127], [64, -64, 1]], np.int8), (1000, 1))
    found = driver.linear(np.full((1, 2000), 127.0), weights)
    np.testing.assert_array_equal(found[0], 127 * weights.sum(axis=0))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_steps_after_the_product(driver, activation):
    """With x at 0, the bias alone reaches the activation."""
    random = np.random.default_rng(0)
    bias = np.concatenate([np.linspace(-12, 12, 1001), [-1e30, -200, 200, 1e30]]).astype("f4")
    multiplier, residual = random.uniform(-1, 1, (2, 5, len(bias)))
    found = driver.linear(
        np.zeros((5, 3)), np.ones((3, len(bias))), activation, multiplier, residual, bias=bias
    )
    expected = ACTIVATIONS[activation](bias.astype(float)) * multiplier + residual
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=5e-6)


def test_smoothing_and_centring_the_weights(driver):
    random = np.random.default_rng(0)
    x, weights, mean = normal(random, 7, 401), normal(random, 401, 35), normal(random, 401)
    loudness = 10.0 ** random.uniform(-3, 3, 401)
    loud = (weights + 50 * mean[:, None]) / loudness[:, None]
    found = driver.linear(
        x * loudness, loud, input_gain=1 / loudness, weight_mean=50 * mean / loudness
    )
    assert (np.abs(found - x @ weights) <= 1e-4 * norms_product(x, weights)).all()


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(driver, odd, dtype):
    for activation, channel in zip(ACTIVATIONS, [0, 17, 383, 384, 800], strict=True):
        x = np.ones((5, 801))
        x[2, channel] = odd
        found = driver.linear(x, np.ones((801, 3), dtype), activation)
        assert np.isnan(found).tolist() == [[row == 2] * 3 for row in range(5)]


def test_a_weight_that_is_not_finite_spoils_its_own_column_only(driver):
    weights = np.ones((400, 4))
    weights[[0, 399], [1, 3]] = np.nan, -np.inf
    assert np.isnan(driver.linear(np.ones((1, 400)), weights)).tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_row_does_not_depend_on_the_others(driver, dtype):
    random = np.random.default_rng(0)
    x, weights = normal(random, 211, 40), random.integers(-60, 60, (40, 5)).astype(dtype)
    together = driver.linear(x, weights, "gelu")
    for row in 0, 2, 11, 107, 210:  # In a mixed tile, every third row takes the other form.
        np.testing.assert_array_equal(driver.linear(x[[row]], weights, "gelu")[0], together[row])


def random_trees(random, n_sequences, length):
    """Give `ends` and `positions` of forests in depth-first order."""
    positions = np.zeros((n_sequences, length + 1), np.int64)
    for at in range(1, length):
        deeper = positions[:, at - 1] + 1
        positions[:, at] = np.where(
            random.random(n_sequences) < 0.8, deeper, random.integers(deeper)
        )
    closes = [(positions[:, at + 1 :] <= positions[:, [at]]).argmax(1) for at in range(length)]
    return np.stack(closes, axis=1) + np.arange(length) + 1, positions[:, :-1].copy()


def exact_attention(query, key, value, scale, cap, window, ends, positions):
    cells = np.arange(query.shape[1])
    key, value = (x.repeat(query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    scores = np.einsum("sihc,sjhc->shij", query, key) * scale
    scores = cap * np.tanh(scores / cap) if cap else scores
    places = cells[None] if positions is None else positions
    seen = np.abs(places[:, :, None] - places[:, None]) < (window or np.inf)
    if ends is not None:
        seen = seen & (cells <= cells[:, None]) & (cells[:, None] < ends[:, None])
    weights = scipy.special.softmax(np.where(seen[:, None], scores, -np.inf), axis=-1)
    return np.einsum("shij,sjhc->sihc", weights, value)


def test_attention_is_near_the_exact_one(driver):
    for seed in range(24):
        random = np.random.default_rng(seed)
        length, width = random.choice([1, 7, 16, 17, 50]), random.choice([1, 6, 32, 33, 80])
        n_key_heads, group = random.integers(1, 3, 2)
        query = normal(random, 2, length, n_key_heads * group, width)
        key, value = normal(random, 2, 2, length, n_key_heads, width)
        trees = random_trees(random, 2, length) if seed % 2 else (None, None)
        settings = 2 / math.sqrt(width), random.choice([0, 3]), random.choice([0, 1, 5, 20]), *trees
        found = driver.attend(query, key, value, *settings)
        np.testing.assert_allclose(found, exact_attention(query, key, value, *settings), atol=1e-5)


def test_attention_does_not_depend_on_a_tokens_place_in_a_tree(driver):
    random = np.random.default_rng(0)
    ends, positions = random_trees(random, 1, 70)
    inputs = normal(random, 3, 1, 70, 1, 8)
    in_the_tree = driver.attend(*inputs, 1, ends=ends, positions=positions)
    for token in range(40, 70, 7):
        path = np.flatnonzero((np.arange(70) <= token) & (token < ends[0]))
        alone = driver.attend(*inputs[:, :, path], 1, ends=np.full(len(path), len(path)))
        np.testing.assert_array_equal(alone[0, -1], in_the_tree[0, token])


@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("cap", [0, 5])
def test_a_key_that_is_not_finite_spoils_the_tokens_that_see_it(driver, odd, cap):
    query, key, value = np.ones((3, 1, 20, 1, 4))
    key[0, 9, 0, 1] = odd
    found = driver.attend(query, key, value, 1, cap, ends=np.full(20, 20))
    assert np.isnan(found[0, :, 0, 0]).tolist() == [token >= 9 for token in range(20)]


@pytest.mark.parametrize("n_logits", [32, 1024, 1056, 5056])
def test_softmax_is_near_the_exact_one(driver, n_logits):
    """The rows are flat, peaked, huge, full of ties, and padded."""
    random = np.random.default_rng(n_logits)
    logits = random.standard_normal((5, n_logits)) * [[0.1], [8], [3], [1], [3]]
    logits[2], logits[3], logits[4, -20:] = logits[2] - 3000, logits[3].round().clip(max=1), -1e9
    logits, classes = logits.astype("f4"), (random.random((2, n_logits)) < 0.5).astype("f4")
    targets = [random.integers(n_logits - 20, size=count) for count in (1, 4, 5, 9, 2)]
    found = driver.softmax(logits, targets, classes)

    exact = scipy.special.log_softmax(logits.astype(float), axis=1)
    pairs = [(row, row[target]) for row, own in zip(exact, targets, strict=True) for target in own]
    np.testing.assert_allclose(found["log_probs"], [score for _, score in pairs], atol=1e-5)
    tempered = [s * POWERS - scipy.special.logsumexp(row[:, None] * POWERS, 0) for row, s in pairs]
    np.testing.assert_allclose(found["tempered"], np.ravel(tempered), atol=2e-5)
    assert found["n_above"].tolist() == [(row > score).sum() for row, score in pairs]
    assert found["top"].tolist() == exact.argmax(axis=1).tolist()
    assert found["top_logits"].tolist() == logits.max(axis=1).tolist()
    np.testing.assert_allclose(found["top_log_probs"], exact.max(axis=1), atol=1e-5)
    np.testing.assert_allclose(found["entropy"], -(np.exp(exact) * exact).sum(axis=1), atol=1e-5)
    np.testing.assert_allclose(found["classes"], (np.exp(exact) @ classes.T).ravel(), rtol=1e-5)


def test_a_certain_token_has_a_log_probability_of_0(driver):
    logits = np.full((1, 64), -200, "f4")
    logits[0, 40] = 5
    found = driver.softmax(logits, [[40]])
    assert found["log_probs"] == 0 <= found["entropy"] < 1e-30


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_spoils_its_own_row_only(driver, odd):
    logits = np.zeros((4, 1056), "f4")
    logits[0, 0] = logits[1, -1] = logits[2] = odd
    found = driver.softmax(logits, [[5]] * 4)
    assert np.isnan(found["log_probs"]).tolist() == [True, True, True, False]
    assert ((found["top"] >= 0) & (found["top"] < 1056)).all()
