"""The head for fp16 on a GPU, whose time goes into moving [rows, vocabulary] tensors.

No such tensor is made in fp32. The logits stay as the matmul rounded them, and are reduced in
blocks of 64 tokens by kernels that accumulate in fp32. Everything after that is in fp32, so a log
probability is a logit less an fp32 normalizer, and is never itself rounded to fp16.
"""

from dataclasses import dataclass

import numpy as np

from fastcloze.models.architectures.base import VOCABULARY_MULTIPLE as BLOCK
from fastcloze.models.architectures.base import Architecture, Direct
from fastcloze.models.builder import Builder, Value
from fastcloze.models.graph import Graph, GraphOutputs
from fastcloze.models.weights import Weights

_LARGEST_BIAS = 16.0
_OPSET = 21  # CUDA has no MaxPool for later ones.
_IMPOSSIBLE_LOGIT = -20_000.0  # Twice this, less another logit, is still finite in fp16.


def is_possible(architecture: Architecture, weights: Weights) -> bool:
    """Say whether a model's logits come straight from an fp16 matmul, in whole blocks.

    A large bias would be rounded coarsely in fp16. One that suppresses tokens would also make
    CUDA's MaxPool, which starts from a block's first logit less 1, find no maximum.
    """
    is_half = weights.float_type == np.float16
    if not (is_half and isinstance(architecture, Direct)) or architecture.logit_cap:
        return False
    bias = weights.read("decoder.bias")[: architecture.sizes.vocabulary]
    return bool(np.abs(bias).max() <= _LARGEST_BIAS)


def padding_bias(g: Builder, architecture: Architecture, *shape: int) -> Value:
    """Give what must be added to `BlockedHead`'s logits to rule out the padding tokens."""
    is_padding = np.arange(architecture.n_logits) >= architecture.sizes.vocabulary
    return g.constant((is_padding * _IMPOSSIBLE_LOGIT).reshape(shape), np.float16)


class _Blocks:
    """The logits as [rows, blocks, BLOCK].

    Only the last block has padding tokens. To rule them out in `all` would take a pass over every
    logit, so that block is reduced again from `last`, which is a copy with them ruled out.
    """

    def __init__(self, g: Builder, architecture: Architecture, logits: Value) -> None:
        n_blocks = architecture.n_logits // BLOCK
        self._g, last = g, g.constant([n_blocks - 1])
        self._is_last = g.constant(np.arange(n_blocks) == n_blocks - 1, bool)
        self.all = g.reshape(logits, 0, -1, BLOCK)
        self.bias = padding_bias(g, architecture, -1, BLOCK)
        self.last = g.op(
            "Add", g.op("Gather", self.all, last, axis=1), g.op("Gather", self.bias, last)
        )

    def merged(self, of_all: Value, of_last: Value) -> Value:
        return self._g.op("Where", self._is_last, of_last, of_all)


def _row_sums(g: Builder, x: Value) -> Value:
    return g.op("ReduceSum", x, g.constant([1]))


def _block_sums(g: Builder, blocks: Value) -> Value:
    """Sum each block of [rows, blocks, BLOCK], and give [rows, blocks]."""
    return g.reshape(g.op("MatMul", blocks, g.constant(np.ones((BLOCK, 1)), np.float16)), 0, -1)


def _shares(g: Builder, blocks: Value) -> Value:
    """Give each token's share of the probability of its block."""
    return g.op("Softmax", blocks, axis=-1)


def _peaks(g: Builder, blocks: Value, shares: Value) -> tuple[Value, Value]:
    """Give each block's largest logit, and that token's share."""
    # Unlike ReduceMax, a MaxPool that gives its indices needs no cuDNN.
    pooled = g.ops("MaxPool", 2, g.reshape(blocks, 0, 1, -1), kernel_shape=[BLOCK], strides=[BLOCK])
    maxima, indices = (g.reshape(x, 0, -1) for x in pooled)
    return maxima, g.op("Gather", g.reshape(shares, -1), indices)


