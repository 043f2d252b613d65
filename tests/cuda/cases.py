"""Cases that run under the dry run, several to a process. Each returns what its test asserts on.

Usage: python -m tests.cuda.cases CASES, where CASES is JSON: {name: [function, *arguments]}
"""

import ctypes
import io
import json
import logging
import os
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

from fastcloze import Engine, FastclozeError
from fastcloze.kernels import cuda
from fastcloze.models.batch import Outputs
from fastcloze.models.builder import Builder
from fastcloze.runtime import self_check
from fastcloze.runtime.backends import fused_head, onnx_cpu
from tests.support.dry_run import events, number, unordered_work
from tests.support.internals import executor_of, weights_of

LOG = Path(os.environ["CUDA_DRY_RUN_LOG"])
ROW = {"context": "a ___ .", "target": "a"}


def unchecked(model, device="cuda", **options):
    return Engine(model, device=device, self_check=False, **options)


def provider_options(runner):
    head = runner.network.session(runner.network.head)._session.session
    return head.get_provider_options()["CUDAExecutionProvider"]


def live_bytes():
    return next((number(e, "live") for e in reversed(events(LOG)) if "live=" in e), 0)


def refusal(model):
    try:
        Engine(model, device="cuda").score(ROW)
    except FastclozeError as error:
        return str(error)
    return "The run was not refused."


def with_a_cpu_node(model):
    norm = Builder.norm

    def with_hardmax(graph, *rest):
        return graph.cast(graph.op("Hardmax", graph.upcast(norm(graph, *rest))), "f2")

    with (
        mock.patch.object(onnx_cpu, "serialized", lambda graph, _: graph.serialize()),
        mock.patch.object(Builder, "norm", with_hardmax),
    ):
        return refusal(model)


def many_rows(model):
    rows = [{"context": f"{n:04d} " + "a " * 20 + "___ .", "target": "dog"} for n in range(1500)]
    start, engine = LOG.stat().st_size, unchecked(model)
    return {
        "n_scored": engine.score(rows)["surprisal_bits"].count(),
        "batch_tokens": executor_of(engine)._runner.limits.tokens,
        "ran_out": any(event.startswith("oom") for event in events(LOG, start)),
    }


def taking_turns(model):
    start, engine = LOG.stat().st_size, unchecked(model)
    for top_k in 1, 2:
        engine.score(ROW, top_k=top_k)
        engine.embed(["a <strong>dog</strong>"], layers=top_k)
    copies = [event for event in events(LOG, start) if event.startswith("copy h2d")]
    return sum(number(e, "bytes") for e in copies), weights_of(engine, "fp16").path.stat().st_size


def unloading(model, n_times):
    """Give the bytes on the device when loaded and when unloaded, and those of the weights."""
    before, engine, found = live_bytes(), unchecked(model), []
    for _ in range(n_times):
        engine.score(ROW)
        loaded = live_bytes() - before
        engine.unload()
        found.append(
            (loaded, live_bytes() - before, weights_of(engine, "fp16").path.stat().st_size)
        )
    return found


def settings(model, tuning):
    start = LOG.stat().st_size
    runner = executor_of(unchecked(model, "cuda:1", gpu_tuning=tuning)).runner(
        Outputs(log_prob=True)
    )
    return {
        "batches_in_flight": runner.batches_in_flight,
        "strict": provider_options(runner).get("enable_skip_layer_norm_strict_mode", "1"),
        "contexts": [event for event in events(LOG, start) if event.startswith("context")],
    }


def handles(model, texts):
    """Count the streams and the cuBLAS handles that are made for texts of several kinds."""
    start, engine = LOG.stat().st_size, unchecked(model)
    for rows in texts:
        engine.score(rows)
    log = events(LOG, start)
    return [log.count("create stream"), log.count("create cublas")]


