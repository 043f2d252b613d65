"""The data path: read -> encode -> bucket -> run -> write, with the stages overlapped."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import pyarrow as pa

from fastcloze.engine.overlap import Overlap
from fastcloze.engine.tasks.base import OutputSlice, Task
from fastcloze.errors import each_notice_once, log
from fastcloze.models.batch import Results
from fastcloze.runtime.batching import Schedule
from fastcloze.runtime.runner import Runner
from fastcloze.tables.footer import MODEL
from fastcloze.tables.read.source import Block
from fastcloze.tables.write.layout import beside_the_input
from fastcloze.text.tokens import Encoder

Write = Callable[[pa.Table, bool], None]  # Takes output rows, and whether they end their shard.
Advance = Callable[[float], None]  # Takes a number of input rows that are done.


@dataclass(frozen=True)
class _PlacedSlice:
    """An output slice, with its place in the input."""

    output: OutputSlice
    block: Block
    n_input_rows: float  # For the progress bar.
    ends_shard: bool


def stream(
    source: Iterable[Block],
    task: Task,
    encoder: Encoder,
    runner: Runner,
    sink: Write,
    advance: Advance,
) -> dict[str, float]:
    """Take blocks of input rows all the way to `sink`, and return the host stages' seconds."""
    with Overlap() as threads, each_notice_once():
        # These generators do nothing until the loop below draws on them.
        blocks = threads.timed("read", source)
        slices_by_block = (encode(block, task, encoder) for block in blocks)
        # A few blocks are encoded and bucketed at once, each in a thread, and come out in order.
        scheduled = threads.each_ahead(
            threads.timed("encode", map(bucket, slices)) for slices in slices_by_block
        )
        results = (run_model(*each, runner, threads, advance) for each in scheduled)
        for finished in threads.ahead(results):  # The model has a thread, and this one writes.
            with threads.timing("write"):
                write(*finished, task, sink, encoder.limits.slice_bytes)
    return threads.seconds


def encode(block: Block, task: Task, encoder: Encoder) -> Iterator[_PlacedSlice]:
    """Tokenize a block and cut it into slices. One is held back, so that the last can be marked."""
    slices = task.slices_of_block(block.table, encoder)
    output, reached = next(slices), 0
    for following in slices:
        begins = int(following.rows[0]) if len(following.rows) else reached
        yield _PlacedSlice(output, block, begins - reached, False)
        output, reached = following, begins
    yield _PlacedSlice(output, block, len(block.table) - reached, block.ends_shard)


def bucket(placed: _PlacedSlice) -> tuple[_PlacedSlice, Schedule]:
    """Write out a slice's distinct sequences, grouped by length."""
    return placed, placed.output.bucket()


def run_model(
    placed: _PlacedSlice, schedule: Schedule, runner: Runner, threads: Overlap, advance: Advance
) -> tuple[_PlacedSlice, Results]:
    """Run the model on a slice's sequences."""

    def run_schedule(schedule: Schedule, n_input_rows: float) -> Results:
        def on_batch(share: float) -> None:
            threads.check()
            advance(share * n_input_rows)

        if not schedule.buckets:
            on_batch(1)
        return runner.run(schedule, on_batch)

    if not placed.output.search:
        return placed, run_schedule(schedule, placed.n_input_rows)
    rounds = count(1)  # How many there will be is not known, so each counts for half of the rest.
    results = placed.output.search(
        schedule, lambda further: run_schedule(further, placed.n_input_rows / 2 ** next(rounds))
    )
    advance(placed.n_input_rows / 2 ** (next(rounds) - 1))
    return placed, results


def write(placed: _PlacedSlice, results: Results, task: Task, sink: Write, max_bytes: int) -> None:
    """Turn a slice's results into columns, and give them to `sink` beside the user's own."""
    for notice in placed.output.notices:
        log.warning(notice)
    block, columns = placed.block, placed.output.finish(results)
    left_out = task.left_out(block.table.column_names)
    reserved = [MODEL] if task.has_model_column else []
    rows, n_written = placed.output.rows, 0
    for table in beside_the_input(
        block, rows, columns, left_out, task.command, reserved, max_bytes
    ):
        n_written += len(table)
        ends_shard = placed.ends_shard and n_written == len(rows)
        if len(table) or ends_shard:
            sink(table, ends_shard)
