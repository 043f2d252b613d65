"""What the engine needs of a model, and what the direct route needs to write its graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from fastcloze.errors import FastclozeError, Option, OptionError
from fastcloze.models.batch import Batch
from fastcloze.models.builder import Builder, Value
from fastcloze.models.weights import Weights

Pick = Callable[["Value"], "Value"]  # [batch, length, hidden] -> [wanted rows, hidden]
Config = dict[str, Any]  # A checkpoint's config.json.
Tensors = Iterator[tuple[str, np.ndarray]]

# Tensor cores need aligned matrix sizes, and BERT's 30,522 is not even a multiple of 8.
VOCABULARY_MULTIPLE = 64
_IMPOSSIBLE_LOGIT = -1e9  # Finite, so that its term in the entropy is 0 and not NaN.
EXTRAS = "fastcloze"  # The key under which a bundle's config holds what the export adds.
_USUAL_KEYS = {
    "n_layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "n_heads": "num_attention_heads",
    "intermediate": "intermediate_size",
    "vocabulary": "vocab_size",
    "max_tokens": "max_position_embeddings",
}


class CheckpointTensors(Protocol):
    """A model's original weights, under the names that transformers gives them."""

    name: str

    def has(self, name: str) -> bool: ...

    def tensor(self, name: str, *shape: int, n_rows: int = 0) -> np.ndarray:
        """Read a weight in fp32, with rows of zeros after it until it has `n_rows`.

        It is an error if it is absent or has another shape.
        """

    def are_equal(self, first: str, second: str) -> bool: ...

    def lack_of(self, name: str, problem: str) -> FastclozeError:
        """Make the error for a missing weight. `problem` follows the checkpoint's name."""


@dataclass(frozen=True)
class Sizes:
    """Its fields are part of every model's fingerprint: a new one would stop runs resuming."""

    n_layers: int
    hidden: int
    n_heads: int
    intermediate: int
    vocabulary: int
    max_tokens: int  # Special tokens included.

    takes_trees: ClassVar[bool] = True  # Whether a causal model can run packed prefix trees.


class Architecture(ABC):
    objective = "masked"  # A key of `engine.objectives.OBJECTIVES`.
    is_hand_built = True  # Its graph is written fused, and every node can run on CUDA.
    backend: str | None = None  # A module of `runtime.backends`, if only that one can run it.
    cpu_batch_tokens: int | None = None  # If the usual batch is too large for it.
    attends_in_fp32 = False  # Its queries and keys must not be rounded, in any precision.
    logit_cap: float | None = None  # A logit x becomes cap * tanh(x / cap).
    decoder_bias: str | None = None  # The weight that `bare_logits` leaves out.
    size_keys: ClassVar[dict[str, str]] = {}  # The config's keys for `Sizes`, where unusual.
    n_wide_matrices = 2  # In a feed-forward block.
    has_head_transform = True  # A square matrix that comes before the vocabulary's.
    # The channels that share a scale in int16's layers. In most families a few tokens have huge
    # activations, and 64 round those half as much as 384, in a tenth more time.
    int16_part_channels = 64

    def __init__(self, config: Config) -> None:
        self.config = config
        self.sizes = self.read_sizes()

    def read_sizes(self) -> Sizes:
        keys = _USUAL_KEYS | self.size_keys
        return Sizes(**{name: self.config[key] for name, key in keys.items()})

    @property
    def model_type(self) -> str:
        """The name by which a bundle finds this class again."""
        return str(self.config["model_type"])

    @property
    def n_logits(self) -> int:
        return self.sizes.vocabulary

    @property
    def int16_exact_layers(self) -> int:
        """The number of first layers whose matmuls int16 leaves in fp32."""
        return 0

    @property
    def fault_on_openvino(self) -> str | None:
        """Say why that back end would give wrong numbers, if it would."""
        rounded = "its attention needs fp32, and OpenVINO would round its queries and keys"
        return rounded if self.attends_in_fp32 else None

    @abstractmethod
    def hidden_states(self, g: Builder, ids: Value, depth: int, pick: Pick) -> list[Value]:
        """Layers 0 to `depth`, as transformers defines them. Only the last has been picked."""

    def final_norm(self, g: Builder, rows: Value) -> Value:
        """Apply the norm that only the top layer has been through, if the model has one."""
        return rows

    def norm_before(self, matrix: str) -> str | None:
        """Name the weight of the norm whose output a matrix reads. The model may lack that norm."""
        return None

    @abstractmethod
    def logits(self, g: Builder, rows: Value) -> Value:
        """From rows of the top layer to [rows, n_logits], both in fp32."""

    def bare_logits(self, g: Builder, rows: Value) -> Value:
        """Return the logits before their cap and `decoder_bias`, in `logit_type`."""
        return self.logits(g, rows)

    def logit_type(self, weights: Weights) -> np.dtype:
        return np.dtype(np.float32)

    @abstractmethod
    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        """The inputs that the forward pass declares beside the token ids, such as positions.

        The host makes them, because ONNX's Shape operator would run on the CPU.
        """

    def conditions(self, *, is_half: bool) -> tuple[str, ...]:
        """Name the inputs in `feed` on which the layers branch."""
        return ()

    def second_segment(self) -> list[float] | None:
        """What the second token type adds to an embedding. None if the model has only one type."""
        stored = self.config.get(EXTRAS, {}).get("second_segment")
        if stored is None and (self.config.get("type_vocab_size") or 0) > 1:
            raise OptionError(
                Option("segments", True),
                "needs the model's second token type, which only the direct route has. A bundle of "
                "version 0.1 lacks it.",
                "Export such a bundle again.",
            )
        return stored

    def multiply_adds(self, n_sequences: int, length: int, n_picked: int, depth: int) -> int:
        """The multiplications in the layers."""
        hidden, n_tokens = self.sizes.hidden, n_sequences * length
        attend = sum(hidden * (3 * hidden + 2 * self.n_keys(n, length)) for n in range(depth))
        rest = hidden * (hidden + self.n_wide_matrices * self.sizes.intermediate)
        return depth and n_tokens * attend + ((depth - 1) * n_tokens + n_picked) * rest

    def n_keys(self, layer: int, length: int) -> int:
        """The tokens that each one attends to."""
        return length

    def identity(self) -> tuple[object, ...]:
        """The settings that, with the weights, decide the results."""
        return astuple(self.sizes)