def tensor_float_in_the_layers(model, precision):
    runner = executor_of(unchecked(model, precision=precision)).runner(Outputs(log_prob=True))
    (body,) = runner.network.session(runner.graph)._sessions.values()
    return body.session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"]


def tensor_float(model, precision):
    logging.basicConfig(stream=(notices := io.StringIO()), force=True)
    engine = unchecked(model, precision=precision)
    use_tf32 = provider_options(executor_of(engine).runner(Outputs(log_prob=True)))["use_tf32"]
    return engine.precision, use_tf32, notices.getvalue()


def two_in_flight(model, n_rows):
    """Each row is a batch. Count the launches and their threads, and list unordered work."""
    rows = [
        {"context": f"{n:04d} " + "a " * (n % 9) + "___ .", "target": "a"} for n in range(n_rows)
    ]
    start = LOG.stat().st_size
    unchecked(model, max_batch_tokens=8).score(rows)
    n_launches = sum("fused_head" in event for event in events(LOG, start))
    return n_launches, threads_that_multiplied(start), unordered_work(LOG)


def threads_that_multiplied(start):
    lines = LOG.read_bytes()[start:].decode().splitlines()
    return len({line.split()[2] for line in lines if " gemm " in line})


def self_check_threads(model):
    start = LOG.stat().st_size
    with suppress(FastclozeError):  # The device gives zeros.
        Engine(model, device="cuda", precision="fp32", gpu_tuning="summed-entropy").score(ROW)
    return threads_that_multiplied(start)


def failing_handle(model, status):
    """cuBLAS fails to make a handle for a batch's stream, once the model has been loaded."""
    engine, rows = unchecked(model), [{"context": f"{n} a ___ .", "target": "a"} for n in range(9)]
    runner = executor_of(engine).runner(Outputs(log_prob=True, top_k=1))
    ctypes.CDLL(None).dry_run_fail_next_handle(status)
    try:
        return engine.score(rows)["surprisal_bits"].count(), runner.limits.tokens
    except FastclozeError as error:
        return str(error)


def failing_handle_in_the_self_check(model, status):
    def failing(graph, session):
        ctypes.CDLL(None).dry_run_fail_next_handle(status)
        check(graph, session)

    logging.basicConfig(stream=(notices := io.StringIO()), force=True)
    check = self_check.require_sound_kernel
    with mock.patch.object(self_check, "require_sound_kernel", failing):
        return refusal(model), notices.getvalue()


def without_nvrtc(model):
    logging.basicConfig(stream=(notices := io.StringIO()), force=True)
    start = LOG.stat().st_size
    fused_head.kernel_on.cache_clear()
    with mock.patch.object(cuda, "cubin", lambda sm, major: cuda.compiled(sm, 99)):
        n_scored = unchecked(model).score(ROW)["surprisal_bits"].count()
    return n_scored, any("fused_head" in event for event in events(LOG, start)), notices.getvalue()


def bad_launches(model):
    """Return the dry run's complaint about each of some launches that a GPU would fault on."""

    def complaint(n_rows=None, **changes):
        def changed(kernel, request, given_rows, results):
            for name, change in changes.items():
                setattr(request, name, change(getattr(request, name)))
            run(kernel, request, given_rows if n_rows is None else n_rows, results)

        with mock.patch.object(fused_head._OnGpu, "run", changed):
            try:
                engine.score(ROW)
            except FastclozeError as error:
                return str(error)

    engine, run = unchecked(model), fused_head._OnGpu.run
    found = [complaint(), complaint(0), complaint(1 << 30), complaint(logits=lambda at: at + 2)]
    found.append(complaint(targets=lambda at: id(ROW)))
    with mock.patch.object(fused_head._OnGpu, "_in_context", nullcontext):
        return [*found, complaint()]


if __name__ == "__main__":
    cases = json.loads(sys.argv[1]).items()
    print(json.dumps({name: globals()[case](*arguments) for name, (case, *arguments) in cases}))
