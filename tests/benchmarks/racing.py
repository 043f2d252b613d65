"""Time our engines and some peers on the same rows and threads, in interleaved rounds.

fastcloze is timed from a parquet file to shards, with all of its columns. A peer is timed from
Python lists to one array, at the fastest of its batch sizes.
"""

import math

import pyarrow.parquet as pq
import pytest
import torch

from fastcloze import Engine
from fastcloze.bench import report
from fastcloze.bench.measure import error_against, file_to_shards, results_of, spread
from fastcloze.bench.peers import race
from fastcloze.plotting import figure, series
from fastcloze.runtime.device import count_cores
from tests.support.internals import executor_of

TRIAL_SECONDS = 1.5
LEVEL = 0.9  # Two tools that are level differ by up to a tenth from run to run.


def run_race(
    engines, peers, workload, file, reference, most_seconds=math.inf, each_round=None, rounds=3
):
    """One record for each engine and peer, by its name. Only we get the rows as they are saved."""
    table, task, lines = pq.read_table(file), workload.task, {}
    errors = [
        error_against(reference, results_of(executor_of(engine), task, table)) for engine in engines
    ]
    rows = race.rows_for_peers(workload, table)
    limits = {"threads": count_cores(), "most_seconds": most_seconds}
    tuned_peers = [
        race.TunedPeer(
            peer,
            executor_of(engines[0]),
            workload.peer_method,
            rows,
            seconds=TRIAL_SECONDS,
            **limits,
        )
        for peer in peers
    ]
    rates = [[] for _ in engines]
    for _ in range(rounds):
        # A peer's idle threads spin for a while, and would slow whichever engine is timed first.
        file_to_shards(executor_of(engines[0]), task, file)
        for engine, found in zip(engines, rates, strict=True):
            seconds, outcome = file_to_shards(executor_of(engine), task, file)
            found.append((n_rows := outcome.statuses["ok"]) / seconds)
        if each_round:
            each_round()
        for tuned in tuned_peers:
            assert torch.get_num_threads() == limits["threads"], "one peer has slowed the others"
            tuned.time_round()
    for engine, found, error in zip(engines, rates, errors, strict=True):
        line = {"peer": None, "precision": engine.precision, "rows": n_rows}
        line |= {"rows_per_second": spread(found), "error_against_fp32": error}
        lines[f"fastcloze, {engine.precision}"] = line
    lines |= {str(tuned.peer): tuned.record(reference) for tuned in tuned_peers}
    return {name: line | {"name": name} for name, line in lines.items()}


def rate(line):
    return line["rows_per_second"]["median"]


def default_and_fp32(model):
    return [Engine(model, device="cpu"), Engine(model, device="cpu", precision="fp32")]


def leads_of(line, lines):
    return {name: rate(line) / rate(other) for name, other in lines.items() if other["peer"]}


def assert_leads(leads, over_fp32):
    """The default must lead the peers in fp32, which alone are as accurate. To lead the others too
    is its goal, and a miss of that is reported as an expected failure. So call this last."""
    assert min(n for name, n in leads.items() if name.endswith("fp32")) >= over_fp32
    if missed := {name: round(lead, 2) for name, lead in leads.items() if lead <= 1}:
        pytest.xfail(f"the default is not ahead of every less accurate peer: {missed}")


def speed_against_error(stem, lines, heading):
    """`lines` are as `report.entries` gives them. The best place is the top left.

    A mean error under 0.0001 bit is only rounding, and is drawn as none.
    """
    with figure(stem, 6.5, 3.6) as drawing:
        axes = drawing.subplots()
        for number, line in enumerate(lines):
            bits = (line["error_against_fp32"] or {"mean": 0})["mean"]
            middle, errors = report.rates_and_ranges([line])
            look = series(number) | {"linestyle": "", "label": line["name"]}
            fill = "none" if line["peer"] else "full"
            axes.errorbar([bits * (bits >= 0.0001)], middle, errors, fillstyle=fill, **look)
        axes.set_xscale("symlog", linthresh=0.001, linscale=0.5)
        axes.set_xticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.001", "0.01", "0.1", "1"])
        axes.set_xlim(-0.0003, max(1.2, 1.5 * axes.dataLim.xmax))
        axes.set_ylim(bottom=0)
        axes.set(xlabel="Mean error against fp32, in bits", ylabel=report.RATE, title=heading)
        drawing.legend(loc="outside right center")
