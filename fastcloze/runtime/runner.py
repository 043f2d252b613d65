"""Run a schedule's buckets in batches, recover from a lack of memory, and order the results."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from fastcloze.errors import FastclozeError, Option, ResumableError, log
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.runtime.backends import OutOfMemoryError, cause_of
from fastcloze.runtime.batching import (
    MAX_ELEMENTS,
    REOPENING_TIME,
    Limits,
    Schedule,
    batches,
    thread_layouts,
)
from fastcloze.runtime.cgroups import free_memory
from fastcloze.runtime.isolation import rerun_non_finite
from fastcloze.runtime.network import Network

_LENS_COPIES = 4


class Runner:
    def __init__(self, network: Network, outputs: Outputs, max_batch_tokens: int | None) -> None:
        self.network, self.outputs, self.graph = network, outputs, network.body(outputs)
        self.device = device = network.setup.device
        sizes = network.architecture.sizes
        self._hidden = sizes.hidden
        widest = max(2 * sizes.intermediate, 4 * sizes.hidden * len(outputs.layers))
        own = network.architecture.cpu_batch_tokens if device.gpu is None else None
        tokens = min(max_batch_tokens or own or device.max_batch_tokens, MAX_ELEMENTS // widest)
        if outputs.lens:  # Each of its layers keeps a batch's rows, so more layers get fewer rows.
            tokens = max(_LENS_COPIES * tokens // (_LENS_COPIES + len(outputs.lens) - 1), 1)
        head_rows = min(device.max_head_logits // network.architecture.n_logits, tokens)
        self.limits = Limits(tokens, max(head_rows, 1))
        # ONNX Runtime's CUDA Einsum and Softmax, which a traced graph may hold, are corrupted by
        # a second run on the same session (its issues 32342 and 22554).
        is_alone = "one-run" in network.setup.tunings or not network.architecture.is_hand_built
        self.batches_in_flight = 1 if is_alone else device.batches_in_flight
        self._is_size_asked = max_batch_tokens is not None
        self._time_lost = 0.0  # By keeping to a thread layout that was not the best.
        self._shrinking = threading.Lock()
        self._in_use = threading.Lock()  # A worker has two shards in flight, but one device.

    def run(self, schedule: Schedule, on_batch: Callable[[float], None]) -> Results:
        """Results in the order that they were asked for.

        `on_batch` is told each finished batch's share of the work, and may raise to stop the run.
        """
        with self._in_use:
            concurrent_batches, limits = self._choose_layout(schedule)
            results = self._run_buckets(schedule, concurrent_batches, limits, on_batch)
        return {name: results.pop(name).take(schedule.order, axis=0) for name in list(results)}

    def _choose_layout(self, schedule: Schedule) -> tuple[int, Limits]:
        """Choose how many batches run at once, and how large they are.

        The CPU moves to a better layout once the present one has lost as much time as that takes.
        """
        network = self.network
        if self.device.batches_in_flight or network.architecture.backend or not schedule.buckets:
            return self.batches_in_flight or 1, self.limits
        fitting = thread_layouts(
            [bucket.ids.shape for bucket in schedule.buckets],
            network.setup.n_threads,
            network.architecture.sizes,
            free_memory(),
            self.limits.tokens,
            is_asked=self._is_size_asked,
        )
        best = min(fitting, key=lambda layout: layout.time)
        by_concurrency = {layout.concurrent_batches: layout for layout in fitting}
        chosen = by_concurrency.get(network.concurrent_batches, best)
        self._time_lost += chosen.time - best.time
        if self._time_lost > REOPENING_TIME:
            chosen, self._time_lost = best, 0
        network.expect(chosen.concurrent_batches)
        return chosen.concurrent_batches, replace(self.limits, tokens=chosen.batch_tokens)

    def _run_buckets(
        self,
        schedule: Schedule,
        concurrent_batches: int,
        limits: Limits,
        on_batch: Callable[[float], None],
    ) -> Results:
        planned, count = [], 0
        for bucket in schedule.buckets:
            planned += [(count + at, batch) for at, batch in batches(bucket, limits)]
            count += len(bucket)
        # The largest goes first, because the memory that it takes then serves all the others.
        planned.sort(key=lambda item: -item[1].ids.size)
        n_tokens = sum(batch.ids.size for _, batch in planned)
        n_next = min(self.outputs.n_next, schedule.most_next or self.outputs.n_next)
        outputs = replace(self.outputs, n_next=n_next)
        results = outputs.empty_results(count, self._hidden)

        def run_one(item: tuple[int, Batch]) -> None:
            start, batch = item
            self._run_into(results, start, batch, outputs)
            if self.network.architecture.objective == "causal":
                own = {name: values[start : start + len(batch)] for name, values in results.items()}
                rerun_non_finite(batch, own, partial(self.run_batch, outputs=outputs))
            on_batch(batch.ids.size / n_tokens)

        pool = ThreadPoolExecutor(concurrent_batches, "fastcloze-model")
        try:
            list(pool.map(run_one, planned))
        finally:
            pool.shutdown(cancel_futures=True)
        return results

    def run_batch(self, batch: Batch, outputs: Outputs | None = None) -> Results:
        outputs = outputs or self.outputs
        results = outputs.empty_results(len(batch), self._hidden)
        self._run_into(results, 0, batch, outputs)
        return results

    def run_together(self, some: list[Batch]) -> list[Results]:
        """Run batches with as many in flight as a real run has."""
        with ThreadPoolExecutor(self.batches_in_flight or self.network.concurrent_batches) as pool:
            return list(pool.map(self.run_batch, some))

    def _run_into(self, results: Results, start: int, whole: Batch, outputs: Outputs) -> None:
        for offset, batch in batches(whole, limits := self.limits):  # The limits may have shrunk.
            at = start + offset
            try:
                found = self.network.run(batch, outputs, limits.head_rows)
            except OutOfMemoryError as error:
                self._shrink(limits, batch, error)
            except FastclozeError:
                raise
            except Exception as error:
                raise ResumableError(
                    f"The model failed on {self.device}: {cause_of(error)}.",
                    f"Try another {Option('device')}.",
                ) from error
            else:
                for name, values in found.items():
                    results[name][at : at + len(batch)] = values
                continue
            self._run_into(results, at, batch, outputs)

    def _shrink(self, tried: Limits, failed: Batch, error: Exception) -> None:
        with self._shrinking:
            if self.limits != tried:
                return  # Another run in flight has seen to it.
            self.limits = tried.halved(failed)
            if self.limits == tried:
                raise FastclozeError(
                    f"{self.device} is out of memory for one sequence of {failed.ids.shape[1]} "
                    "tokens.",
                    f"Free some memory, or use a smaller model or another {Option('device')}.",
                ) from error
            self.network.close_graphs()
            log.warning(f"Out of memory: going on with batches of {self.limits.tokens:,} tokens.")
