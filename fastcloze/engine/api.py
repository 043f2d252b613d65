"""The engine as Python users meet it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fastcloze.engine.checks.forks import claim_thread_pools
from fastcloze.engine.cluster.executor import RayExecutor, check_cluster_options
from fastcloze.engine.executor import Executor
from fastcloze.engine.job import Job, Report, default_shard_rows
from fastcloze.engine.model import LoadedModel
from fastcloze.engine.options import EngineConfig, Layers, WordsMode, Writing
from fastcloze.engine.several_models import SeveralModels, model_names
from fastcloze.engine.tasks.base import Task
from fastcloze.engine.tasks.embed import Embed
from fastcloze.engine.tasks.score import Score
from fastcloze.engine.tasks.words import words_task
from fastcloze.errors import FastclozeError, log, option
from fastcloze.models.batch import Outputs
from fastcloze.models.graph import Body
from fastcloze.options import (
    DEFAULT_MODEL,
    Combine,
    MultiPiece,
    Pool,
    SpanSource,
    as_list,
    options_from,
)
from fastcloze.paths import PathLike, as_path
from fastcloze.runtime.device import Device
from fastcloze.runtime.runner import Runner
from fastcloze.tables.footer import scan
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.in_memory import Data
from fastcloze.tables.read.notebook import as_table
from fastcloze.tables.read.options import ReadOptions, reading_from
from fastcloze.tables.read.source import Source, open_source

if TYPE_CHECKING:
    import polars as pl

Out = PathLike | None


def _setting(name: str) -> Any:
    """An attribute that stands for a field of the engine's config."""

    def change(engine: Engine, value: object) -> None:
        changes: dict[str, Any] = {name: value}
        if (config := replace(engine._model.config, **changes)) != engine._model.config:
            engine.unload()  # What is loaded was made for the old value.
            engine._model.config = config
            engine._model.setup = replace(engine._model.setup, threads=config.threads)

    return property(lambda engine: getattr(engine._model.config, name), change)


