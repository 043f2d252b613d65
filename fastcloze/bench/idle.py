"""An engine whose model takes no time, which leaves only the host's work to measure."""

from fastcloze.engine.api import Engine
from fastcloze.engine.model import LoadedModel
from fastcloze.engine.tasks.base import Task
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.runtime.backends import Setup, onnx_cpu
from fastcloze.runtime.network import Network


class _IdleNetwork(Network):
    def prepare(self, outputs: Outputs) -> None:
        """There is no graph to open."""

    def run(self, batch: Batch, outputs: Outputs, max_head_rows: int = 256) -> Results:
        """It makes the inputs and fills the outputs, as the host would for a device."""
        self.body(outputs).feed(batch)
        results = outputs.empty_results(len(batch), self.architecture.sizes.hidden)
        for name, array in results.items():
            if array.shape[1:] > (1,):
                array.fill(1)
            else:  # Values that vary, so that they cost as much to spell and to compress.
                array.ravel()[:] = batch.target if name == "top_ids" else batch.target / -9973
        return results


class _IdleModel(LoadedModel):
    def introduce(self, task: Task) -> None:
        """The engine that it imitates has done so."""

    def open_network(self, setup: Setup) -> Network:
        weights = self.weights_for(setup)
        return _IdleNetwork(self.bundle.architecture, weights, setup, onnx_cpu.Backend(setup))


class Idle(Engine):
    """Its results mean nothing. It has the batch and shard sizes of the engine that it imitates."""

    model_class = _IdleModel

    def __init__(self, engine: Engine) -> None:
        super().__init__(
            engine.bundle.folder,
            device=str(engine.device),
            precision=engine.precision,
            max_batch_tokens=engine.max_batch_tokens,
            self_check=False,
        )
