"""What the terminal shows. Users' text is never read as markup or as control codes."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastcloze.errors import log

if TYPE_CHECKING:
    from fastcloze.engine.run import Report

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LIST_ITEMS_SHOWN = 20


def visible(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(message: str) -> None:
    print(visible(message), file=sys.stderr, flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{vars(record).get('label', 'Warning')}: " * (record.levelno >= logging.WARNING)
        say(label + record.getMessage())


def show_notices() -> None:
    log.handlers = [_Notices()]
    log.setLevel(logging.INFO)
    log.propagate = False


def print_table(columns: Mapping[str, Sequence[object]]) -> None:
    """No cell is ever cut short. Rows too wide for the terminal are printed one under another."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, values in columns.items():
        is_number = any(isinstance(value, int | float) for value in values)
        table.add_column(Text(visible(name)), justify="right" if is_number else "left")
    rows = [[Text(_cell(value)) for value in row] for row in zip(*columns.values(), strict=True)]
    for row in rows:
        table.add_row(*row)
    unbounded = Console(width=1_000_000)
    if not unbounded.is_terminal or unbounded.measure(table).maximum <= Console().width:
        unbounded.print(table)
        return
    for row in rows:
        cells = zip(columns, row, strict=True)
        pairs = [Text.assemble((f"{visible(name)}: ", "dim"), cell) for name, cell in cells if cell]
        Console().print(Text("  ").join(pairs), end="\n\n")


def _cell(value: object) -> str:
    if isinstance(value, list):
        if len(value) > _LIST_ITEMS_SHOWN:
            return f"[{', '.join(map(_cell, value[:3]))}, ... ({len(value)} in all)]"
        return f"[{', '.join(map(_cell, value))}]"
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 0.001 else f"{value:.2e}"
    return "" if value is None else visible(str(value))


def counts(counter: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counter.most_common())


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit.removesuffix('s') if count == 1 else unit}"


def print_rate(reports: Sequence["Report"], unit: str = "rows") -> None:
    """Words and tokens are counted in the output, and anything else in the input."""
    if unit in {"words", "tokens"}:
        resumed = sum(report.resumed_outputs for report in reports)
        computed = sum(report.statuses.total() for report in reports) - resumed
    else:
        resumed = sum(report.resumed_rows for report in reports)
        computed = sum(report.rows for report in reports) - resumed
    if not computed:
        say(
            f"All {resumed:,} {unit} were already done." if resumed != 1 else "It was already done."
        )
        return
    seconds = sum(report.seconds for report in reports)
    where = ", ".join(sorted({f"{report.device} ({report.precision})" for report in reports}))
    earlier = f", after {resumed:,} done earlier" if resumed else ""
    rate = f"{computed / seconds:,.0f} {unit}/s"
    say(f"{_counted(computed, unit)} in {seconds:.1f} s, {rate} on {where}{earlier}.")


def print_bars(columns: Mapping[str, Sequence[Any]]) -> None:
    """Print each word or token with its surprisal, and with a bar of one cell for each bit."""
    from rich.cells import cell_len

    labels = [_cell(label) for label in columns["token" if "token" in columns else "word"]]
    width, group = max(map(cell_len, labels)), None
    block = "█" if "utf" in (sys.stdout.encoding or "utf-8").lower() else "#"
    for at, (label, bits) in enumerate(zip(labels, columns["surprisal_bits"], strict=True)):
        model = columns["model"][at] if "model" in columns else None
        if group not in (None, (model, columns["row"][at])):
            print()
        if model and (group is None or group[0] != model):
            print(visible(model))
        group = model, columns["row"][at]
        shown = columns["status"][at] if bits is None else f"{bits:5.1f} bits {block * round(bits)}"
        print(f"{label}{' ' * (width - cell_len(label))}  {shown}".rstrip())


def print_report(report: "Report", unit: str) -> None:
    print_rate([report], unit)
    say(f"Status: {counts(report.statuses)}.")
    if report.notes:
        say(f"Notes: {counts(report.notes)}.")
