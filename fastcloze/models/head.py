"""The graphs of the head, which reduce a [rows, vocabulary] tensor to a few numbers a row.

Only a `Head` has the decoder's matrix. The others read the log probabilities where they lie, on the
device, so they are cheap to open, and asking for other columns does not load the model again.
"""

from dataclasses import dataclass

import numpy as np

from fastcloze.models.builder import Builder, Value
from fastcloze.models.graph import Graph, GraphOutputs
from fastcloze.models.kernel_builder import KernelBuilder


@dataclass(frozen=True)
class Head(Graph):
    """From some of the body's rows to log probabilities, and those of the targets."""

    kept_on_device = frozenset({"log_probs"})

    def write(self, g: Builder) -> GraphOutputs:
        log_probs = g.op("LogSoftmax", self.architecture.logits(g, self.rows(g)), axis=-1)
        targets = g.input("targets", np.int64, ["readouts"])  # row * n_logits + token
        log_prob = g.op("Gather", g.reshape(log_probs, -1), targets)
        return {"log_probs": (log_probs, np.float32), "log_prob": (log_prob, np.float32)}

    def rows(self, g: Builder) -> Value:
        features = g.input("features", np.float32, ["all_rows", self.architecture.sizes.hidden])
        return g.op("Gather", features, g.input("rows", np.int64, ["rows"]))


@dataclass(frozen=True)
class KernelHead(Head):
    """The head with all of its usual reductions in one CPU kernel, which kernels.h describes."""

    def write(self, g: Builder) -> GraphOutputs:
        assert isinstance(g, KernelBuilder)
        logits = self.architecture.logits(g, self.rows(g))
        log_prob, n_above, top_ids, top_logits, top_log_probs, entropy, class_probs, tempered = (
            g.custom(
                "Softmax",
                8,
                logits,
                g.input("first_targets", np.int64, ["rows_and_end"]),
                g.input("targets", np.int64, ["readouts"]),
                g.input("token_classes", np.float32, ["none_or_two", self.architecture.n_logits]),
                g.input("is_ranked", np.int64, [1]),
                g.input("powers", np.float32, ["powers"]),
            )
        )
        floats = {"log_prob": log_prob, "n_above": n_above, "top_log_probs": top_log_probs}
        floats |= {"entropy": entropy, "class_probs": class_probs, "tempered": tempered}
        floats |= {"logits": logits, "top_logits": top_logits}
        found: GraphOutputs = {name: (value, np.float32) for name, value in floats.items()}
        return found | {"top_ids": (top_ids, np.int64)}


@dataclass(frozen=True)
class FusedHead(Head):
    """What the GPU's kernel reads: the bare logits, any bias, and a buffer that the host fills.

    The last two only pass through, so that all of the kernel's memory is ONNX Runtime's.
    """

    kept_on_device = frozenset({"bare_logits", "bias", "buffer_copy"})

    def write(self, g: Builder) -> GraphOutputs:
        model = self.architecture
        found: GraphOutputs = {
            "bare_logits": (model.bare_logits(g, self.rows(g)), model.logit_type(self.weights)),
            "buffer_copy": (g.op("Identity", g.input("buffer", np.uint8, ["bytes"])), np.uint8),
        }
        if (bias := model.decoder_bias) and self.weights.read(bias)[: model.sizes.vocabulary].any():
            found["bias"] = g.op("Identity", g.weight(bias)), np.float32
        return found


@dataclass(frozen=True)
class ForeignHead(Head):
    """A head that its back end computes by itself, from the feed of a `KernelHead`."""


@dataclass(frozen=True)
class Normalized(Graph):
    """From the logits of `FusedHead` to all log probabilities, for a list of tokens."""

    kept_on_device = frozenset({"log_probs"})
    holds_the_model = False

    def write(self, g: Builder) -> GraphOutputs:
        model = self.architecture
        logits = g.input("bare_logits", model.logit_type(self.weights), ["rows", model.n_logits])
        if bias := model.decoder_bias:
            logits = g.op("Add", g.capped(g.upcast(logits), model.logit_cap), g.weight(bias))
        return {"log_probs": (g.op("LogSoftmax", logits, axis=-1), np.float32)}


