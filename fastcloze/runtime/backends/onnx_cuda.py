"""ONNX Runtime on an NVIDIA GPU. It never falls back to the CPU, and says what is wrong."""

import ctypes
import io
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import OrtValueVector

from fastcloze.errors import Option
from fastcloze.models.graph import Body, Copy, Graph, Trial, UnbranchedBody
from fastcloze.models.head import FusedHead
from fastcloze.runtime.backends import OutOfMemoryError, Setup, cause_of, onnx_cpu
from fastcloze.runtime.backends.fused_head import FusedSession, kernel_on
from fastcloze.runtime.backends.onnx_cpu import LOG_ONLY_FATAL, session_options, typed_out_of_memory
from fastcloze.runtime.device import DeviceError, nvidia_driver

_PROVIDER = "CUDAExecutionProvider"
_STRICT_NORMS = "enable_skip_layer_norm_strict_mode"
# Flash attention works in tiles of 128 by 128 tokens, and the memory-efficient kernel of 64 by 64.
_SHORT_TOKENS = 64
_MEMORY_EFFICIENT = {"sdpa_kernel": str(2 | 16)}  # That kernel, or else the unfused one.
_SCHEDULE_AUTO, _SCHEDULE_BLOCKING_SYNC = 0, 4  # The driver's CU_CTX_SCHED_ flags.


def _hint() -> str:
    return (
        "It needs an NVIDIA driver (see nvidia-smi) and the CUDA libraries. In the fastcloze "
        'checkout, run pip install ".[cuda]" (CUDA 13, driver 580 or later) or pip install '
        f'".[cuda12]" (older drivers). Use {Option("device", "cpu")} to run without a GPU.'
    )


class Session(onnx_cpu.Session):
    def __init__(
        self, graph: Graph, weights: "_SharedWeights | None", options: dict[str, str]
    ) -> None:
        settings = session_options(graph, threads=1)
        if graph.is_hand_built:
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        else:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for name, tensor in weights.by_name.items() if weights else ():
            settings.add_initializer(name, tensor)
        super().__init__(graph, settings, (_PROVIDER, options))
        self._weights = weights  # The session only borrows their memory.
        self._kept = graph.kept_on_device
        gpu, cpu = (
            ort.OrtDevice.make("cuda", int(options["device_id"])),
            ort.OrtDevice.make("cpu", 0),
        )
        self._places = [
            (gpu if name in self._kept else cpu)._get_c_device() for name in self.output_names
        ]
        if _PROVIDER not in self.session.get_providers():
            raise RuntimeError(f"ONNX Runtime could not load its {_PROVIDER}")
        if not graph.is_hand_built:
            self._require_matmuls_on_the_gpu()

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The run itself copies the inputs, on its own stream. An `IOBinding` would queue them on
        any of the session's streams, and with two batches in flight a run could overtake them."""
        values = {
            name: ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
            if isinstance(value, np.ndarray)
            else value
            for name, value in onnx_cpu.typed_feed(self.input_types, feed).items()
        }
        inputs, outputs = OrtValueVector(), OrtValueVector()
        for value in values.values():  # Each wrapper keeps its array alive.
            inputs.push_back(value._get_c_value())
        with typed_out_of_memory():
            self.session.run_with_ortvaluevector(
                self.run_options, list(values), inputs, self.output_names, outputs, self._places
            )
        found = {name: ort.OrtValue(outputs[at]) for at, name in enumerate(self.output_names)}
        return {name: each if name in self._kept else each.numpy() for name, each in found.items()}

    def _require_matmuls_on_the_gpu(self) -> None:
        """A traced graph may keep its shape arithmetic on the CPU, but nothing heavier."""
        for part in self.session.get_provider_graph_assignment_info():
            for node in part.get_nodes() if part.ep_name == "CPUExecutionProvider" else []:
                if re.search("MatMul|Gemm|Conv|Einsum|Attention", node.op_type):
                    raise RuntimeError(f"the model's {node.op_type} would run on the CPU")


