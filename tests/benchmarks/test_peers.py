"""fastcloze's default, against the tools that researchers use, in each of their precisions."""

from dataclasses import replace
from statistics import median

import polars as pl
import pyarrow.parquet as pq
import pytest
import torch

from fastcloze import Engine
from fastcloze.bench import machine, report
from fastcloze.bench.measure import count_work, results_of, scheduled
from fastcloze.bench.peers import race
from fastcloze.bench.peers.masked import Minicons
from fastcloze.bench.workloads import Sentences, built_in
from fastcloze.engine.tasks.embed import Embed
from fastcloze.plotting import figure
from tests.benchmarks.racing import (
    LEVEL,
    assert_leads,
    default_and_fp32,
    leads_of,
    rate,
    run_race,
)
from tests.support.helpers import BASE
from tests.support.internals import encoder_of, executor_of

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
ROWS = {"cpu": {"cloze": 192, "vectors": 16}, "cuda": {"cloze": 20_000, "vectors": 4000}}
SLOW_PEER_SECONDS = 8  # A peer that needs longer gets only the first rows.
TOLERANCES = {"cloze": {"fp32": 1e-3, "fp16": 0.25}, "vectors": {"fp32": 1e-6, "fp16": 1e-3}}


@pytest.mark.parametrize("name", ["cloze", "vectors"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_lead(device, name, record, results, tmp_path):
    default, exact = default_and_fp32(BASE)
    engines = [default, exact] if device == "cpu" else [Engine(BASE, device=device)]
    engine, file, count = engines[-1], tmp_path / "rows.parquet", ROWS[device][name]
    workload = built_in(name, Sentences(encoder_of(engine)), encoder_of(engine).sizes.n_layers)
    if name == "vectors":  # The last layer is all that some peers have.
        workload = replace(workload, task=Embed())
    workload.write(file, 4 * count)
    rows, minicons = pl.read_parquet(file), Minicons(BASE, device, 1)
    rows.filter([minicons.can_take(*row) for row in rows.rows()])[:count].write_parquet(file)
    reference = results_of(executor_of(exact), workload.task, pq.read_table(file)[:200])
    peers = race.peers_for(executor_of(engine).setup.device, workload.peer_method)
    matrix_rate, matrix_rates = machine.matmul_timer(executor_of(engine), tmp_path, 1), []
    lines = run_race(
        engines,
        peers,
        workload,
        file,
        reference,
        SLOW_PEER_SECONDS,
        lambda: matrix_rates.append(matrix_rate()),
    )

    leads = {
        own.precision: leads_of(lines[f"fastcloze, {own.precision}"], lines) for own in engines
    }
    ours = lines[f"fastcloze, {engine.precision}"]  # A matmul of its own type is the measure.
    graph = executor_of(engine).runner(workload.task.outputs(encoder_of(engine).sizes)).graph
    flops = count_work(scheduled(executor_of(engine), workload.task, file), graph)["flops"]
    share = flops * rate(ours) / ours["rows"] / median(matrix_rates)
    hardware = machine.describe(executor_of(engine).setup.device, race.PACKAGES)
    record({"lead": leads, "share_of_matrix_rate": share, "lines": lines} | hardware)
    with figure(results / f"peers-{device}-{name}", 5.5, 3.6) as drawing:
        report.bars(axes := drawing.subplots(), sorted(lines.values(), key=rate, reverse=True))
        axes.set_xlabel(report.RATE)

    for line in lines.values():
        if line["peer"] and (tolerance := TOLERANCES[name].get(line["precision"])):
            assert line["error_against_fp32"]["max"] < tolerance, line["name"]
    if device == "cuda":
        assert min(leads[engine.precision].values()) > 1
        return
    assert leads["fp32"]["tuned loop, fp32"] >= LEVEL
    if name == "cloze":
        assert leads["int16"]["minicons, fp32"] >= 5
        assert share >= 0.8
    assert_leads(leads["int16"], over_fp32=1.25)
