"""A benchmark's results as charts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastcloze.bench import report
from fastcloze.bench.measure import Record
from fastcloze.plotting.style import figure, label, series

RATE = "Rows a second: median and range"


def speeds(stem: Path, record: Record) -> None:
    """A panel for each workload, since their rates differ by orders of magnitude."""
    panels = {name: report.entries(record, name) for name in report.workloads(record)}
    heights = [0.7 + 0.25 * len(lines) for lines in panels.values()]
    with figure(stem, 7, 0.7 + sum(heights)) as drawing:
        every = drawing.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, lines) in zip(every, panels.items(), strict=True):
            bars(axes, lines)
            axes.set_title(label(name), loc="left")
        every[-1].set_xlabel(RATE)
        drawing.suptitle(title(record), fontsize="medium")


def bars(axes: Any, lines: Sequence[Record]) -> None:
    (middle, errors), y = rates_and_ranges(lines), np.arange(len(lines))
    axes.barh(y, middle, xerr=errors, color=list(map(_colour, lines)))
    axes.set_yticks(y, [line["name"] for line in lines])
    axes.invert_yaxis()


def title(record: Record) -> str:
    machine = record["hardware"]["gpu"] or record["hardware"]["cpu"]
    weights = ", random weights" * record["random_weights"]
    return (
        f"{label(record['model'])}{weights}\n{label(machine, 60)}, {record['threads_used']} threads"
    )


def rates_and_ranges(lines: Sequence[Record]) -> tuple[np.ndarray, np.ndarray]:
    low, middle, high = np.array([sorted(line["rows_per_second"].values()) for line in lines]).T
    return middle, np.array([middle - low, high - middle])


def _colour(line: Record) -> str:
    return "0.7" if line["peer"] else series(0)["color"]
