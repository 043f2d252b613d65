"""The engine as Python users meet it. Each method makes its task, and hands it to `job.run`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from fastcloze.bundles.bundle import Bundle
from fastcloze.engine.checks.forks import claim_thread_pools
from fastcloze.engine.encode.tokens import Encoder
from fastcloze.engine.executor import Executor
from fastcloze.engine.job import Job, Output, Report, default_shard_rows, plan_job, run
from fastcloze.engine.loading import Setting, load_executor
from fastcloze.engine.model import Model
from fastcloze.engine.options import EngineConfig, Layers, WordsCommandOptions, layer_spec
from fastcloze.engine.several_models import (
    Load,
    Loaders,
    loaders_by_name,
    require_distinct,
    run_several,
)
from fastcloze.engine.tasks.base import Task
from fastcloze.engine.tasks.embed import Embed
from fastcloze.engine.tasks.predict import Predict
from fastcloze.engine.tasks.score import Score
from fastcloze.engine.tasks.words import words_task
from fastcloze.errors import FastclozeError, log
from fastcloze.lazy import pl
from fastcloze.models.batch import Outputs
from fastcloze.models.graph import Body
from fastcloze.models.weights import Weights
from fastcloze.options import (
    DEFAULT_MODEL,
    Combine,
    MultiPiece,
    Pool,
    SpanSource,
    VectorAt,
    Writing,
    as_list,
)
from fastcloze.paths import PathLike, as_path
from fastcloze.runtime.device import Device
from fastcloze.runtime.runner import Runner
from fastcloze.tables.footer import scan
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.in_memory import Data, as_table
from fastcloze.tables.read.options import ReadOptions, reading_with
from fastcloze.tables.read.source import Source, open_source

Out = PathLike | None


class Engine:
    """A language model on a device. Make one, and call `score`, `words`, `embed` or `predict`.

    Parameters:
        model: A hub name, NAME@REVISION, a checkpoint folder or a bundle.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32", "tf32", "fp16", or on the CPU "int16", "bf16" or "int8". By default
            "fp16" on CUDA and "fp32" on the CPU.
        revision: A hub model's branch, tag or commit.
        trust_remote_code: Let the export run code that comes with the model.
        max_batch_tokens: The size of a batch.
        threads: CPU threads. By default, all that are allotted.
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
        config = EngineConfig(
            device=device,
            precision=precision,
            revision=revision,
            trust_remote_code=trust_remote_code,
            max_batch_tokens=max_batch_tokens,
            threads=threads,
            gpu_tuning=gpu_tuning,
            self_check=self_check,
            workers=workers,
            ray_address=ray_address,
        )
        self.executor = load_executor(_name_of(model), config, progress)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled engine is only its settings, and loads its model again where it is opened."""
        settings: dict[str, Any] = vars(self.executor.model.config)
        progress = self.executor.shows_progress
        return partial(type(self), self._full_name, progress=progress, **settings), ()

    def __repr__(self) -> str:
        return f"Engine({self._full_name!r}, device='{self.device}', precision={self.precision!r})"

    @property
    def model(self) -> str:
        """The model's hub name, or its folder."""
        return self.executor.model.name

    @property
    def _full_name(self) -> str:
        revision = self.executor.model.source.revision
        return f"{self.model}@{revision}" if revision else self.model

    @property
    def device(self) -> Device:
        """With device="auto", it may change to the CPU when the model is first run."""
        return self.executor.setup.device

    @device.setter
    def device(self, device: Device) -> None:
        self.executor.close()
        self.executor.setup = self.executor.model.setup_on(device)

    @property
    def precision(self) -> str:
        return self.executor.setup.precision.name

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
        models: Models = (),
        multi_piece: MultiPiece = "l2r",
        top_k: int | None = None,
        surprisal_only: bool = False,
        correct_boundaries: bool = False,
        layers: Layers | None = None,
        combine: Combine | None = None,
        vector_at: VectorAt = "blank",
        pool: Pool = "mean",
        lens: Layers | None = None,
        context_words: int | None = None,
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
                `model` column. Each is a name, "name@revision", or an Engine with its own settings.
            target: If False, no target is scored, and the results describe only the blank.
            multi_piece: How a target of several tokens is masked: "l2r", "original" or "joint".
            top_k: Add the lists `top_tokens` and `top_probs`, of this length.
            surprisal_only: Leave out `rank`, `top_token`, `top_prob` and `entropy_bits`.
            correct_boundaries: For a causal model, add `corrected_surprisal_bits`.
            layers, combine, pool: Add vectors, as for `embed`.
            vector_at: Whose vectors they are: the "blank"'s, or the "target"'s own, in its place.
            lens: The logit lens. Add `surprisal_bits_layer_N` for each of these layers.
            context_words: Let the model see only so many words before the target, and a masked
                model so many after it.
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
        task = Score(
            context_column=context_column,
            context_template=context_template,
            target_column=target_column,
            target_pattern=target_pattern,
            target=target,
            multi_piece=multi_piece,
            top_k=top_k,
            surprisal_only=surprisal_only,
            correct_boundaries=correct_boundaries,
            layers=None if layers is None else layer_spec(layers),
            combine=combine,
            vector_at=vector_at,
            pool=pool,
            lens=None if lens is None else layer_spec(lens),
            context_words=context_words,
            segments=segments,
            bos=bos,
            leading_space=leading_space,
            window=window,
        )
        usage = 'score({"context": {}, "target": "word"})'
        data = as_table(data, context_column if target_pattern else None, usage)
        read = reading_with(read, lines=lines, parse_numbers=parse_numbers)
        return self._run(task, data, read, _output(out, shard_rows, overwrite), models)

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
        task = Embed(
            text_column=text_column,
            word_column=word_column,
            spans=spans,
            layers=layer_spec(layers),
            combine=combine,
            pool=pool,
            segments=segments,
            bos=bos,
            leading_space=leading_space,
            window=window,
        )
        data = as_table(data, text_column, "embed([{}])")
        read = reading_with(read, parse_numbers=parse_numbers)
        return self._run(task, data, read, _output(out, shard_rows, overwrite))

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
        models: Models = (),
        stride: int | None = None,
        multi_piece: MultiPiece = "l2r",
        top_k: int | None = None,
        surprisal_only: bool = False,
        correct_boundaries: bool = False,
        layers: Layers | None = None,
        combine: Combine | None = None,
        pool: Pool = "mean",
        lens: Layers | None = None,
        context_words: int | None = None,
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
            attach_punctuation: With `by`, no space goes before closing punctuation, or after
                opening punctuation.
            per_token: Give `token_index`, `token`, `start`, `end`, `surprisal_bits` and
                `entropy_bits` for each token.
            stride: For a causal model, the tokens between the windows of a long text.
            multi_piece, top_k, surprisal_only, correct_boundaries, models: As for `score`.
            layers, combine, pool: Add each word's, token's or text's own vectors, as for `embed`.
            lens, context_words, segments, bos, leading_space, window: As for `score`.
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
        options = WordsCommandOptions(
            text_column=text_column,
            per_text=per_text,
            words_column=words_column,
            word_pattern=word_pattern,
            by=as_list(by) or None,
            join=join,
            attach_punctuation=attach_punctuation,
            per_token=per_token,
            stride=stride,
            multi_piece=multi_piece,
            top_k=top_k,
            surprisal_only=surprisal_only,
            correct_boundaries=correct_boundaries,
            layers=None if layers is None else layer_spec(layers),
            combine=combine,
            pool=pool,
            lens=None if lens is None else layer_spec(lens),
            context_words=context_words,
            segments=segments,
            bos=bos,
            leading_space=leading_space,
            window=window,
        )
        task = words_task(options)
        data = as_table(_with_one_list(data, text_column, words_column), text_column, "words([{}])")
        read = reading_with(read, lines=lines, parse_numbers=parse_numbers)
        return self._run(task, data, read, _output(out, shard_rows, overwrite), models)

    def predict(
        self,
        data: Data,
        *,
        top_k: int = 10,
        context_column: str = "context",
        context_template: str | None = None,
        models: Models = (),
        bos: bool = True,
        leading_space: bool = False,
        window: int | None = None,
        read: ReadOptions | None = None,
        parse_numbers: bool = False,
        out: Out = None,
        shard_rows: int | None = None,
        overwrite: bool = False,
    ) -> pl.DataFrame | pl.LazyFrame:
        """The most probable whole words for each context's blank. A masked model's have one token.

        Parameters:
            data: A list of contexts, or anything that `score` takes.
            top_k: How many words to give for each context.
            context_column, context_template, models, bos, leading_space, window: As for `score`.
            read, parse_numbers, out, shard_rows, overwrite: As for `score`.

        Returns:
            A row for each context and word, with `row`, your columns, `status`, `note`, `rank`,
            `word`, `probability`, `surprisal_bits` and `n_pieces`.

        Example:
            >>> fastcloze.Engine().predict(["The baker sliced the ___."], top_k=1)["word"].item()
            'bread'
        """
        task = Predict(
            top_k=top_k,
            context_column=context_column,
            context_template=context_template,
            bos=bos,
            leading_space=leading_space,
            window=window,
        )
        data = as_table(data, context_column, "predict([{}])")
        read = reading_with(read, parse_numbers=parse_numbers)
        return self._run(task, data, read, _output(out, shard_rows, overwrite), models)

    def _run(
        self, task: Task, data: Data, read: ReadOptions, output: Output, models: Models = ()
    ) -> pl.DataFrame | pl.LazyFrame:
        """Open the input, run the task on it, and give the result as a polars frame."""
        claim_thread_pools()
        source = open_source(data, task.columns(), read)
        if output.is_parquet:
            source.mention_numbers()
        if as_list(models):
            self.executor.close()
            outcome = run_several(self._loaders(as_list(models)), task, source, output)
            table, reports = outcome.table, list(outcome.reports.values())
        else:
            table, report = run(self.executor, task, source, output)
            reports = [report]
        statuses = sum((report.statuses for report in reports), Counter[str]())
        if failed := [f"{n:,} {status}" for status, n in statuses.items() if status != "ok"]:
            log.warning(f"Rows with null results (see the status column): {', '.join(failed)}.")
        if output.path is not None:
            return scan(output.path)
        return pl.DataFrame(for_polars(table).combine_chunks())  # polars 1 needs whole vectors.

    def _loaders(self, models: list[Any]) -> Loaders:
        """A model that is given by name gets this engine's settings."""
        config = replace(self.executor.model.config, revision=None)
        progress = self.executor.shows_progress
        named: list[tuple[str, Load]] = []
        for model in models:
            if isinstance(model, Engine):
                named.append((model._full_name, partial(executor_of, model)))
            else:
                named += loaders_by_name([_name_of(model)], config, progress).items()
        require_distinct([name for name, _ in named])
        return dict(named)

    def unload(self) -> None:
        """Free the device's memory, and stop any workers. The next run loads the model again."""
        self.executor.close()

    @property
    def bundle(self) -> Bundle:
        return self.executor.model.bundle

    @property
    def encoder(self) -> Encoder:
        return self.executor.model.encoder

    # The rest is released, and so is kept. A run goes through none of it.

    model_class = Model
    max_batch_tokens = Setting()
    threads = Setting()
    self_check = Setting()

    @property
    def weights(self) -> dict[str, Weights]:
        return self.executor.model.weights

    @property
    def has_exact_weights(self) -> bool:
        return self.executor.model.has_exact_weights

    def collect(self, task: Task, source: Source) -> tuple[pa.Table, Report]:
        return run(self.executor, task, source, Output())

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
        writing = Writing(shard_rows=shard_rows, overwrite=overwrite, escape=escape)
        return run(self.executor, task, source, Output(as_path(out), writing))[1]

    def runner(self, wanted: Outputs) -> Runner:
        return self.executor.runner(wanted)

    def graph(self, wanted: Outputs) -> Body:
        weights = self.executor.model.weights_for(self.executor.setup)
        return Body(self.bundle.architecture, weights, wanted)

    def shard_rows(self, wanted: Outputs) -> int:
        return default_shard_rows(self.device, wanted, self.encoder.sizes)

    def job(self, task: Task, source: Source) -> Job:
        return plan_job(self.executor, task, source)

    def frame(self, task: Task, data: Data, given: dict[str, Any]) -> pl.DataFrame | pl.LazyFrame:
        switches = {name: given.get(name, False) for name in ("lines", "parse_numbers")}
        output = _output(given["out"], given.get("shard_rows"), given.get("overwrite", False))
        read = reading_with(given.get("read"), **switches)
        return self._run(task, data, read, output, given.get("models", ()))


