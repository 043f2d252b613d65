"""An executor computes the shards that a job lacks. This one does so in the calling process."""

from fastcloze.engine.model import LoadedModel
from fastcloze.engine.pipeline import Advance, stream
from fastcloze.engine.tasks.base import Task
from fastcloze.tables.read.blocks import blocks
from fastcloze.tables.read.source import Source
from fastcloze.tables.write.shards import ShardWriter


class Executor:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    @property
    def place(self) -> str:
        """Where the work is done, for a report: `cuda:0`, or `4 x cuda`."""
        return str(self._model.setup.device)

    def prepare(self, task: Task) -> None:
        """Load the model, so that its faults show before the output is touched."""
        self._model.runner(task.outputs(self._model.encoder.sizes))

    def fill(
        self, writer: ShardWriter, task: Task, source: Source, advance: Advance
    ) -> dict[str, float]:
        """Add every missing shard to `writer.finished`, and give the stages' seconds if known."""
        encoder = self._model.encoder
        runner = self._model.runner(task.outputs(encoder.sizes))
        missing = blocks(source, writer.shard_rows, set(writer.finished))
        return stream(missing, task, encoder, runner, writer.write, advance)

    def close(self) -> None:
        self._model.unload()
