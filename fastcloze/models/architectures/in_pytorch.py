"""A model that transformers runs in PyTorch, from its own checkpoint. It has no graph of ours."""

from pathlib import Path

import numpy as np

from fastcloze.files import checksum, text_checksum
from fastcloze.models.architectures.base import Architecture, Config, Pick, Sizes
from fastcloze.models.architectures.causal_weights import MAX_TOKENS
from fastcloze.models.architectures.traced import TracedSizes
from fastcloze.models.batch import Batch
from fastcloze.models.builder import Builder, Value
from fastcloze.models.weights import Weights, reading_bundle

MODEL_TYPE = "transformers"
_LIMITS = "max_position_embeddings", "n_positions", "max_seq_len", "context_length"
# Mamba writes out every token's state. Larger tensors would be mapped afresh in each layer.
_STATE_FLOATS = 1 << 22


def token_limit(config: Config, is_causal: bool) -> int:
    """Past some length, LongRoPE changes all positions and Doge drops keys. A token's score would
    then depend on what follows it, and on its batch."""
    stated = [*map(config.get, _LIMITS), MAX_TOKENS if is_causal else 512]
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    for rotary in given, *(each for each in given.values() if isinstance(each, dict)):  # By layer.
        if (rotary.get("rope_type") or rotary.get("type")) in {"longrope", "su"}:
            stated[:0] = (each.get("original_max_position_embeddings") for each in (config, rotary))
    first = next(limit for limit in stated if isinstance(limit, int) and limit > 0)
    return min(first, config.get("keep_window_size") or first, MAX_TOKENS)


def files_checksum(paths: list[Path]) -> str:
    return text_checksum(*map(checksum, paths))


class InPytorch(Architecture):
    """Its config has what the export measured, and under `checkpoint` where the files are."""

    is_hand_built, backend, model_type = False, "pytorch", MODEL_TYPE

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.objective, self.checkpoint = config["objective"], config["checkpoint"]
        self.has_head_transform = self.objective == "masked"
        if isinstance(state := config.get("state_size"), int):
            self.cpu_batch_tokens = max(_STATE_FLOATS // (self.sizes.intermediate * state), 128)

    def read_sizes(self) -> Sizes:
        return TracedSizes(**self.config["sizes"])

    def feed(self, batch: Batch) -> dict[str, np.ndarray]:
        return {}

    def hidden_states(self, g: Builder, ids: Value, depth: int, pick: Pick) -> list[Value]:
        raise TypeError("this model has no graph")

    def logits(self, g: Builder, rows: Value) -> Value:
        raise TypeError("this model has no graph")

    def files(self, folder: Path) -> list[Path]:
        return [folder / name for name in self.checkpoint["files"]]

    def open_weights(self, folder: Path, precision: str) -> Weights:
        """The same files serve every precision."""
        with reading_bundle(folder):
            if files_checksum(self.files(folder)) != self.checkpoint["checksum"]:
                raise ValueError("its checksum differs")
        return Weights(folder / "config.json", precision, self.checkpoint["checksum"], {})