ModelLike = str | os.PathLike[str] | Engine | Callable[[], Engine]
Models = str | Engine | Sequence[str | Engine]


def engine_of(
    model: ModelLike, config: EngineConfig | None = None, progress: bool = False
) -> Engine:
    """Load a model that is given by name. An Engine is used as it is, and takes no settings."""
    settings, usual = vars(config or EngineConfig()), vars(EngineConfig())
    # A loaded PyTorch model can be called too, and `Engine` says what to do with one.
    if not (isinstance(model, Engine) or (callable(model) and not hasattr(model, "forward"))):
        return Engine(_name_of(model), progress=progress, **settings)
    if given := [name for name, value in settings.items() if value != usual[name]]:
        raise FastclozeError(
            f"An Engine has its own `{given[0]}`. Set it there, or give the model by its name."
        )
    return model if isinstance(model, Engine) else model()


def executor_of(
    model: ModelLike, config: EngineConfig | None = None, progress: bool = False
) -> Executor:
    return engine_of(model, config, progress).executor


def _name_of(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        raise FastclozeError(
            f"A model is a hub name or a folder, not a {type(model).__name__}. Save a loaded model "
            "and its tokenizer with save_pretrained(FOLDER), and give that folder."
        )
    return os.fspath(model)


def _output(out: Out, shard_rows: int | None, overwrite: bool) -> Output:
    writing = Writing(shard_rows=shard_rows, overwrite=overwrite)
    output = Output(None if out is None else as_path(out), writing)
    if output.path and not output.is_parquet:
        raise FastclozeError("out= takes a folder or a .parquet file. For CSV, use write_csv.")
    return output


def _with_one_list(data: Data, text_column: str, words_column: str | None) -> Data:
    """In a dict with a single text, a list of words is a single value too."""
    if words_column and isinstance(data, dict) and isinstance(data.get(text_column), str):
        words = data.get(words_column)
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            return data | {words_column: [words]}
    return data