class _SessionsByKind:
    """A body's sessions, one for each kind of batch that has come. They share the weights.

    A session has one attention kernel and no branches. So the host tells short rows from long
    ones, and decides the architecture's conditions, such as whether a batch holds prefix trees.
    """

    def __init__(
        self, body: Body, open_session: Callable[[Graph, bool], Session], tunings: frozenset[str]
    ) -> None:
        self._body, self._open = body, open_session
        self._is_half = body.weights.float_type == np.float16
        self._short_tokens = (
            0 if "flash" in tunings else 2**31 if "efficient" in tunings else _SHORT_TOKENS
        )
        self._sessions: dict[tuple[tuple[str, ...], bool], Session] = {}
        self._opening = threading.Lock()
        self._session((), length=1)  # What is wrong with the device shows at once.

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        names = self._body.architecture.conditions(is_half=self._is_half)
        true_conditions = tuple(name for name in names if feed[name])
        session = self._session(true_conditions, feed["input_ids"].shape[1])
        if len(self._sessions) > 1:
            with suppress(OutOfMemoryError):
                return session.run(feed)
            with self._opening:  # The idle sessions' workspaces go before the batch is halved.
                self._sessions = {k: s for k, s in self._sessions.items() if s is session}
        return session.run(feed)

    def _session(self, true_conditions: tuple[str, ...], length: int) -> Session:
        # Flash attention has no fp32 form and takes no tree's mask, so those leave no choice.
        has_choice = self._is_half and "is_tree" not in true_conditions
        kind = true_conditions, has_choice and length <= self._short_tokens
        with self._opening:
            if kind not in self._sessions:
                body = self._body
                graph = UnbranchedBody(body.architecture, body.weights, body.outputs, kind[0])
                self._sessions[kind] = self._open(graph, kind[1])
            return self._sessions[kind]


class _SharedWeights:
    """The one copy of a model's weights on the GPU, which all of its graphs use.

    A session copies them there, so that they lie in its memory and are freed with it.
    `OrtValue.ortvalue_from_numpy` would take them from a pool that lasts as long as the process.
    """

    def __init__(self, graph: Graph, options: dict[str, str]) -> None:
        weights, exact_sizes = graph.weights, {"arena_extend_strategy": "kSameAsRequested"}
        # Tied weights share a slot.
        names = {repr(slot): name for name, slot in weights.slots.items()}
        self._owned: dict[str, Any] = {}  # Before the sessions, so that it is freed before them.
        self._copiers = {
            dtype: Session(Copy(graph.architecture, weights, dtype), None, options | exact_sizes)
            for dtype in {slot.dtype for slot in weights.slots.values()}
        }
        for slot, name in names.items():
            tensor = weights.read(name)
            feed = {"flat": tensor.ravel(), "shape": np.array(tensor.shape, np.int64)}
            self._owned[slot] = self._copiers[tensor.dtype.name].run(feed)["copy"]
        # ONNX Runtime shares only a tensor that does not own its memory, which DLPack gives.
        self.by_name = {
            name: ort.OrtValue.from_dlpack(self._owned[repr(slot)])
            for name, slot in weights.slots.items()
        }


