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
from fastcloze.tables.read.options import ReadOptions

_TASKS: dict[type, Callable[[Any], Task]] = {
    ScoreOptions: Score,
    WordsOptions: words_task,
    EmbedOptions: Embed,
    PredictOptions: Predict,
}


def task_for(options: TaskOptions, read: ReadOptions) -> Task:
    """Make the task. A file that the options name is read in the input's encoding."""
    if isinstance(options, ChoiceOptions):
        return choose_task(options, read)
    return _TASKS[type(options)](options)
