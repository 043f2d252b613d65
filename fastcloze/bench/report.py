"""A benchmark's results as text and as charts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastcloze.bench.measure import Record
from fastcloze.plotting import figure, label, series

_PATHS = {"file_to_shards": "File to shards", "model_alone": "Model alone"}
RATE = "Rows a second: median and range"


def header(record: Record) -> list[str]:
    """All that a reader needs in order to repeat the measurement."""
    hardware, revision = record["hardware"], record["revision"]
    weights = " with random weights" if record["random_weights"] else ""
    flags = f", with {', '.join(hardware['cpu_flags'])}" if hardware["cpu_flags"] else ""
    size = f"{hardware['cores']} cores, {hardware['memory_bytes'] / 2**30:.0f} GB"
    versions = (f"{name} {version}" for name, version in hardware["versions"].items())
    return [
        f"Model: {record['model']}{weights}{f' at {revision[:12]}' if revision else ''}",
        f"Device: {record['device']}{f' ({gpu})' if (gpu := hardware['gpu']) else ''}",
        f"CPU: {hardware['cpu']} ({size}{flags})",
        f"Threads: {record['threads_used']}",
        f"System: {hardware['system']}",
        f"Versions: {', '.join(versions)}",
    ]


def entries(record: Record, workload: str) -> list[Record]:
    """Our settings and then the peers, for one workload, in the form of a peer's record."""
    ours = [result for result in record["results"] if result["workload"] == workload]
    are_distinct = len({result["precision"] for result in ours}) == len(ours)
    return [
        result
        | {"peer": None, "rows_per_second": result["file_to_shards"]["rows_per_second"]}
        | {"name": f"fastcloze, {result['precision'] if are_distinct else _setting(result)}"}
        for result in ours
    ] + [
        peer | {"name": f"{peer['peer']}, {peer['precision']}"}
        for peer in record["peers"]
        if peer["workload"] == workload
    ]


def workloads(record: Record) -> list[str]:
    return list(dict.fromkeys(result["workload"] for result in record["results"]))


def comparison(record: Record, workload: str) -> dict[str, list[str]]:
    """A line for each setting and peer. Speed is also given as a multiple of the first line's."""
    lines = entries(record, workload)
    rates = [line["rows_per_second"] for line in lines]
    return {
        workload: [line["name"] for line in lines],
        "Rows": [f"{line['rows']:,}" for line in lines],
        "Batch": list(map(_batch, lines)),
        "Rows/s": list(map(_range, rates)),
        "Relative speed": [_number(rate["median"] / rates[0]["median"]) for rate in rates],
        "Error against fp32 on the CPU": [_error(line["error_against_fp32"]) for line in lines],
    }


def _batch(line: Record) -> str:
    if not line["peer"]:
        return f"{line['max_batch_tokens']:,} tokens"
    streams = f", {line['streams']} at once" if line["streams"] > 1 else ""
    return f"{line['batch_size']:,} row{'s' * (line['batch_size'] > 1)}{streams}"


def tables(record: Record) -> list[dict[str, list[str]]]:
    """One for each workload, with a column for each setting, and then their comparisons."""
    found: dict[str, dict[str, list[str]]] = {}
    for result in record["results"]:
        cells = _cells(result)
        columns = found.setdefault(result["workload"], {result["workload"]: list(cells)})
        columns[_setting(result)] = list(cells.values())
    comparisons = (comparison(record, workload) for workload in found)
    return [*found.values(), *(each for each in comparisons if len(each["Rows"]) > 1)]


def _setting(result: Record) -> str:
    tuning = f", {result['gpu_tuning']}" if result["gpu_tuning"] else ""
    return f"{result['precision']}, {result['max_batch_tokens']:,} tokens a batch{tuning}"


def _cells(result: Record) -> dict[str, str]:
    cells = {"Rows": f"{result['rows']:,}"}
    if result["rows_not_scored"]:
        cells["Not scored, and not counted"] = f"{result['rows_not_scored']:,}"
    cells["Saved by de-duplication"] = f"{result['saved_by_deduplication']:,}"
    cells["Tokens computed"] = f"{result['tokens_computed']:,}"
    for key, name in (_PATHS | {"host_alone": "Host alone"}).items():
        for unit in ("rows",) if key == "host_alone" else ("rows", "tokens"):
            cells[f"{name}, {unit}/s"] = _range(result[key][f"{unit}_per_second"])
    cells["Host alone, rows timed"] = f"{result['host_rows']:,}"
    stages = result["stage_seconds"]
    cells[f"Seconds to {', '.join(stages)}"] = ", ".join(f"{s:.3f}" for s in stages.values())
    cells["Model alone, GFLOP/s"] = _number(result["flops_per_second"] / 1e9)
    cells["Share of a matmul's rate"] = f"{result['share_of_matrix_rate']:.0%}"
    gpu = result["gpu_memory_bytes"]
    on_gpu = f", and {gpu / 2**30:.2f} on the GPU" if gpu else ""
    cells["Peak memory of the process, GB"] = f"{result['peak_memory_bytes'] / 2**30:.2f}{on_gpu}"
    cells["Error against fp32 on the CPU"] = _error(result["error_against_fp32"])
    return cells | {"Limited by": f"the {result['limit']}"}


def _range(rates: Record) -> str:
    return f"{_number(rates['median'])} ({_number(rates['min'])} to {_number(rates['max'])})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _error(error: Record | None) -> str:
    if error is None:
        return "does not apply"
    lost = f", {n:,} rows not finite" if (n := error["rows_not_finite"]) else ""
    if error["max"] is None:
        return f"undefined{lost}"
    basis = f"{error['unit']}, {error['rows']:,} rows"
    return f"mean {error['mean']:.2g}, largest {error['max']:.2g} ({basis}){lost}"


def draw_speeds(stem: Path, record: Record) -> None:
    """A panel for each workload, since their rates differ by orders of magnitude."""
    panels = {name: entries(record, name) for name in workloads(record)}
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
    colours = ["0.7" if line["peer"] else series(0)["color"] for line in lines]
    axes.barh(y, middle, xerr=errors, color=colours)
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