@dataclass(frozen=True)
class BlockedHead(Graph):
    """From some of the body's rows to logits and normalizers, and the targets' log probabilities.

    A normalizer is the log of the sum of the exponentials of a row's or a block's logits.
    A block's is its largest logit less the log of that token's share. That share is at least
    1 / BLOCK, so fp16 holds it to one part in 2,048.
    """

    kept_on_device = frozenset(
        {"logits", "normalizers", "shares", "block_normalizers", "block_maxima"}
    )

    def write(self, g: Builder) -> GraphOutputs:
        g.graph.opset_imports[""] = _OPSET
        logits = self._logits(g)
        blocks = _Blocks(g, self.architecture, logits)
        shares = _shares(g, blocks.all)
        peaks = _peaks(g, blocks.all, shares), _peaks(g, blocks.last, _shares(g, blocks.last))
        maxima, share = map(blocks.merged, *peaks)
        # CUDA may give a wrong index in a block whose logits are all hugely negative.
        share = g.op("Max", share, g.constant(1 / BLOCK, np.float16))
        by_block = g.op("Sub", g.upcast(maxima), g.op("Log", g.upcast(share)))
        largest = g.ops("TopK", 2, by_block, g.constant([1]))[0]
        total = _row_sums(g, g.op("Exp", g.op("Sub", by_block, largest)))
        normalizers = g.op("Add", largest, g.op("Log", total))
        targets = g.input("targets", np.int64, ["readouts"])  # row * n_logits + token
        rows = g.op("Div", targets, g.constant(self.architecture.n_logits))
        log_prob = g.op(
            "Sub",
            g.upcast(g.op("Gather", g.reshape(logits, -1), targets)),
            g.op("Gather", g.reshape(normalizers, -1), rows),
        )
        return {
            "logits": (logits, np.float16),
            "normalizers": (normalizers, np.float32),
            "shares": (shares, np.float16),
            "block_normalizers": (by_block, np.float32),
            "block_maxima": (maxima, np.float16),
            "log_prob": (log_prob, np.float32),
        }

    def _logits(self, g: Builder) -> Value:
        model = self.architecture
        assert isinstance(model, Direct)
        features = g.input("features", np.float32, ["all_rows", model.sizes.hidden])
        rows = g.input("rows", np.int64, ["rows"])
        inputs = model.head(g, g.downcast(g.op("Gather", features, rows)))
        bias = None
        if self.weights.read("decoder.bias")[: model.sizes.vocabulary].any():
            least = g.constant(_IMPOSSIBLE_LOGIT, np.float32)
            bias = g.downcast(g.op("Max", g.weight("decoder.bias"), least))
        return g.op("Gemm", inputs, g.weight("decoder.weight"), *filter(None, [bias]), transB=1)


@dataclass(frozen=True)
class BlockedDistribution(Graph):
    """Each row's entropy and most probable tokens, and the rank of its first target."""

    holds_the_model = False

    def write(self, g: Builder) -> GraphOutputs:
        logits = g.input("logits", np.float16, ["rows", self.architecture.n_logits])
        normalizers = g.input("normalizers", np.float32, ["rows", 1])
        blocks = _Blocks(g, self.architecture, logits)
        targets = g.input("first_targets", np.int64, ["rows", 1, 1])
        thresholds = g.op("Gather", g.reshape(logits, -1), targets)

        def count_above(x: Value) -> Value:
            return _block_sums(g, g.cast(g.op("Greater", x, thresholds), np.float16))

        counts = blocks.merged(count_above(blocks.all), count_above(blocks.last))
        n_above = _row_sums(g, g.upcast(counts))
        top, top_ids = self._top(g, blocks)
        return {
            "n_above": (g.reshape(n_above, -1), np.float32),
            "entropy": (g.reshape(self._entropy(g, blocks, normalizers), -1), np.float32),
            "top_log_probs": (g.op("Sub", top, normalizers), np.float32),
            "top_ids": (top_ids, np.int64),
        }

    def _entropy(self, g: Builder, blocks: _Blocks, normalizers: Value) -> Value:
        """Add the entropy of the choice of a block to the expected entropy within a block."""

        def mean_log_share(x: Value, shares: Value) -> Value:
            return _block_sums(g, g.op("Mul", shares, g.op("LogSoftmax", x, axis=-1)))

        of_all = mean_log_share(
            blocks.all, g.input("shares", np.float16, ["rows", "blocks", BLOCK])
        )
        of_last = mean_log_share(blocks.last, _shares(g, blocks.last))
        within = g.upcast(blocks.merged(of_all, of_last))
        by_block = g.input("block_normalizers", np.float32, ["rows", "blocks"])
        log_probs = g.op("Sub", by_block, normalizers)
        terms = g.op("Mul", g.op("Exp", log_probs), g.op("Add", log_probs, within))
        return g.op("Neg", _row_sums(g, terms))

    def _top(self, g: Builder, blocks: _Blocks) -> tuple[Value, Value]:
        """The k largest logits lie in the k blocks with the largest maxima."""
        maxima = g.input("block_maxima", np.float16, ["rows", "blocks"])
        best = g.ops("TopK", 2, g.upcast(maxima), g.input("n_top_blocks", np.int64, [1]))[1]
        firsts = g.input("first_blocks", np.int64, ["rows", 1])
        candidates = g.op("Gather", g.reshape(blocks.all, -1, BLOCK), g.op("Add", firsts, best))
        candidates = g.op("Add", candidates, g.op("Gather", blocks.bias, best))
        top_k, size = g.input("top_k", np.int64, [1]), g.constant(BLOCK)
        top, places = g.ops("TopK", 2, g.upcast(g.reshape(candidates, 0, -1)), top_k)
        which = g.op("Div", places, size)
        skipped = g.op("Sub", g.op("GatherElements", best, which, axis=1), which)
        return top, g.op("Add", places, g.op("Mul", skipped, size))

    def feed(self, first_targets: np.ndarray, top_k: int) -> dict[str, np.ndarray]:
        """Give the inputs that come from the host. A target is row * n_logits + token."""
        n_blocks = self.architecture.n_logits // BLOCK
        return {
            "first_targets": first_targets[:, None, None],
            "first_blocks": n_blocks * np.arange(len(first_targets), dtype=np.int64)[:, None],
            "n_top_blocks": np.array([min(top_k, n_blocks)], np.int64),
            "top_k": np.array([top_k], np.int64),
        }