class Backend:
    def __init__(self, setup: Setup) -> None:
        if _PROVIDER not in ort.get_available_providers():
            raise DeviceError(
                "CUDA cannot be used: this ONNX Runtime is built for the CPU only.",
                "Run pip uninstall onnxruntime onnxruntime-gpu, and then install the GPU build. "
                + _hint(),
            )
        if nvidia_driver() is None:
            raise DeviceError("CUDA cannot be used: no NVIDIA driver was found.", _hint())
        self._setup, self._gpu = setup, setup.device.gpu or 0
        self._unloadable = _load_libraries()
        self._weights: _SharedWeights | None = None
        self._version_options: dict[str, str] = {}
        _choose_how_to_wait(self._gpu, spin="spin" in setup.tunings)

    def open(
        self, graph: Graph, concurrent_batches: int = 1
    ) -> Session | _SessionsByKind | FusedSession:
        if isinstance(graph, FusedHead):
            session, dtype = self._open(graph), graph.architecture.logit_type(graph.weights)
            return FusedSession(graph, session, kernel_on(self._gpu, dtype.name))
        if isinstance(graph, Body) and graph.is_hand_built:
            return _SessionsByKind(graph, self._open, self._setup.tunings)
        return self._open(graph)

    def _open(self, graph: Graph, is_short: bool = False) -> Session:
        try:
            with typed_out_of_memory():
                if self._weights is None:
                    self._try_the_device(graph)
                    self._weights = _SharedWeights(graph, self._provider_options(graph))
                options = self._provider_options(graph) | (_MEMORY_EFFICIENT if is_short else {})
                return Session(graph, self._weights, options)
        except OutOfMemoryError:
            raise
        except Exception as error:
            raise self._explained(error) from error

    def _try_the_device(self, graph: Graph) -> None:
        """Run one kernel. A missing device, library or kernel then shows before any row is read."""
        trial = Trial(graph.architecture, graph.weights)
        provider = _PROVIDER, self._provider_options(trial)
        opened = onnx_cpu.Session(trial, session_options(trial, threads=1), provider)
        if _PROVIDER not in opened.session.get_providers():
            raise RuntimeError(f"ONNX Runtime could not load its {_PROVIDER}")
        opened.run({"number": np.ones(1, np.float32)})
        # Versions that have this option keep a norm's statistics in fp16 without it.
        if _STRICT_NORMS in opened.session.get_provider_options()[_PROVIDER]:
            self._version_options[_STRICT_NORMS] = "1"

    def _provider_options(self, graph: Graph) -> dict[str, str]:
        # Queries and keys that are kept in fp32 bear the rounding of their matmuls' inputs.
        is_half = graph.weights.float_type == np.float16
        has_fp32_matmuls = isinstance(graph, Body) and graph.architecture.attends_in_fp32
        uses_tf32 = self._setup.precision.uses_tf32 or (is_half and has_fp32_matmuls)
        options = {"device_id": str(self._gpu), "use_tf32": str(int(uses_tf32))}
        if graph.is_hand_built and tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 32):
            options["enable_cudnn"] = "0"  # No node needs it.
        return options | self._version_options

    def _explained(self, error: Exception) -> DeviceError:
        device = self._setup.device
        if "no kernel image" in str(error):
            return DeviceError(
                f"onnxruntime-gpu {ort.__version__} has no code for the card at {device}. Its "
                "1.32 wheel covers compute capabilities 7.5 to 9.0 and 12.0, and so not a V100, "
                "P100 or B200.",
                'Try pip install ".[cuda12]" for an older card, a build of ONNX Runtime for this '
                f"one, or {Option('device', 'cpu')}.",
            )
        if "Invalid device" in str(error):
            return DeviceError(
                f"There is no {device}. GPUs count from 0 among those that CUDA_VISIBLE_DEVICES "
                "shows: see nvidia-smi -L."
            )
        cause = cause_of(error)
        if self._unloadable and "load" in cause:
            cause = self._unloadable
        return DeviceError(f"CUDA cannot be used on {device}: {cause}.", _hint())


def _choose_how_to_wait(gpu: int, *, spin: bool) -> None:
    """By default a thread that waits for the GPU spins, and takes a core from tokenizing.

    A failure here is left for the first session to report, which knows the cause.
    """
    driver, handle = nvidia_driver(), ctypes.c_int(0)
    if driver and not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(handle), gpu):
        flags = _SCHEDULE_AUTO if spin else _SCHEDULE_BLOCKING_SYNC
        driver.cuDevicePrimaryCtxSetFlags_v2(handle, flags)


@cache
def _load_libraries() -> str:
    """Load NVIDIA's libraries, and return the loader's complaints in case a session fails."""
    ort.set_default_logger_severity(LOG_ONLY_FATAL)
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return " ".join(re.findall(r"Failed to load [^:\s]+", printed.getvalue()))
