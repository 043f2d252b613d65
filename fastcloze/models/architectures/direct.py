"""An architecture whose graph we write ourselves, straight from its safetensors weights."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from fastcloze.errors import FastclozeError
from fastcloze.models.architectures.base import Architecture, CheckpointTensors, Config
from fastcloze.models.builder import Builder, Value

Tensors = Iterator[tuple[str, np.ndarray]]

# Tensor cores need aligned matrix sizes, and BERT's 30,522 is not even a multiple of 8.
VOCABULARY_MULTIPLE = 64
_IMPOSSIBLE_LOGIT = -1e9  # Finite, so that its term in the entropy is 0 and not NaN.


class Direct(Architecture):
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
            if (
                tied
                and checkpoint.has(other)
                and (tensor != checkpoint.tensor(other, *shape)).any()
            ):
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
