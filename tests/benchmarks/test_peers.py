"""fastcloze at its default precision, against the tools that researchers use for the same work."""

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
from tests.benchmarks.racing import rate, run_race
from tests.support.helpers import BASE

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
ROWS = {"cpu": {"cloze": 192, "vectors": 16}, "cuda": {"cloze": 20_000, "vectors": 4000}}
SLOW_PEER_SECONDS = 8  # A peer that needs longer gets only the first rows.
TOLERANCES = {"cloze": {"fp32": 1e-3, "fp16": 0.25}, "vectors": {"fp32": 1e-6, "fp16": 1e-3}}


@pytest.mark.parametrize("name", ["cloze", "vectors"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_lead(device, name, record, results, tmp_path):
    engine, file, count = Engine(BASE, device=device), tmp_path / "rows.parquet", ROWS[device][name]
    workload = built_in(name, Sentences(engine.encoder), engine.encoder.sizes.n_layers)
    if name == "vectors":  # The last layer is all that some peers have.
        workload = replace(workload, task=Embed())
    workload.write(file, 4 * count)
    rows, minicons = pl.read_parquet(file), Minicons(BASE, device, 1)
    rows.filter([minicons.can_take(*row) for row in rows.rows()])[:count].write_parquet(file)
    reference = results_of(Engine(BASE, device="cpu"), workload.task, pq.read_table(file)[:200])
    # test_precisions.py has the other runtimes and types.
    peers = [
        peer
        for peer in race.peers_for(engine.device, workload.peer_method)
        if peer.precision in {"fp32", engine.precision} and peer.name != "OpenVINO"
    ]
    matrix_rate, matrix_rates = machine.matmul_timer(engine, tmp_path, 1), []
    lines = run_race(
        [engine],
        peers,
        workload,
        file,
        reference,
        SLOW_PEER_SECONDS,
        lambda: matrix_rates.append(matrix_rate()),
    )

    ours, *theirs = lines.values()
    leads = {line["peer"]: rate(ours) / rate(line) for line in theirs}
    graph = engine.graph(workload.task.outputs(engine.encoder.sizes))
    flops = count_work(scheduled(engine, workload.task, file), graph)["flops"]
    share = flops * rate(ours) / ours["rows"] / median(matrix_rates)
    hardware = machine.describe(engine.device, race.PACKAGES)
    record({"lead": leads, "share_of_matrix_rate": share, "lines": lines} | hardware)
    with figure(results / f"peers-{device}-{name}", 5.5, 2.6) as drawing:
        report.bars(axes := drawing.subplots(), sorted(lines.values(), key=rate, reverse=True))
        axes.set_xlabel(report.RATE)

    for line in theirs:
        assert line["error_against_fp32"]["max"] < TOLERANCES[name][line["precision"]], line["name"]
    assert min(leads.values()) > 1
    if (device, name) == ("cpu", "cloze"):
        assert min(leads.values()) >= 1.25
        assert leads["minicons"] >= 5
        assert share >= 0.8
