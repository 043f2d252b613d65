"""What a run would find, from the tokenizer alone: the tasks' own encoding, with no model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from fastcloze.engine.tasks.base import OutputSlice, Task
from fastcloze.errors import each_notice_once, log
from fastcloze.models.batch import Results
from fastcloze.tables.read.source import Block, Source, blocks
from fastcloze.text.tokens import Encoder

_BLOCK_ROWS = 65_536
_EXAMPLES, _TARGETS_KEPT = 3, 50_000


@dataclass
class Findings:
    statuses: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # By status or note.
    n_pieces: Counter[int] = field(default_factory=Counter)
    several_pieces: Counter[tuple[str, int]] = field(default_factory=Counter)  # The commonest.
    lengths: Counter[int] = field(default_factory=Counter)  # Of the sequences that would run.

    def length_at(self, share: float) -> int:
        lengths = sorted(self.lengths)
        reached = np.cumsum([self.lengths[length] for length in lengths])
        return lengths[int(np.searchsorted(reached, share * reached[-1]))]


@each_notice_once()
def check(task: Task, source: Source, encoder: Encoder) -> Findings:
    source = task.prepared(source)
    findings, outputs = Findings(), task.outputs(encoder.sizes)
    for block in blocks(source, _BLOCK_ROWS):
        given = {key: texts.to_arrow() for key, texts in task.texts(block.table).items()}
        for output in task.slices_of_block(block.table, encoder):
            for notice in output.notices:
                log.warning(notice)
            plan = output.bucket()
            for bucket in plan.buckets:
                findings.lengths[bucket.ids.shape[1]] += len(bucket.ids)
            results = outputs.empty_results(len(plan.order), hidden=1)
            rows = _rows(block, output, pl.DataFrame(given), results)
            if output.search:  # Its K words answer one question.
                rows = rows.unique("row", maintain_order=True)
            _add(findings, rows)
    return findings


def _rows(block: Block, output: OutputSlice, given: pl.DataFrame, results: Results) -> pl.DataFrame:
    for array in results.values():
        array.fill(0)
    columns = output.finish(results)
    columns.setdefault("n_pieces", pl.repeat(1, len(output.rows), eager=True).to_arrow())
    checked = pl.DataFrame({name: columns[name] for name in ("status", "note", "n_pieces")})
    checked = checked.hstack(given[output.rows]).with_columns(row=output.rows + block.first_row)
    if "word" not in checked.columns:
        named = (columns[name] for name in ("word", "option", "target") if name in columns)
        word = next(named, pa.nulls(len(checked), pa.string()))
        checked = checked.with_columns(word=pl.Series(word))
    return checked.with_columns(pl.col("word").str.strip_chars())


def _add(findings: Findings, rows: pl.DataFrame) -> None:
    findings.statuses.update(dict(rows["status"].value_counts().rows()))
    targets = rows.drop_nulls(["word", "n_pieces"])
    findings.n_pieces.update(dict(targets["n_pieces"].value_counts().rows()))
    several = targets.filter(pl.col("n_pieces") > 1)
    counts = several.group_by("word", "n_pieces", maintain_order=True).len()
    findings.several_pieces.update({(word, n): count for word, n, count in counts.rows()})
    if len(findings.several_pieces) > 2 * _TARGETS_KEPT:
        findings.several_pieces = Counter(dict(findings.several_pieces.most_common(_TARGETS_KEPT)))
    odd = rows.with_columns(why=pl.coalesce("note", "status")).filter(pl.col("why") != "ok")
    odd = odd.with_columns(pl.col("why").str.split(",")).explode("why")  # A row may have several.
    findings.notes.update(dict(odd.filter(status="ok")["why"].value_counts().rows()))
    for row in odd.group_by("why", maintain_order=True).head(_EXAMPLES).rows(named=True):
        if len(examples := findings.examples.setdefault(row["why"], [])) < _EXAMPLES:
            examples.append(row)
