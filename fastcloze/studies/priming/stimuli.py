"""Build priming stimuli: for each target, one corpus sentence in each bin of constraint."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from fastcloze.engine.api import ModelList, models_in
from fastcloze.engine.run import Report
from fastcloze.engine.several_models import Models
from fastcloze.errors import FastclozeError, Option, OptionError, log
from fastcloze.files import text_checksum
from fastcloze.options import DEFAULT_MODEL, Writing
from fastcloze.paths import AnyPath, PathLike, as_path, local_path
from fastcloze.studies import common, scores
from fastcloze.studies.options import StimuliOptions
from fastcloze.studies.priming.conditions import TRIPLE, Condition, ConditionOptions
from fastcloze.studies.priming.trials import N_BINS, bin_of
from fastcloze.tables.footer import scan
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.columns import WantedColumn, text_column
from fastcloze.tables.read.formats import reading
from fastcloze.tables.read.in_memory import Data, as_table
from fastcloze.tables.read.options import ReadOptions, reading_in
from fastcloze.tables.read.reader import find_encoding, in_batches, read_lines
from fastcloze.tables.read.source import open_source
from fastcloze.tables.write.delimited import is_formula, write_delimited
from fastcloze.tables.write.layout import keep_names
from fastcloze.tables.write.output import Output, Study, is_text_file
from fastcloze.text.spacing import unspaced_letters
from fastcloze.text.spans import occurrences

_BLANK = r"\[MASK\]|<mask>|___"
_JOINED_BEFORE, _JOINED_AFTER = re.compile(r"(\w['’.@-]|_)$"), re.compile(r"['’.@-]\w|_")


@dataclass(frozen=True)
class Stimuli:
    rows: pl.DataFrame
    unfilled: pl.DataFrame  # `target`, its usable `candidates`, and the `bins` that none fell in.
    reports: list[Report]


def stimuli(
    triples: Data,
    corpus: PathLike,
    out: PathLike | None = None,
    *,
    models: ModelList = DEFAULT_MODEL,
    seed: int = 0,
    max_candidates: int = 200,
    corpus_encoding: str | None = None,
    as_written: bool = False,
    read: ReadOptions | None = None,
    parse_numbers: bool | None = None,
    overwrite: bool = False,
    escape: bool = True,
    device: str = "auto",
    precision: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    max_batch_tokens: int | None = None,
    threads: int | None = None,
    gpu_tuning: str | None = None,
    self_check: bool = True,
    workers: int | None = None,
    ray_address: str | None = None,
    progress: bool = False,
) -> Stimuli:
    """Give each triple a corpus sentence in each bin of constraint, as the input of `prime`.

    Parameters:
        triples: A table or a path, with `target`, `related` and `unrelated`.
        corpus: A text file with one sentence a line. It may be gzipped.
        out: A .csv, .tsv or .parquet file to write.
        models: One model or several, each a name or an Engine. Their constraints are averaged.
        seed, max_candidates: Of the sample of sentences that is scored for each target.
        as_written, read, parse_numbers, corpus_encoding: How to read the triples, and the corpus.
        overwrite: Replace `out`.
        escape: In CSV and TSV, keep out text that a spreadsheet would take for a formula.
        device, precision, revision, trust_remote_code, max_batch_tokens, threads, gpu_tuning,
        self_check, workers, ray_address, progress: As for `Engine`, for models given by name.

    Returns:
        `.rows`, with your columns, `context`, `sampled_constraint` and `sampled_bin`. `.unfilled`,
        with `target`, its number of `candidates`, and the `bins` that none of them fell in. Also
        `.reports`.

    Example:
        >>> built = fastcloze.stimuli("examples/triples.csv", "examples/corpus.txt")
        >>> built.rows["context"].str.contains("[MASK]", literal=True).all()
        True
    """
    keywords = dict(locals())
    options, writing = StimuliOptions.among(keywords), Writing.among(keywords)
    return run_study(
        triples, corpus, out, options, models_in(keywords), reading_in(keywords), writing
    )


def run_study(
    triples: Data,
    corpus: PathLike,
    out: PathLike | None,
    options: StimuliOptions,
    models: Models,
    read: ReadOptions,
    writing: Writing,
) -> Stimuli:
    triples = as_table(triples, None, 'stimuli([{"target": {}, ...}], corpus)')
    if out is not None and is_text_file(as_path(out)):  # It keeps numbers as they were written.
        read = replace(read, parse_numbers=False)
    source = open_source(triples, [WantedColumn(name) for name in TRIPLE], read)
    corpus = local_path(corpus, "The corpus")
    inputs = replace(source, paths=[*source.paths, corpus])
    study = Study(f"stimuli {text_checksum(options, corpus, models.names)}")
    with scores.study_output(out, inputs, writing, study) as output:
        table = source.read_all()
        targets = pl.Series("target", text_column(table, "target").to_arrow()).str.strip_chars()
        distinct = targets.unique(maintain_order=True)
        sample = _sample(corpus, distinct.to_list(), options)
        if writing.escape and is_text_file(output.path):
            sample = _safe_from_escaping(sample, table)
        if sample.is_empty():
            raise FastclozeError(
                f"No line of {corpus} holds a target exactly once as a whole word.",
                "Give a text file with one sentence a line.",
            )
        log.info(f"{len(sample):,} candidate sentences for {len(distinct):,} targets.")

        unprimed = Condition(ConditionOptions(as_written=options.as_written))
        shards = scores.score(models, {"": unprimed}, open_source(sample), output)
        scored = _with_constraint(sample, list(shards.folders.values()))
        if scored.is_empty():
            raise FastclozeError(
                f"No sentence of {corpus} can be used.",
                "Each needs its final punctuation, and the model must know its target.",
            )
        rows = _chosen_rows(table if out is None else common.storable(table), targets, scored)
        if out is not None:
            _write(output, rows)
    return Stimuli(rows, _unfilled(distinct, scored), shards.reports)


def _sample(corpus: Path, targets: list[str], options: StimuliOptions) -> pl.DataFrame:
    try:
        encoding = ReadOptions(encoding=options.corpus_encoding).encoding
        return candidates(corpus, targets, options.max_candidates, options.seed, encoding)
    except OptionError as error:  # The corpus has an option of its own for its encoding.
        raise OptionError(Option("corpus_encoding"), error.problem, error.hint) from error


def _chosen_rows(triples: pa.Table, targets: pl.Series, scored: pl.DataFrame) -> pl.DataFrame:
    """Repeat each triple for each filled bin, with the sentence that was drawn first there."""
    chosen = scored.sort("draw").unique(["target", "bin"], keep="first")
    results = ["context", "sampled_constraint", "sampled_bin"]
    given = pl.DataFrame(for_polars(triples)).rename(keep_names(triples.column_names, results))
    pairs = targets.to_frame().with_row_index().join(chosen, "target").sort("index", "bin")
    return given[pairs["index"]].hstack(
        pairs.select("context", sampled_constraint="constraint", sampled_bin="bin")
    )


def _safe_from_escaping(sample: pl.DataFrame, triples: pa.Table) -> pl.DataFrame:
    """`prime` would score the apostrophe that CSV output puts before a seeming formula."""
    problem = (
        "would look like formulas in a spreadsheet. Write .parquet, or add "
        f"{Option('escape', False)}"
    )
    if any(is_formula(pl.Series(text_column(triples, name).to_arrow())).any() for name in TRIPLE):
        raise FastclozeError(f"Some targets or primes {problem}.")
    safe = sample.filter(~is_formula(sample["context"]))
    if len(safe) < len(sample):
        log.warning(f"{len(sample) - len(safe):,} candidates are left out: they {problem}.")
    return safe


def _with_constraint(sample: pl.DataFrame, shards: list[AnyPath]) -> pl.DataFrame:
    """The sentences that every model could score."""
    tops = [scan(folder).select("top_prob").collect().to_series() for folder in shards]
    scored = sample.with_columns(constraint=sum(tops) / len(tops)).drop_nulls()
    if n_unusable := len(sample) - len(scored):
        log.warning(f"{n_unusable:,} candidates cannot be scored, and are left out.")
    return scored.with_columns(bin=bin_of(pl.col("constraint")))


def _unfilled(targets: pl.Series, scored: pl.DataFrame) -> pl.DataFrame:
    filled = dict(scored.group_by("target").agg("bin").rows())
    rows = [
        (target, len(filled_bins), bins)
        for target, filled_bins in ((target, filled.get(target, [])) for target in targets)
        if (bins := sorted(set(range(1, N_BINS + 1)) - set(filled_bins)))
    ]
    schema = {"target": pl.String(), "candidates": pl.Int64(), "bins": pl.List(pl.Int32)}
    return pl.DataFrame(rows, schema, orient="row")


def _write(output: Output, rows: pl.DataFrame) -> None:
    with output.making_results():
        if not is_text_file(output.path):
            scores.write_table(output, rows.lazy(), {})
            return
        with output.main_table({}) as (temporary, _):
            write_delimited(output.path, [rows], escape=output.writing.escape, into=temporary)


def candidates(
    corpus: Path, targets: Sequence[str], cap: int, seed: int, encoding: str | None
) -> pl.DataFrame:
    """`target`, `context` and `draw`: the `cap` blanked sentences with the lowest draws.

    A draw is a hash of the sentence, the target and the seed. So a repeated sentence counts once,
    and neither the order of the corpus nor the other targets change a target's sample.
    """
    if not corpus.is_file():
        raise FastclozeError(f"The corpus {corpus} is not a file.", "Check the path.")
    wanted = pl.DataFrame({"target": targets}, {"target": pl.String}).with_row_index("number")
    wanted = wanted.with_columns(pattern=_spaced("target")).filter(pl.col("pattern") != " ")
    patterns = wanted["pattern"].unique().to_list()
    salts = _hashes([f"{seed} {target}" for target in targets])
    heaps: list[list[tuple[int, str]]] = [[] for _ in targets]
    limits = np.full(len(targets), np.iinfo(np.int64).max)

    with reading(corpus):
        found = find_encoding(corpus, encoding)
        for lines in in_batches(map(str.strip, read_lines(corpus, found)), len):
            matches = _spaced("line").str.extract_many(patterns, overlapping=True).list.unique()
            hits = (
                pl.DataFrame({"line": lines})
                .with_row_index("at")
                .filter(~pl.col("line").str.contains(_BLANK))
                .select("at", pattern=matches)
                .explode("pattern")
                .join(wanted, "pattern")
            )
            at, number = hits["at"].to_numpy(), hits["number"].to_numpy()
            draws = _mix(_hashes(lines)[at] ^ salts[number])
            eligible = np.flatnonzero(draws < limits[number])
            for hit in eligible[np.argsort(draws[eligible])]:
                word, draw = number[hit], int(draws[hit])
                if draw < limits[word] and (context := _blanked(lines[at[hit]], targets[word])):
                    limits[word] = _keep(heaps[word], (-draw, context), cap)
    rows = [(t, c, -draw) for t, heap in zip(targets, heaps, strict=True) for draw, c in heap]
    schema = {"target": pl.String, "context": pl.String, "draw": pl.Int64}
    return pl.DataFrame(rows, schema, orient="row").sort("target", "draw")


def _spaced(column: str) -> pl.Expr:
    """Lower-cased words with one space around each, so that a substring is a run of words."""
    text = pl.col(column).str.to_lowercase().str.replace_all(unspaced_letters(), " $0 ")
    return (" " + text + " ").str.replace_all(r"[^\p{L}\p{N}\p{M}]+", " ")


def _hashes(texts: Sequence[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(t.encode()) for t in texts), np.uint64, len(texts))


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, so that targets do not favour the same sentences."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> shift) * np.uint64(factor)
    return ((bits ^ bits >> 31) >> 1).astype(np.int64)


def _blanked(sentence: str, target: str) -> str | None:
    """`dog's` and `dog-tired` count as the word's second use, but are not blanked."""
    if len(matches := occurrences(sentence, target)) != 1:
        return None
    before, after = sentence[: matches[0]], sentence[matches[0] + len(target) :]
    if _JOINED_BEFORE.search(before[-2:]) or _JOINED_AFTER.match(after):
        return None
    return f"{before}[MASK]{after}"


def _keep(heap: list[tuple[int, str]], entry: tuple[int, str], cap: int) -> int:
    """Returns the draw that the next entry must beat."""
    if entry not in heap:
        (heapq.heappush if len(heap) < cap else heapq.heapreplace)(heap, entry)
    return -heap[0][0] if len(heap) == cap else np.iinfo(np.int64).max