@dataclass(frozen=True)
class _Reduction(Graph):
    holds_the_model = False

    breaks_ties: bool = False  # Of two equally probable tokens, the lower id then ranks higher.

    def log_probs(self, g: Builder, rows: Value | None = None) -> Value:
        """Give the log probabilities of all rows or of some."""
        log_probs = g.input("log_probs", np.float32, ["rows", self.architecture.n_logits])
        return g.op("Gather", log_probs, rows) if rows else log_probs

    def is_above(
        self, g: Builder, log_probs: Value, ids: Value, *, shape: list[int | str]
    ) -> Value:
        """Compare tokens with the targets, whose scores are `thresholds`, and ids `target_ids`."""
        thresholds = g.input("thresholds", np.float32, shape)
        is_above = g.op("Greater", log_probs, thresholds)
        if not self.breaks_ties:
            return is_above
        is_earlier = g.op("Less", ids, g.input("target_ids", np.int64, shape))
        is_level = g.op("GreaterOrEqual", log_probs, thresholds)  # 1.26 has no Equal on CUDA.
        return g.op("Or", is_above, g.op("And", is_level, is_earlier))

    def count_above(self, g: Builder, log_probs: Value) -> tuple[Value, type]:
        """In each row, how many tokens rank above that row's target."""
        ids = g.constant(np.arange(self.architecture.n_logits))
        above = self.is_above(g, log_probs, ids, shape=["thresholds", 1])
        return g.op("ReduceSum", g.cast(above, np.float32), g.constant([1]), keepdims=0), np.float32


@dataclass(frozen=True)
class Distribution(_Reduction):
    """Each row's entropy and most probable tokens, and the rank of its first target."""

    def write(self, g: Builder) -> GraphOutputs:
        log_probs = self.log_probs(g)
        terms = g.op("Mul", g.op("Exp", log_probs), log_probs)
        total = g.op("ReduceSum", terms, g.constant([1]), keepdims=0)
        top, top_ids = g.ops("TopK", 2, log_probs, g.input("top_k", np.int64, [1]))
        return {
            "n_above": self.count_above(g, log_probs),
            "entropy": (g.op("Neg", total), np.float32),
            "top_log_probs": (top, np.float32),
            "top_ids": (top_ids, np.int64),
        }


@dataclass(frozen=True)
class RanksByComparing(_Reduction):
    """The ranks of further targets, at the cost of one pass over the vocabulary for each."""

    def write(self, g: Builder) -> GraphOutputs:
        rows = self.log_probs(g, g.input("target_rows", np.int64, ["thresholds"]))
        return {"n_above": self.count_above(g, rows)}


@dataclass(frozen=True)
class RanksBySorting(_Reduction):
    """The ranks of many targets: each row is sorted once, and each target is searched for in it."""

    def write(self, g: Builder) -> GraphOutputs:
        size = self.architecture.n_logits
        rows = self.log_probs(g, g.input("sorted_rows", np.int64, ["sorted"]))
        descending, ids = (g.reshape(x, -1) for x in g.ops("TopK", 2, rows, g.constant([size])))
        # A binary search for the first place in its row that is not above the threshold.
        start = place = g.input("row_starts", np.int32, ["targets"])
        remaining = size
        while remaining > 1:
            half = remaining // 2
            middle = g.op("Add", place, g.constant(half - 1, np.int32))
            met = (g.op("Gather", x, middle) for x in (descending, ids))
            is_above = self.is_above(g, *met, shape=["targets"])
            place = g.op("Where", is_above, g.op("Add", place, g.constant(half, np.int32)), place)
            remaining -= half
        return {"n_above": (g.cast(g.op("Sub", place, start), np.float32), np.float32)}


@dataclass(frozen=True)
class ClassProbabilities(_Reduction):
    """In each row, the total probability of each class of tokens, such as those with a space."""

    def write(self, g: Builder) -> GraphOutputs:
        classes = g.input("token_classes", np.float32, [self.architecture.n_logits, 2])
        totals = g.op("MatMul", g.op("Exp", self.log_probs(g)), classes)
        return {"class_probs": (totals, np.float32)}


@dataclass(frozen=True)
class Tempered(_Reduction):
    """The targets' log probabilities, once every logit is multiplied by `power`."""

    def write(self, g: Builder) -> GraphOutputs:
        scaled = g.op("Mul", self.log_probs(g), g.input("power", np.float32, [1]))
        flat = g.reshape(g.op("LogSoftmax", scaled, axis=-1), -1)
        targets = g.input("targets", np.int64, ["readouts"])
        return {"tempered": (g.op("Gather", flat, targets), np.float32)}


@dataclass(frozen=True)
class NextTokens(_Reduction):
    """For each readout, the most probable of those tokens that one of two masks leaves."""

    def write(self, g: Builder) -> GraphOutputs:
        rows = self.log_probs(g, g.input("target_rows", np.int64, ["readouts"]))
        masks = g.input("masks", np.float32, [2, self.architecture.n_logits])
        allowed = g.op("Add", rows, g.op("Gather", masks, g.input("mask", np.int64, ["readouts"])))
        top, ids = g.ops("TopK", 2, allowed, g.input("n_next", np.int64, [1]))
        return {"next_log_probs": (top, np.float32), "next_ids": (ids, np.int64)}
