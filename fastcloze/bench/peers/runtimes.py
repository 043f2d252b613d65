"""Peers that run the layers on another CPU runtime. The head runs in PyTorch, at the mask only."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from fastcloze.bench.peers.masked import TunedLoop
from fastcloze.runtime.backends.openvino_cpu import import_openvino

_Layers = Callable[[Any], np.ndarray]  # From a batch's inputs to its last hidden states.


class _OtherRuntime(TunedLoop):
    has_streams = True

    def __init__(self, name: str, device: str, batch_size: int, precision: str) -> None:
        super().__init__(name, device, batch_size, precision)
        del self.scorer  # Only its head is needed.
        self._scratch = tempfile.TemporaryDirectory(prefix="fastcloze-")
        self.convert(folder := Path(self._scratch.name) / "model")
        self._layers = cache(lambda n_streams: self.open(folder, n_streams))

    def convert(self, folder: Path) -> None:
        raise NotImplementedError

    def open(self, folder: Path, n_streams: int) -> _Layers:
        raise NotImplementedError

    def states(self, texts: Sequence[str]) -> Iterator[tuple[Sequence[int], Any, Any]]:
        """All batches run before any head does, or the two runtimes' threads would compete."""
        rows, inputs = zip(*self.encoded(texts), strict=True)
        with ThreadPoolExecutor(self.n_streams) as pool:
            states = list(pool.map(self._layers(self.n_streams), inputs))
        return zip(rows, inputs, map(torch.from_numpy, states), strict=True)


class OpenVino(_OtherRuntime):
    """OpenVINO on optimum's export of the layers."""

    def convert(self, folder: Path) -> None:
        import_openvino()  # Before optimum, so that nothing can import it with its telemetry.
        from optimum.exporters.onnx import main_export

        task = "feature-extraction"
        main_export(self.name, folder, task, library_name="transformers", do_validation=False)

    def open(self, folder: Path, n_streams: int) -> _Layers:
        settings = {
            "INFERENCE_PRECISION_HINT": "f32" if self.precision == "fp32" else self.precision,
            "INFERENCE_NUM_THREADS": str(torch.get_num_threads()),
            "NUM_STREAMS": str(n_streams),
        }
        model = import_openvino().Core().compile_model(folder / "model.onnx", "CPU", settings)
        names = [port.any_name for port in model.inputs]
        requests: SimpleQueue[Any] = SimpleQueue()
        for _ in range(n_streams):
            requests.put(model.create_infer_request())

        def run(inputs: Any) -> np.ndarray:
            zeros = torch.zeros_like(inputs["input_ids"])  # For token types that were not given.
            request = requests.get()
            try:
                return request.infer({name: inputs.get(name, zeros).numpy() for name in names})[0]
            finally:
                requests.put(request)

        return run


class CTranslate2(_OtherRuntime):
    def convert(self, folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(self.name).convert(str(folder), quantization=self.precision)

    def open(self, folder: Path, n_streams: int) -> _Layers:
        from ctranslate2 import Encoder

        n_threads = torch.get_num_threads()
        model = Encoder(
            str(folder),
            compute_type=self.precision,
            inter_threads=n_streams,
            intra_threads=n_threads // n_streams,
        )
        # It has just set OpenMP's number of threads, which every peer on PyTorch shares.
        torch.set_num_threads(n_threads)

        def run(inputs: Any) -> np.ndarray:
            pairs = zip(inputs["input_ids"].tolist(), inputs["attention_mask"].sum(1), strict=True)
            return np.array(model.forward_batch([ids[:n] for ids, n in pairs]).last_hidden_state)

        return run
