"""The engine as Python users meet it. Each method makes its task, and hands it to `run.run`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastcloze.engine.executor import Executor
from fastcloze.engine.options import (
    EmbedOptions,
    EngineConfig,
    Layers,
    Numbers,
    PredictOptions,
    ScoreOptions,
    TaskOptions,
    WordsOptions,
)
from fastcloze.engine.run import run
from fastcloze.engine.several_models import Models, load_executor
from fastcloze.engine.tasks.commands import open_task
from fastcloze.errors import FastclozeError, Option, log
from fastcloze.forks import claim_thread_pools
from fastcloze.lazy import pl
from fastcloze.options import (
    DEFAULT_MODEL,
    Combine,
    MultiPiece,
    Pool,
    SpanSource,
    VectorAt,
    Writing,
    as_list,
    switch,
)
from fastcloze.paths import PathLike, as_path
from fastcloze.tables.footer import scan
from fastcloze.tables.portable import for_polars
from fastcloze.tables.read.in_memory import Data, as_table
from fastcloze.tables.read.options import ReadOptions, reading_in
from fastcloze.tables.write.output import Output, is_text_file

Out = PathLike | None


class Engine:
    """A language model on a device. Make one, and call `score`, `words`, `embed` or `predict`.

    Parameters:
        model: A hub name, NAME@REVISION, a checkpoint folder or a bundle.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32", "tf32", "fp16", or on the CPU "int16", "bf16" or "int8". By default
            "fp16" on CUDA, and on the CPU "int16" if its measured error is small, or else "fp32".
        revision: A hub model's branch, tag or commit.
        trust_remote_code: Allow the code that comes with a model to run.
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
        'int16'
    """

    __slots__ = ("_executor", "_model")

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
        config, name = EngineConfig.among(locals()), _name_of(model)
        self._executor = load_executor(name, config, switch(Option("progress"), progress))
        source = self._executor.model.source
        self._model = (
            str(Path(source.name).resolve()) if Path(source.name).is_dir() else source.name
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled engine is only its settings, and loads its model again where it is opened."""
        settings: dict[str, Any] = vars(self._executor.config)
        progress = self._executor.shows_progress
        return partial(type(self), self._full_name, progress=progress, **settings), ()

    def __repr__(self) -> str:
        return f"Engine({self._full_name!r}, device={self.device!r}, precision={self.precision!r})"

    @property
    def model(self) -> str:
        """The model's hub name, or its folder."""
        return self._model

    @property
    def _full_name(self) -> str:
        revision = self._executor.model.source.revision
        return f"{self.model}@{revision}" if revision else self.model

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0". With "auto", it may become "cpu" at the first run."""
        return str(self._executor.setup.device)

    @property
    def precision(self) -> str:
        """That of the latest run. A default may give way, and a run that resumes keeps its own."""
        return self._executor.setup.precision.name

    def score(
        self,
        data: Data,
        *,
        context_column: str = "context",
        context_template: str | None = None,
        target_column: str = "target",
        target_pattern: str | None = None,
        target: bool = True,
        prefix: str | None = None,
        chat: bool = False,
        lines: bool = False,
        models: ModelList = (),
        multi_piece: MultiPiece = "l2r",
        top_k: int | None = None,
        surprisal_only: bool = False,
        correct_boundaries: bool = False,
        layers: Layers | None = None,
        combine: Combine | None = None,
        vector_at: VectorAt = "blank",
        pool: Pool = "mean",
        lens: Layers | None = None,
        temperature: Numbers | None = None,
        renyi: Numbers | None = None,
        context_words: int | None = None,
        segments: bool = False,
        bos: bool = True,
        leading_space: bool = False,
        window: int | None = None,
        as_written: bool = False,
        read: ReadOptions | None = None,
        parse_numbers: bool | None = None,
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
                `model` column. Each is a name, "name@revision", a pattern of folders, or an Engine
                with its own settings.
            target: If False, no target is scored, and the results describe only the blank.
            prefix: Text that the model sees first, and that is not scored. Braces name columns.
            chat: The prefix is the user's turn in a chat, and the text is the model's answer.
            multi_piece: How a target of several tokens is masked: "l2r", "original" or "joint".
            top_k: Add the lists `top_tokens`, `top_probs` and `top_token_ids`, of this length.
            surprisal_only: Leave out `rank`, `top_token`, `top_prob` and `entropy_bits`.
            correct_boundaries: For a causal model, add `corrected_surprisal_bits`.
            layers, combine, pool: Add vectors, as for `embed`.
            vector_at: Whose vectors they are: the "blank"'s, or the "target"'s own, in its place.
            lens: The logit lens. Add `surprisal_bits_layer_N` for each of these layers.
            temperature: A number or a list. Add `surprisal_bits_temperature_T` for each.
            renyi: The same for orders of Rényi entropy. Add `renyi_bits_A` for each.
            context_words: Let the model see only so many words before the target, and a masked
                model so many after it.
            segments: An inner [SEP] or </s> joins a pair of texts, as the tokenizer would.
            bos, window: For a causal model: whether its start token goes first, and how many
                tokens it sees at once.
            leading_space: For a causal model, put a space before each text's first word.
            as_written: Score the text literally: do not join, clean or doubt it. See docs/text.md.
            parse_numbers: By default, a column of plain numbers in a text file or a workbook
                becomes numeric. False keeps it text, and True converts text in any input.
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
        keywords = dict(locals())
        usage = 'score({"context": {}, "target": "word"})'
        data = as_table(data, context_column if target_pattern else None, usage)
        return self._run(ScoreOptions, data, keywords)

    def embed(
        self,
        data: Data,
        *,
        text_column: str = "text",
        word_column: str = "word",
        start_column: str | None = None,
        end_column: str | None = None,
        spans: SpanSource = "auto",
        models: ModelList = (),
        layers: Layers = "last",
        combine: Combine | None = None,
        pool: Pool = "mean",
        segments: bool = False,
        bos: bool = True,
        leading_space: bool = False,
        window: int | None = None,
        as_written: bool = False,
        read: ReadOptions | None = None,
        parse_numbers: bool | None = None,
        out: Out = None,
        shard_rows: int | None = None,
        overwrite: bool = False,
    ) -> pl.DataFrame | pl.LazyFrame:
        """The vectors of words, given by `start` and `end`, <strong> tags or a `word` column.

        Parameters:
            data: A list of sentences with tags, or anything that `score` takes.
            text_column, word_column: The names of those columns.
            start_column, end_column: The names of the offsets, by default `start` and `end`.
            spans: Use only "offsets", "tags" or "word". By default, the first that a row has.
            layers: "last", "last4", "all", "9-12", a number or a list. Layer 0 is the embeddings.
            combine: "sum", "mean" or "concat", to make one `vector` of the layers.
            pool: How a word's tokens make one vector: "mean", "first" or "last".
            models, segments, bos, leading_space, window: As for `score`.
            as_written, read, parse_numbers, out, shard_rows, overwrite: As for `score`.

        Returns:
            A row for each word, with `row`, your columns but for the text, `span_index`, `start`,
            `end`, `word`, `status`, `note`, `n_pieces`, and each `layer_N` or the one `vector`.

        Example:
            >>> vectors = fastcloze.Engine().embed(["We sat on the river <strong>bank</strong>."])
            >>> vectors["layer_12"].to_numpy().shape
            (1, 768)
        """
        keywords = dict(locals())
        return self._run(EmbedOptions, as_table(data, text_column, "embed([{}])"), keywords)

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
        one_text: bool = False,
        join: str | None = None,
        attach_punctuation: bool | None = None,
        ignore: str | None = None,
        per_token: bool = False,
        prefix: str | None = None,
        chat: bool = False,
        models: ModelList = (),
        stride: int | None = None,
        multi_piece: MultiPiece = "l2r",
        top_k: int | None = None,
        surprisal_only: bool = False,
        correct_boundaries: bool = False,
        layers: Layers | None = None,
        combine: Combine | None = None,
        pool: Pool = "mean",
        lens: Layers | None = None,
        temperature: Numbers | None = None,
        renyi: Numbers | None = None,
        context_words: int | None = None,
        segments: bool = False,
        bos: bool = True,
        leading_space: bool = False,
        window: int | None = None,
        as_written: bool = False,
        read: ReadOptions | None = None,
        parse_numbers: bool | None = None,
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
            by: Each row is one word, and neighbouring rows that agree in these columns are one
                text. The output then has your own rows.
            one_text: Each row is one word, and all rows are one text.
            join: What joins those words. By default, what a writer would put.
            attach_punctuation: Leave out the spaces that a writer would. It is on by default,
                unless `join` or `as_written` is given.
            ignore: A regular expression. The model does not see what it matches in a cell.
            per_token: Give `token_index`, `token`, `token_id`, `start`, `end`, `surprisal_bits` and
                `entropy_bits` for each token.
            stride: For a causal model, the tokens between the windows of a long text.
            multi_piece, top_k, surprisal_only, correct_boundaries: As for `score`.
            models, prefix, chat: As for `score`.
            layers, combine, pool: Add each word's, token's or text's own vectors, as for `embed`.
            lens, temperature, renyi, context_words, segments: As for `score`.
            bos, leading_space, window: As for `score`.
            as_written, read, parse_numbers, out, shard_rows, overwrite: As for `score`.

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
        keywords = dict(locals())
        data = as_table(_with_one_list(data, text_column, words_column), text_column, "words([{}])")
        return self._run(WordsOptions, data, keywords)

    def predict(
        self,
        data: Data,
        *,
        top_k: int = 10,
        context_column: str = "context",
        context_template: str | None = None,
        prefix: str | None = None,
        chat: bool = False,
        models: ModelList = (),
        bos: bool = True,
        leading_space: bool = False,
        window: int | None = None,
        as_written: bool = False,
        read: ReadOptions | None = None,
        parse_numbers: bool | None = None,
        out: Out = None,
        shard_rows: int | None = None,
        overwrite: bool = False,
    ) -> pl.DataFrame | pl.LazyFrame:
        """The most probable whole words for each context's blank. A masked model's have one token.

        Parameters:
            data: A list of contexts, or anything that `score` takes.
            top_k: How many words to give for each context.
            context_column, context_template, models, bos, leading_space, window: As for `score`.
            prefix, chat, as_written, read, parse_numbers: As for `score`.
            out, shard_rows, overwrite: As for `score`.

        Returns:
            A row for each context and word, with `row`, your columns, `status`, `note`, `rank`,
            `word`, `probability`, `surprisal_bits` and `n_pieces`.

        Example:
            >>> fastcloze.Engine().predict(["The baker sliced the ___."], top_k=1)["word"].item()
            'bread'
        """
        keywords = dict(locals())
        return self._run(PredictOptions, as_table(data, context_column, "predict([{}])"), keywords)

    def unload(self) -> None:
        """Free the device's memory, and stop any workers. The next run loads the model again."""
        self._executor.close()

    def _run(
        self, kind: type[TaskOptions], data: Data, keywords: Mapping[str, Any]
    ) -> pl.DataFrame | pl.LazyFrame:
        """Run the engine's own model, or with its settings those in `keywords["models"]`."""
        executor, listed = self._executor, as_list(keywords["models"])
        if listed:
            executor.close()
        given = list(map(_name_or_executor, listed or [self]))
        config, progress = replace(executor.config, revision=None), executor.shows_progress
        models = Models(given, config, progress=progress, as_list=bool(listed))
        return run_to_frame(models, kind.among(keywords), data, keywords)


ModelLike = str | os.PathLike[str] | Engine
ModelList = ModelLike | Sequence[ModelLike]


def models_in(keywords: Mapping[str, Any]) -> Models:
    """Return the `model` or the `models` of a function that also takes an Engine's keywords."""
    config, model = EngineConfig.among(keywords), keywords.get("model", DEFAULT_MODEL)
    listed = as_list(keywords["models"])
    is_list = bool(listed) or isinstance(model, list | tuple)
    given = list(map(_name_or_executor, listed or as_list(model if "model" in keywords else ())))
    usual = vars(EngineConfig())
    changed = [name for name, value in vars(config).items() if value != usual[name]]
    if changed and not all(isinstance(each, str) for each in given):
        raise FastclozeError(
            f"An Engine has its own `{changed[0]}`.", "Set it there, or give the model by its name."
        )
    progress = switch(Option("progress"), keywords["progress"])
    return Models(given, config, progress=progress, as_list=is_list)


def run_to_frame(
    models: Models, options: TaskOptions, data: Data, keywords: Mapping[str, Any]
) -> pl.DataFrame | pl.LazyFrame:
    """Open the input, run the options' task on it, and return the result as a polars frame."""
    claim_thread_pools()
    read, writing = reading_in(keywords), Writing.among(keywords)
    out = None if keywords["out"] is None else as_path(keywords["out"])
    if out and is_text_file(out):
        raise FastclozeError("out= takes a folder or a .parquet file.", "For CSV, use write_csv.")
    task, source = open_task(options, data, read)
    table, reports = run(models, task, source, Output(out, source, writing) if out else None)
    statuses = sum((report.statuses for report in reports.values()), Counter[str]())
    if failed := [f"{n:,} {status}" for status, n in statuses.items() if status != "ok"]:
        log.warning(f"Rows with null results (see the status column): {', '.join(failed)}.")
    if out:
        return scan(out)
    return pl.DataFrame(for_polars(table).combine_chunks())  # polars 1 needs whole vectors.


def _name_or_executor(model: ModelLike) -> str | Executor:
    return model._executor if isinstance(model, Engine) else _name_of(model)


def _name_of(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        raise FastclozeError(
            f"A model is a hub name or a folder, not a {type(model).__name__}.",
            "Save a loaded model and its tokenizer with save_pretrained(FOLDER), and give that "
            "folder.",
        )
    return os.fspath(model)


def _with_one_list(data: Data, text_column: str, words_column: str | None) -> Data:
    """In a dict with a single text, a list of words is a single value too."""
    if words_column and isinstance(data, dict) and isinstance(data.get(text_column), str):
        words = data.get(words_column)
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            return data | {words_column: [words]}
    return data