class Direct(Architecture):
    """An architecture whose graph we write ourselves, straight from its weights."""

    decoder_bias = "decoder.bias"

    @abstractmethod
    def unsupported(self) -> list[str]:
        """Settings in the config that the forward pass does not implement."""

    @abstractmethod
    def convert(self, checkpoint: CheckpointTensors) -> Tensors:
        """The weights under the names that the forward pass uses, `decoder` among them."""

    @abstractmethod
    def head(self, g: Builder, x: Value) -> Value:
        """From picked rows of the top layer to the input of the vocabulary projection."""

    def extras(self, checkpoint: CheckpointTensors) -> Config:
        """Values for the bundle's config. A new weight would change every model's fingerprint."""
        return {}

    @property
    def n_logits(self) -> int:
        return self.sizes.vocabulary + -self.sizes.vocabulary % VOCABULARY_MULTIPLE

    def logits(self, g: Builder, rows: Value) -> Value:
        return g.decode(self.head(g, g.downcast(rows)))

    def bare_logits(self, g: Builder, rows: Value) -> Value:
        return g.project(self.head(g, g.downcast(rows)))

    def logit_type(self, weights: Weights) -> np.dtype:
        return weights.float_type

    def differing(self, **implemented: object) -> list[str]:
        found = {key: self.config.get(key, value) for key, value in implemented.items()}
        return [f"{key}={value!r}" for key, value in found.items() if value != implemented[key]]

    def require_head(self, checkpoint: CheckpointTensors, name: str) -> None:
        if not checkpoint.has(name):
            raise checkpoint.lack_of(
                name,
                f"has no trained masked-LM head (no weight {name}), so its "
                "predictions would be random. Use the pretrained model that it was made from, "
                "or one saved from AutoModelForMaskedLM.",
            )

    def embeddings_and_decoder(
        self, checkpoint: CheckpointTensors, embeddings: str, decoder: str, bias: str, width: int
    ) -> Tensors:
        """`decoder` names the output layer, whose weight and bias may be tied to the others."""
        size = self.sizes.vocabulary
        padding = self.n_logits - size
        tied = self.is_tied

        def own_or_tied(own: str, other: str, *shape: int) -> np.ndarray:
            if not checkpoint.has(own) and (tied or other == bias):
                return checkpoint.tensor(other, *shape)
            tensor = checkpoint.tensor(own, *shape)
            is_also_stored = tied and checkpoint.has(other)
            if is_also_stored and (tensor != checkpoint.tensor(other, *shape)).any():
                raise self.broken_tie(checkpoint, own, other)
            return tensor

        rows = (0, padding), (0, 0)
        yield "tokens", np.pad(checkpoint.tensor(embeddings, size, width), rows)
        weight = own_or_tied(f"{decoder}.weight", embeddings, size, width)
        yield "decoder.weight", np.pad(weight, rows)
        offsets = own_or_tied(f"{decoder}.bias", bias, size)
        yield "decoder.bias", self.padded_bias(offsets)

    @property
    def is_tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", True))

    def padded_bias(self, offsets: np.ndarray) -> np.ndarray:
        return np.pad(offsets, (0, self.n_logits - len(offsets)), constant_values=_IMPOSSIBLE_LOGIT)

    def broken_tie(self, checkpoint: CheckpointTensors, own: str, other: str) -> FastclozeError:
        return FastclozeError(  # Versions of transformers disagree on which one counts.
            f"The config of {checkpoint.name} ties {own} to {other}, but they differ. "
            'Set "tie_word_embeddings": false to use the first, or remove one of them.'
        )
