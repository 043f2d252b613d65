"""An executor computes the shards that a job lacks. This one does so in the calling process."""

from typing import Protocol

from fastcloze.engine.model import LoadedModel
from fastcloze.engine.pipeline import Advance, stream
from fastcloze.engine.tasks.base import Task
from fastcloze.runtime.backends import Setup
from fastcloze.tables.read.blocks import blocks
from fastcloze.tables.read.source import Source
from fastcloze.tables.write.shards import ShardWriter


class Executor(Protocol):
    @property
    def setup(self) -> Setup:
        """The device and the precision. They are final once `prepare` has returned."""

    @property
    def place(self) -> str:
        """Where the work is done, for a report: `cuda:0`, or `4 x cuda`."""

    def prepare(self, task: Task) -> None:
        """Load the model, so that its faults show before the output is touched."""

    def fill(
        self, writer: ShardWriter, task: Task, source: Source, advance: Advance
    ) -> dict[str, float]:
        """Add every missing shard to `writer.finished`. Returns the stages' seconds, if known."""

    def close(self) -> None:
        """Free the devices. The next `prepare` takes them again."""


class LocalExecutor:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    @property
    def setup(self) -> Setup:
        return self._model.setup

    @property
    def place(self) -> str:
        return str(self.setup.device)

    def prepare(self, task: Task) -> None:
        self._model.runner(task.outputs(self._model.encoder.sizes))

    def fill(
        self, writer: ShardWriter, task: Task, source: Source, advance: Advance
    ) -> dict[str, float]:
        encoder = self._model.encoder
        runner = self._model.runner(task.outputs(encoder.sizes))
        missing = blocks(source, writer.shard_rows, set(writer.finished))
        return stream(missing, task, encoder, runner, writer.write, advance)

    def close(self) -> None:
        self._model.unload()