class Engine:
    """A language model on a device. Make one, and call `score`, `words` and `embed` on it.

    Parameters:
        model: A hub name, a checkpoint folder or a bundle.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32", "tf32", "fp16", or on the CPU "int16", "bf16" or "int8". By default
            "fp16" on CUDA and "fp32" on the CPU.
        revision: A hub model's branch, tag or commit.
        trust_remote_code: Let the export run code that comes with the model.
        max_batch_tokens: The size of a batch.
        threads: CPU threads. By default, all.
        gpu_tuning: Other GPU settings to try, such as "flash,spin". See docs/gpu.md.
        self_check: Test a GPU or a reduced precision against stored fp32 results first.
        workers: Run on Ray with this many workers. The methods then need `out`.
        ray_address: A Ray cluster, as "HOST:PORT" or "auto".
        progress: Show a progress bar.

    Example:
        >>> engine = fastcloze.Engine("google-bert/bert-base-uncased", device="cpu")
        >>> engine.precision
        'fp32'
    """

    model_class = LoadedModel

    max_batch_tokens = _setting("max_batch_tokens")
    threads = _setting("threads")
    self_check = _setting("self_check")

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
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
    ) -> None:
        config = options_from(EngineConfig, locals())
        self._uses_ray = workers is not None or ray_address is not None
        if self._uses_ray:
            check_cluster_options(config)
        self._model = self.model_class(os.fspath(model), config)
        self._executor = (RayExecutor if self._uses_ray else Executor)(self._model)
        self._progress = progress
        self.bundle, self.encoder = self._model.bundle, self._model.encoder
        self.weights, self.has_exact_weights = self._model.weights, self._model.has_exact_weights

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled engine is only its settings, and loads its model again where it is opened."""
        settings: dict[str, Any] = vars(self._model.config) | {"progress": self._progress}
        return partial(type(self), self._model.name, **settings), ()

    @property
    def device(self) -> Device:
        """With device="auto", it may change to the CPU when the model is first run."""
        return self._model.setup.device

    @device.setter
    def device(self, device: Device) -> None:
        self.unload()
        self._model.setup = self._model.setup_on(device)

    @property
    def precision(self) -> str:
        return self._model.setup.precision.name

    def score(
        self,
        data: Data,
        *,
        context_column: str = "context",
        context_template: str | None = None,
        target_column: str = "target",
        target_pattern: str | None = None,
        target: bool = True,
        lines: bool = False,
        models: str | Sequence[str] = (),
        multi_piece: MultiPiece = "l2r",
        top_k: int | None = None,
        surprisal_only: bool = False,
        correct_boundaries: bool = False,
        layers: Layers | None = None,
        combine: Combine | None = None,
        segments: bool = False,
        bos: bool = True,
        leading_space: bool = False,
        window: int | None = None,
        read: ReadOptions | None = None,
        parse_numbers: bool = False,
        out: Out = None,
        shard_rows: int | None = None,
        overwrite: bool = False,
    ) -> pl.DataFrame | pl.LazyFrame:
        """The surprisal of each row's target in its context's blank (___, [MASK] or <mask>).

        Parameters:
            data: A polars, pandas or Arrow table, a dict of columns, or one or more paths.
                In a dict, a single value stands for every row.
            context_column, target_column: The names of the two columns.
            context_template: Make the context from columns, as in "{first} {second} ___.".
            target_pattern: Contexts are whole sentences, and this regular expression's one group is
                the target. The rest of its match is removed, and the output has a `target` column.
            lines: The files are plain text, with one context on each line and no header.
            models: Run these in turn in place of the engine's own, with its settings, and add a
                `model` column. Each is a name, or "name@revision".
            target: If False, no target is scored, and the results describe only the blank.
            multi_piece: How a target of several tokens is masked: "l2r", "original" or "joint".
            top_k: Add the lists `top_tokens` and `top_probs`, of this length.
            surprisal_only: Leave out `rank`, `top_token`, `top_prob` and `entropy_bits`.
            correct_boundaries: For a causal model, add `corrected_surprisal_bits`.
            layers, combine: Add the vector at the blank, as for `embed`.
            segments: An inner [SEP] or </s> joins a pair of texts, as the tokenizer would.
            bos, window: For a causal model: whether its start token goes first, and how many
                tokens it sees at once.
            leading_space: For a causal model, put a space before each text's first word.
            parse_numbers: Make each of your text columns that holds only numbers numeric.
            read: A `ReadOptions`, for text files whose form cannot be worked out.
            out: A folder of shards or a .parquet file to stream to. What is there is resumed.
            shard_rows: The input rows in each shard.
            overwrite: Replace a different run in `out`.

        Returns:
            A polars DataFrame, or with `out` a LazyFrame, that has `row`, your columns, `status`,
            `note`, `surprisal_bits`, `n_pieces`, `rank`, `top_token`, `top_prob` and
            `entropy_bits`. The results are null where the status is not "ok".

        Example:
            >>> context = "She unlocked the door using her ___."
            >>> scores = fastcloze.Engine().score({"context": context, "target": ["key", "elbow"]})
            >>> scores["surprisal_bits"].round(1).to_list()[0]
            1.6
        """
        task = options_from(Score, locals())
        data = as_table(
            data,
            context_column if target_pattern else None,
            'score({"context": {}, "target": "word"})',
        )
        return self.frame(task, data, locals())

    def embed(
        self,
        data: Data,
        *,
        text_column: str = "text",
        word_column: str = "word",
        spans: SpanSource = "auto",
        layers: Layers = "last",
        combine: Combine | None = None,
        pool: Pool = "mean",
        segments: bool = False,
        bos: bool = True,
        leading_space: bool = False,
        window: int | None = None,
        read: ReadOptions | None = None,
        parse_numbers: bool = False,
        out: Out = None,
        shard_rows: int | None = None,
        overwrite: bool = False,
    ) -> pl.DataFrame | pl.LazyFrame:
        """The vectors of words, given by `start` and `end`, <strong> tags or a `word` column.

        Parameters:
            data: A list of sentences with tags, or anything that `score` takes.
            text_column, word_column: The names of those columns.
            spans: Use only "offsets", "tags" or "word". By default, the first that a row has.
            layers: "last", "last4", "all", "9-12", a number or a list. Layer 0 is the embeddings.
            combine: "sum", "mean" or "concat", to make one `vector` of the layers.
            pool: How a word's tokens make one vector: "mean", "first" or "last".
            segments, bos, leading_space, window: As for `score`.
            read, parse_numbers, out, shard_rows, overwrite: As for `score`.

        Returns:
            A row for each word, with `row`, your columns but for the text, `span_index`, `start`,
            `end`, `word`, `status`, `note`, `n_pieces`, and each `layer_N` or the one `vector`.

        Example:
            >>> vectors = fastcloze.Engine().embed(["We sat on the river <strong>bank</strong>."])
            >>> vectors["layer_12"].to_numpy().shape
            (1, 768)
        """
        task = options_from(Embed, locals())
        data = as_table(data, text_column, "embed([{}])")
        return self.frame(task, data, locals())

    def words(
        self,
        data: Data,
        *,
        text_column: str = "text",
        per_text: bool = False,
        lines: bool = False,
        words_column: str | None = None,
        word_pattern: str | None = None,
        by: str | Sequence[str] | None = None,
        join: str | None = None,
        attach_punctuation: bool = False,
        per_token: bool = False,
        models: str | Sequence[str] = (),
        stride: int | None = None,
        multi_piece: MultiPiece = "l2r",
        top_k: int | None = None,
        surprisal_only: bool = False,
        correct_boundaries: bool = False,
        segments: bool = False,
        bos: bool = True,
        leading_space: bool = False,
        window: int | None = None,
        read: ReadOptions | None = None,
        parse_numbers: bool = False,
        out: Out = None,
        shard_rows: int | None = None,
        overwrite: bool = False,
    ) -> pl.DataFrame | pl.LazyFrame:
        """The surprisal of each word of each text, or of each whole text.

        Parameters:
            data: A list of sentences, or anything that `score` takes.
            text_column: The name of that column.
            per_text: Give one row for each text.
            lines: The files are plain text, with one text on each line and no header.
            words_column: A column with your own words: lists, or text split at | or white space.
            word_pattern: A regular expression, each match of which is a word.
            by, join: Each row is one word. Neighbouring rows that agree in the columns `by` are
                one text, joined by `join` (a space). The output then has your own rows.
            attach_punctuation: With `by`, no space goes before a cell of closing punctuation.
            per_token: Give `token_index`, `token`, `start`, `end`, `surprisal_bits` and
                `entropy_bits` for each token.
            stride: For a causal model, the tokens between the windows of a long text.
            multi_piece, top_k, surprisal_only, correct_boundaries, models: As for `score`.
            segments, bos, leading_space, window: As for `score`.
            read, parse_numbers, out, shard_rows, overwrite: As for `score`.

        Returns:
            A row for each word, with `row`, your columns but for the text, `word_index`, `start`,
            `end`, `word`, and the columns of `score` from `status` on. With `per_text`: `row`,
            your columns, `status`, `note`, `surprisal_bits`, `n_pieces`, and `pll_nats` or, for a
            causal model, `log_prob_nats`.

        Example:
            >>> words = fastcloze.Engine().words(["We watched a hummingbird at the feeder."])
            >>> words["word", "n_pieces"].row(3)
            ('hummingbird', 2)
        """
        by = [by] if isinstance(by, str) else by and list(by)
        task = words_task(**vars(options_from(WordsMode, locals())))
        if words_column and isinstance(data, dict) and isinstance(data.get(text_column), str):
            words = data.get(words_column)  # One text's own list of words is a single value.
            is_one_list = isinstance(words, list) and all(isinstance(w, str) for w in words)
            data = data | {words_column: [words]} if is_one_list else data
        data = as_table(data, text_column, "words([{}])")
        return self.frame(task, data, locals())

    def unload(self) -> None:
        """Free the device's memory, and stop any workers. The next run loads the model again."""
        self._executor.close()
        self._model.unload()

    def collect(self, task: Task, source: Source) -> tuple[pa.Table, Report]:
        """Run any task, and keep its output in memory."""
        if self._uses_ray:
            raise FastclozeError(
                f"{option('workers')} write their own shards, so they need {option('out')}."
            )
        return self.job(task, source).collect()

    def write(
        self,
        task: Task,
        source: Source,
        out: PathLike,
        *,
        shard_rows: int | None = None,
        overwrite: bool = False,
        escape: bool = True,
    ) -> Report:
        """Run any task into a folder of shards or one file, and resume whatever is there."""
        job = self.job(task, source)
        return job.write(as_path(out), shard_rows=shard_rows, overwrite=overwrite, escape=escape)

    def runner(self, wanted: Outputs) -> Runner:
        """Load the model in this process, ready to give these outputs."""
        return self._model.runner(wanted)

    def graph(self, wanted: Outputs) -> Body:
        weights = self._model.weights_for(self._model.setup)
        return Body(self.bundle.architecture, weights, wanted)

    def shard_rows(self, wanted: Outputs) -> int:
        return default_shard_rows(self.device, wanted, self.encoder.sizes)

    def job(self, task: Task, source: Source) -> Job:
        claim_thread_pools()
        source = task.prepared(source)
        next(task.slices(source.no_rows(), self.encoder))  # Refuses unsuitable options.
        self._model.introduce(task)
        return Job(self._model, self._executor, task, source, self._progress)

    def frame(self, task: Task, data: Data, given: dict[str, Any]) -> pl.DataFrame | pl.LazyFrame:
        """Run a task as `score` does. `given` holds the arguments of such a method."""
        import polars as pl  # Not at the top, so that the engine runs where polars is absent.

        claim_thread_pools()
        out, source = given["out"], open_source(data, task.columns(), reading_from(given))
        if out is not None and as_path(out).suffix.lower() in {".csv", ".tsv"}:
            raise FastclozeError("out= takes a folder or a .parquet file. For CSV, use write_csv.")
        models, writing = as_list(given.get("models")), options_from(Writing, given)
        config = replace(self._model.config, revision=None)
        if models:
            self.unload()
        runs = several(models, config, self._progress, task, source) if models else self
        table, reports = run_task(runs, task, source, out, writing)
        statuses = sum((report.statuses for report in reports), Counter[str]())
        if failed := [f"{n:,} {status}" for status, n in statuses.items() if status != "ok"]:
            log.warning(f"Rows with null results (see the status column): {', '.join(failed)}.")
        # polars 1 needs whole vectors.
        return scan(out) if table is None else pl.DataFrame(for_polars(table).combine_chunks())


def several(
    models: Sequence[str], config: EngineConfig, progress: bool, task: Task, source: Source
) -> SeveralModels:
    def load(model: str, revision: str | None) -> Engine:
        return Engine(model, progress=progress, **vars(replace(config, revision=revision)))

    return SeveralModels(model_names(models), load, task, source)


def run_task(
    models: Engine | SeveralModels, task: Task, source: Source, out: Out, writing: Writing
) -> tuple[pa.Table | None, list[Report]]:
    """Write to `out`, or without it give the table. There is a report for each model."""
    if out is not None and as_path(out).suffix.lower() not in {".csv", ".tsv"}:
        source.mention_numbers()
    if isinstance(models, SeveralModels):
        return models.collect() if out is None else (None, models.write(as_path(out), writing))
    if out is not None:
        return None, [models.write(task, source, out, **vars(writing))]
    table, report = models.collect(task, source)
    return table, [report]
