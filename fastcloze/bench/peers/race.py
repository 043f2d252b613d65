"""Which peers run, on which rows, and at which settings. This module imports none of them."""

import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastcloze.bench.machine import is_fast_here
from fastcloze.bench.measure import Record, error_against, idle_like, run_alone, spread
from fastcloze.bench.workloads import TARGETS_PER_CONTEXT, Workload
from fastcloze.engine.executor import Executor
from fastcloze.errors import FastclozeError
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.runtime.device import Device
from fastcloze.tables.read.columns import text_column
from fastcloze.tables.read.source import open_source

Row = tuple[str, ...]

PACKAGES = ["torch", "transformers", "optimum", "minicons", "openvino", "ctranslate2"]
_BATCH_TOKENS = {"cpu": [256, 512, 1024, 2048], "cuda": [4096, 16_384, 65_536]}
_CAUSAL_METHODS = ("words", "completions")
_BLANK = re.compile(r"\[MASK\]|<mask>|_{3,}")
_MARKERS = re.compile(r"^\s*(\[CLS\]|<s>) ?| ?(\[SEP\]|</s>)\s*$")


@dataclass(frozen=True)
class Peer:
    name: str
    precision: str
    code: str  # Its module in this package, and its class.
    needs: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("surprisal", "vectors")

    def __str__(self) -> str:
        return f"{self.name}, {self.precision}"

    @property
    def absent_packages(self) -> list[str]:
        return [name for name in ("torch", *self.needs) if not find_spec(name)]


def peers_for(device: Device, method: str) -> list[Peer]:
    """Every peer that has a way to this work on this device, whether it is installed or not."""
    on_cpu = device.gpu is None
    cpu_types = ["fp32", "bf16"] if is_fast_here("bf16") else ["fp32"]
    types = cpu_types if on_cpu else ["fp16", "bf16"]
    if method in _CAUSAL_METHODS:
        loops = [Peer("tuned loop", t, "causal.TunedLoop", (), _CAUSAL_METHODS) for t in types]
        minicons = Peer("minicons", "fp32", "causal.Minicons", ("minicons",), _CAUSAL_METHODS)
        plain = Peer("loop without a cache", types[0], "causal.SortedLoop")
        return [*loops, plain, minicons] if method == "completions" else [*loops, minicons]
    peers = [Peer("tuned loop", precision, "masked.TunedLoop") for precision in types]
    peers.append(Peer("optimum", types[0], "masked.Optimum", ("optimum",)))
    if on_cpu:
        peers += [
            Peer("OpenVINO", types[-1], "runtimes.OpenVino", ("openvino", "optimum")),
            Peer("CTranslate2", "int8", "runtimes.CTranslate2", ("ctranslate2",)),
        ]
    distribution = "masked.MiniconsDistribution"
    peers += [
        Peer("plain loop", "fp32", "masked.PlainLoop"),
        Peer("pipeline", "fp32", "masked.Pipeline"),
        Peer("minicons", "fp32", "masked.Minicons", ("minicons",)),
        Peer("minicons distribution", "fp32", distribution, ("minicons",), ("surprisal",)),
    ]
    return [peer for peer in peers if method in peer.methods]


def comparable(executor: Executor, workload: Workload, table: pa.Table) -> pa.Table:
    """The rows that peers can do too: those that fit the model, with a target of one token."""
    if workload.peer_method == "words":  # The built-in texts all fit.
        return table
    found, _ = run_alone(idle_like(executor), workload.task, open_source(table))
    notes = found["note"].cast(pa.string()).fill_null("")
    harmless = pc.is_in(notes, pa.array(["", "right_context_unused"]))
    is_plain = pc.and_(pc.equal(found["status"], "ok"), harmless)
    if workload.peer_method == "surprisal":
        is_plain = pc.and_(is_plain, pc.equal(found["n_pieces"], 1))
    if not len(table := table.filter(is_plain)):
        raise FastclozeError("--peers needs rows with one blank and a target of one token.")
    return table


def rows_for_peers(workload: Workload, table: pa.Table) -> list[Row]:
    """Peers know one form of blank, and add the start and end tokens themselves."""
    names = [column.name for column in workload.task.columns()]
    if workload.peer_method == "vectors":
        names = ["text"]
    texts, *others = (text_column(table, name).to_arrow().to_pylist() for name in names)
    texts = [_BLANK.sub("[MASK]", _MARKERS.sub("", text)) for text in texts]
    if workload.peer_method == "completions":
        texts = [text.partition("[MASK]")[0].rstrip() for text in texts]
    return list(zip(texts, *others, strict=True))


