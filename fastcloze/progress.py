"""Say how far a long run or export has come, on standard error."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task
from rich.text import Text

from fastcloze.errors import log

_Part = TypeVar("_Part")
_ROWS_EVERY_SECONDS, _LAYERS_EVERY_SECONDS = 30, 10


class _Pace(ProgressColumn):
    def render(self, task: Task) -> Text:
        line = f"{task.completed:,.0f}/{task.total:,.0f} rows"
        if task.speed and task.time_remaining is not None:
            line += f", {task.speed:,.0f} rows/s, {timedelta(seconds=task.time_remaining)} left"
        return Text(line)


@contextmanager
def progress_bar(total: int, done: int, *, show: bool) -> Iterator[Callable[[float], None]]:
    """Where there is no terminal, as in a cluster's log, a line now and then stands for the bar."""
    console, pace = Console(stderr=True), _Pace()
    is_live = show and (console.is_terminal or console.is_jupyter)
    bar = Progress(
        BarColumn(),
        pace,
        console=console,
        transient=True,
        disable=not is_live,
        speed_estimate_period=120,
        refresh_per_second=4,
    )
    task = bar.add_task("", total=total, completed=done)
    logged = time.monotonic()

    def advance(rows: float) -> None:
        nonlocal logged
        bar.advance(task, rows)
        if show and not is_live and time.monotonic() - logged > _ROWS_EVERY_SECONDS:
            logged = time.monotonic()
            console.print(pace.render(bar.tasks[0]))

    with bar if is_live else nullcontext():
        yield advance


def with_progress(
    parts: Iterable[tuple[str, _Part]], n_layers: int, doing: str = "Converting the weights"
) -> Iterator[tuple[str, _Part]]:
    """Pass a model's named parts on, and log the layer number with which their names begin."""
    last = time.monotonic()
    for name, part in parts:
        layer = name.partition(".")[0]
        if layer.isdigit() and time.monotonic() - last >= _LAYERS_EVERY_SECONDS:
            last = time.monotonic()
            log.info(f"{doing}: layer {int(layer) + 1} of {n_layers}.")
        yield name, part
        del part  # Before the next is read: a table can take gigabytes.
