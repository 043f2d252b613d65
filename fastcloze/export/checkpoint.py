"""Find a checkpoint in a folder or on the hub, and read its config and tensors."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcloze.errors import FastclozeError, first_line
from fastcloze.export.hub import NotCachedError, download
from fastcloze.models.architectures.base import Config

if TYPE_CHECKING:
    from fastcloze.export.tensor_files import TensorFiles

_Place = tuple[Path, str, tuple[int, ...]]  # A tensor's file, its key there, and its shape.
IN_THE_CHECKOUT = "In the fastcloze checkout, run:"
INSTALL_TORCH = f'{IN_THE_CHECKOUT} pip install ".[torch]".'
_TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
# transformers caches each of these that a repository has. To go without one would change the
# tokens.
_TOKENIZER_SETTINGS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
# These models still ship the code that transformers has since taken in. A class's name alone does
# not show that: MosaicBERT's own BertForMaskedLM, for one, is another model than transformers'.
_ADOPTED_CLASSES = {
    "falcon": "FalconForCausalLM",
    "phi": "PhiForCausalLM",
    "phi3": "Phi3ForCausalLM",
}
_ADAPTER = "adapter_config.json"
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|base_layer|ia3_l)\b")
_WEIGHT = re.compile(r"\.(weight|qweight|weight_packed)$")
# The types of unquantized weights, as safetensors and PyTorch name them.
_FLOATS = {"F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64"}
# What torch.compile and PyTorch's data-parallel wrappers put into the names of a model's weights.
_WRAPPERS = re.compile(r"\b_orig_mod\.|^(_orig_mod\.)?module\.")


def import_transformers() -> Any:
    # Without this it advises users to install PyTorch, which they do not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


class Checkpoint:
    """Files are fetched when first needed, so a refusal costs no large download."""

    def __init__(
        self, model: str, revision: str | None = None, *, trust_remote_code: bool = False
    ) -> None:
        self.trust_remote_code = trust_remote_code
        self.is_local = Path(model).is_dir()
        self.name = str(Path(model).resolve()) if self.is_local else model
        self.revision = revision
        self.folder = Path(self.name)
        self.left_over: list[str] = []  # Tensors that transformers did not use, if it loaded them.
        self.loaded: set[str] = set()  # Those that it did use.
        self._read: set[str] = set()
        self.fetch(["config.json", _ADAPTER])
        if not self.is_local:
            self.revision = self.folder.name  # The commit, to which later downloads keep.
        if (self.folder / _ADAPTER).is_file() or any(self.folder.glob("adapter_model.*")):
            raise self._adapter_refusal()

    def fetch(self, patterns: list[str]) -> Path:
        if not self.is_local:
            self.folder = download(self.name, self.revision, patterns)
        return self.folder

    @cached_property
    def tokenizer_folder(self) -> Path:
        code = ["*.py"] if self.trust_remote_code else []
        try:
            return self.fetch([*_TOKENIZER_FILES, *code])
        except NotCachedError:  # The patterns also match files such as LICENSE.txt.
            return self.fetch(["config.json", *_TOKENIZER_SETTINGS])

    def _fetch_weights(self, patterns: list[str]) -> Path:
        """Fetch weights. Offline, the one set that transformers has cached is enough."""
        try:
            return self.fetch(patterns)
        except NotCachedError:
            if [*self.folder.glob("model*.safetensors"), *self.folder.glob("pytorch_model*.bin")]:
                return self.folder
            raise

    @property
    def needs_own_code(self) -> bool:
        """Whether the model comes with code that transformers has no counterpart of."""
        if not (classes := self.stated_config.get("auto_map")):
            return False
        own_class = str(classes.get("AutoModelForCausalLM")).rpartition(".")[2]
        return own_class != _ADOPTED_CLASSES.get(self.stated_config["model_type"])

    def whole_folder(self) -> Path:
        """Fetch all that transformers needs to load the model."""
        for path in self.weight_files:
            if path.suffix != ".bin":  # transformers would cast FP8 to fp32 without its scales.
                self._shapes(path)
        return self.tokenizer_folder

    def is_sentence_encoder(self) -> bool:
        """Return whether sentence-transformers saved it with a step that pools its vectors."""
        with suppress(NotCachedError):  # transformers never fetches this file.
            self.fetch(["config.json", "modules.json"])
        if not (path := self.folder / "modules.json").is_file():
            return False
        with self._reading(path):
            return any(step["type"].endswith("Pooling") for step in json.loads(path.read_bytes()))

    def has_safetensors(self) -> bool:
        return any(self._fetch_weights(_WEIGHT_FILES).glob("model.safetensors*"))

    @cached_property
    def stated_config(self) -> Config:
        path = self.folder / "config.json"
        if not path.is_file():
            raise FastclozeError(
                f"{self.name} has no config.json.",
                "Give a hub name, a folder written by save_pretrained, or a bundle from "
                "`fastcloze export`.",
            )
        with self._reading(path):
            config = dict(json.loads(path.read_bytes()))
        if "model_type" not in config:
            raise FastclozeError(
                f'The config.json of {self.name} has no "model_type".',
                'Add it to a local copy, as in "model_type": "bert".',
            )
        return config

    @cached_property
    def config(self) -> Config:
        """The stated config over its architecture's defaults."""
        transformers, kind = import_transformers(), self.stated_config["model_type"]
        if kind not in transformers.CONFIG_MAPPING and not self.stated_config.get("auto_map"):
            raise FastclozeError(
                f"{self.name} is of type {kind!r}, which transformers {transformers.__version__} "
                "does not know.",
                "If it is newer, run pip install --upgrade transformers. That ends the use of "
                'optimum, but pip install ".[torch]" runs any model in PyTorch.',
            )
        folder = self.tokenizer_folder
        with self._reading(folder / "config.json"):
            full = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=self.trust_remote_code
            )
        config, stated = json.loads(full.to_json_string(use_diff=False)), self.stated_config
        if text := config.get("text_config"):  # Of a model that also sees, we run the text half.
            own = stated.get("text_config") or {}
            stated = stated | text | own | {"model_type": stated["model_type"]}
        return dict(config | {k: v for k, v in stated.items() if v is not None or k not in config})

    @cached_property
    def objective(self) -> str:
        """Tell from the config whether the model is "masked" or "causal"."""
        known = import_module(f"{import_transformers().__name__}.models.auto.modeling_auto")
        stated, kind = self.stated_config, self.stated_config["model_type"]
        # XLMWithLMHeadModel is a masked model unless its config says `causal`.
        classes = " ".join(stated.get("architectures") or [])
        is_named = re.search(r"(ForCausalLM|(?<!With)LMHeadModel)\b", classes)
        is_typed = kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        is_typed &= kind not in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        is_typed |= kind in known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        is_causal = is_named or is_typed or stated.get("is_decoder") or stated.get("causal")
        return "causal" if is_causal else "masked"

    def has(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int, n_rows: int = 0) -> np.ndarray:
        if name not in self._tensors:
            raise self.lack_of(name, f"lacks the weight {name}. Use a whole checkpoint.")
        array, done = np.zeros((max(shape[0], n_rows), *shape[1:]), np.float32), 0
        for block in self._blocks(name):
            if (stored := self._tensors[name][2]) != shape or block.dtype.kind in "iub":
                raise FastclozeError(
                    f"{self.name}: {name} is {block.dtype} {stored}, but the config calls for "
                    f"floats of shape {shape}.",
                    "Use the config that was saved with unquantized weights.",
                )
            rows = array[done : (done := done + len(block))]
            rows[:] = block
            if not np.isfinite(rows).all():
                raise FastclozeError(
                    f"{self.name}: {name} holds NaN or infinity.", "Use a sound copy."
                )
        if done != shape[0]:
            raise FastclozeError(f"{self.name}: {name} is empty.", "Use a whole checkpoint.")
        return array

    def are_equal(self, first: str, second: str) -> bool:
        pairs = zip(self._blocks(first), self._blocks(second), strict=True)
        is_alike = self._tensors[first][2] == self._tensors[second][2]
        return is_alike and all(np.array_equal(a.astype("f4"), b.astype("f4")) for a, b in pairs)

    def lack_of(self, name: str, problem: str) -> FastclozeError:
        """Make the error for a missing weight, which may only be under a longer name."""
        if longer := next((n for n in self._tensors if n.endswith(f".{name}")), None):
            problem = (
                f"has the prefix {longer.removesuffix(name)!r} on the names of its weights. It was "
                "saved from a wrapper: save the model inside it with save_pretrained."
            )
        return FastclozeError(f"{self.name} {problem}")

    def used(self) -> set[str]:
        return self._read or self.loaded

    def unused(self) -> list[str]:
        """Name the tensors that the export has not read."""
        return [n for n in self._tensors if n not in self._read] if self._read else self.left_over

    def samples(self, most: int) -> list[np.ndarray]:
        """Give some values, as they are stored, from inside up to `most` trained tensors."""
        names = sorted(name for name in self._read if name.endswith((".weight", ".bias")))
        names = names or sorted(n for n in self._tensors if n.endswith(".weight"))
        blocks = (
            next(self._blocks(name, is_used=False)) for name in names[:: len(names) // most + 1]
        )
        return [block.ravel()[block.size // 2 :][:32].copy() for block in blocks]

    def _blocks(self, name: str, *, is_used: bool = True) -> Iterator[np.ndarray]:
        if is_used:
            self._read.add(name)
        with self._reading(self._tensors[name][0]):
            yield from self._files.blocks(*self._tensors[name])

    def _shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        """List a file's tensors. Refuse quantized ones, which a config does not always declare."""
        with self._reading(path):
            listed = self._files.listing(path)
        for key, (kind, _) in listed.items():
            if _WEIGHT.search(key) and kind not in _FLOATS:
                raise FastclozeError(
                    f"The weights of {self.name} are quantized: {key} is stored as {kind}.",
                    "Use its unquantized weights.",
                )
        return {key: shape for key, (_, shape) in listed.items()}

    def _adapter_refusal(self) -> FastclozeError:
        return FastclozeError(
            f"{self.name} holds an adapter, such as LoRA, which fastcloze does not apply.",
            "Merge it first: load it with PEFT, and save merge_and_unload() and the tokenizer to "
            "a new folder with save_pretrained. To score the base model, give that model alone.",
        )

    @cached_property
    def _files(self) -> "TensorFiles":
        from fastcloze.export.tensor_files import TensorFiles

        return TensorFiles()

    @cached_property
    def _tensors(self) -> dict[str, _Place]:
        tensors: dict[str, _Place] = {}
        for path in self.weight_files:
            for key, shape in self._shapes(path).items():
                name = _WRAPPERS.sub("", key).replace("Norm.gamma", "Norm.weight")
                name = name.replace("Norm.beta", "Norm.bias")
                if name in tensors:  # The earlier of the two is left unused.
                    tensors[f"{name} in {tensors[name][0].name}"] = tensors[name]
                tensors[name] = path, key, shape
        if any(map(_ADAPTER_TENSOR.search, tensors)):
            raise self._adapter_refusal()
        return tensors

    @cached_property
    def weight_files(self) -> list[Path]:
        """Download and list the files that transformers would load."""
        first = "model.safetensors"
        if not self.has_safetensors():
            first = "pytorch_model.bin"
            if not find_spec("torch"):
                raise FastclozeError(
                    f"{self.name} has no model.safetensors, and reading {first} needs PyTorch.",
                    f"{INSTALL_TORCH} It is needed only for the export.",
                )
            self._fetch_weights(["pytorch_model*.bin", f"{first}.index.json"])
        if (self.folder / first).is_file():
            return [self.folder / first]
        if not (index := self.folder / f"{first}.index.json").is_file():
            raise FastclozeError(
                f"{self.name} has no model.safetensors or pytorch_model.bin.", "Add one."
            )
        with self._reading(index):
            names = json.loads(index.read_bytes())["weight_map"].values()
        shards = sorted({self.folder / name for name in names})
        if missing := [shard.name for shard in shards if not shard.is_file()]:
            self.fetch(missing)  # Offline, this says that the cache lacks them.
        return shards

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise FastclozeError(
                f"Cannot read {path.name} of {self.name}: {first_line(error)}.",
                "Download or save the checkpoint again.",
            ) from error
