"""From a command's options to its task."""

from collections.abc import Callable
from typing import Any

from fastcloze.engine.options import (
    ChoiceOptions,
    EmbedOptions,
    PredictOptions,
    ScoreOptions,
    TaskOptions,
    WordsOptions,
)
from fastcloze.engine.tasks.base import Task
from fastcloze.engine.tasks.choose import choose_task
from fastcloze.engine.tasks.embed import Embed
from fastcloze.engine.tasks.predict import Predict
from fastcloze.engine.tasks.score import Score
from fastcloze.engine.tasks.words import words_task
from fastcloze.tables.read.in_memory import Data
from fastcloze.tables.read.options import ReadOptions
from fastcloze.tables.read.source import Source, open_source

_TASKS: dict[type, Callable[[Any], Task]] = {
    ScoreOptions: Score,
    WordsOptions: words_task,
    EmbedOptions: Embed,
    PredictOptions: Predict,
}


def open_task(options: TaskOptions, data: Data, read: ReadOptions) -> tuple[Task, Source]:
    """Make the task, and open its input. A file that the options name shares its encoding."""
    if isinstance(options, ChoiceOptions):
        task: Task = choose_task(options, read)
    else:
        task = _TASKS[type(options)](options)
    source = open_source(data, task.columns(), read)
    return task.fitted(source), source