class TunedPeer:
    """A peer that is loaded, warmed up and tuned. Each trial of a setting takes about `seconds`."""

    def __init__(
        self,
        peer: Peer,
        executor: Executor,
        method: str,
        rows: Sequence[Row],
        *,
        threads: int,
        seconds: float,
        most_seconds: float = math.inf,
    ) -> None:
        """A peer that would need more than `most_seconds` for all rows gets only the first."""
        import_module("fastcloze.bench.peers.masked").prepare(threads)
        module, _, name = peer.code.partition(".")
        kind = getattr(import_module(f"fastcloze.bench.peers.{module}"), name)
        folder = Checkpoint(
            executor.model.bundle.model, executor.model.bundle.revision
        ).whole_folder()
        self.peer, self._tool = (
            peer,
            kind(str(folder), str(executor.setup.device), 1, peer.precision),
        )
        self._method: Callable[..., np.ndarray] = getattr(self._tool, method)
        self._offsets = [at for at, row in enumerate(rows) if self._tool.can_take(*row)]
        if not self._offsets:
            raise ValueError("it can take none of these rows")
        self._rows = [rows[at] for at in self._offsets]
        # A peer that shares work among a context's targets is always given all of them.
        self._together = TARGETS_PER_CONTEXT if method == "completions" and kind.by_length else 1
        self._has_words = method == "words"
        rate = self._tune(_BATCH_TOKENS[executor.setup.device.kind], threads, seconds)
        self._rows = self._rows[: self._whole(min(rate * most_seconds, len(rows)))]
        self.seconds: list[float] = []

    def _whole(self, count: float) -> int:
        return math.ceil(count / self._together) * self._together

    def time_round(self) -> None:
        taken, self._found = self._run(self._rows)
        self.seconds.append(taken)

    def record(self, reference: np.ndarray | None) -> Record:
        error = None
        if reference is not None:
            offsets = range(len(reference)) if self._has_words else self._offsets
            if shared := [at for at in offsets if at < len(reference)]:
                error = error_against(reference[shared], self._found)
        return {
            "peer": self.peer.name,
            "precision": self.peer.precision,
            "rows": len(self._found),
            "batch_size": self._tool.batch_size,
            "streams": self._tool.n_streams,
            "rows_per_second": spread([len(self._found) / taken for taken in self.seconds]),
            "error_against_fp32": error,
        }

    def _run(self, rows: Sequence[Row]) -> tuple[float, np.ndarray]:
        columns = [list(column) for column in zip(*rows, strict=True)]
        started, found = time.perf_counter(), self._method(*columns)
        return time.perf_counter() - started, found

    def _tune(self, budgets: Sequence[int], threads: int, seconds: float) -> float:
        """Keep the fastest batch size and number of streams, and give their rows a second."""
        tool = self._tool
        lengths = list(map(len, tool.tokenizer([row[0] for row in self._rows[:500]])["input_ids"]))
        sizes = sorted({max(round(tokens / np.mean(lengths)), 1) for tokens in budgets})
        sizes = sizes if tool.has_batches else [1]
        tool.batch_size = sizes[0]
        self._run(self._rows[:1])  # Loads the model.
        count = 2
        while (taken := self._run(self._rows[:count])[0]) < seconds / 4 and count < len(self._rows):
            count *= 4
        n_rows = min(count, len(self._rows)) * seconds / taken
        trial = self._trial_rows(self._whole(max(n_rows, self._together * tool.least_contexts)))
        rates = {}
        for n_streams in sorted({1, threads}) if tool.has_streams else [1]:
            tool.n_streams = n_streams
            self._run(trial[:n_streams])
            for size in sizes:
                tool.batch_size = size
                with suppress(import_module("torch").OutOfMemoryError):
                    rates[n_streams, size] = len(trial) / self._run(trial)[0]
                if size * n_streams >= len(trial):  # A larger batch would change nothing.
                    break
        tool.n_streams, tool.batch_size = max(rates, key=rates.__getitem__)
        return max(rates.values())

    def _trial_rows(self, count: int) -> Sequence[Row]:
        """A peer that sorts is tried on rows of middling length, which need as little padding."""
        if not self._tool.by_length:
            return self._rows[:count]
        first = max(len(self._rows) - count, 0) // 2 // self._together * self._together
        return sorted(self._rows, key=lambda row: (len(row[0].split()), row[0]))[first:][:count]
