"""Find a checkpoint in a folder or on the hub, and read its config and tensors."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fastcloze.errors import FastclozeError, first_line
from fastcloze.models.architectures.base import Config

_TOKENIZER_FILES = ["*.json", "*.txt", "*.model"]
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
_ADAPTER = "adapter_config.json"
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|base_layer|ia3_l)\b")
# What torch.compile and PyTorch's data-parallel wrappers put into the names of a model's weights.
_WRAPPERS = re.compile(r"\b_orig_mod\.|^(_orig_mod\.)?module\.")


class FetchError(FastclozeError):
    """A model's files could not be had from the hub."""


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
        self._read: set[str] = set()
        self.fetch(["config.json", _ADAPTER])
        if not self.is_local:
            self.revision = self.folder.name  # The commit, to which later downloads keep.
        if (self.folder / _ADAPTER).is_file() or any(self.folder.glob("adapter_model.*")):
            raise self._adapter_refusal()

    def fetch(self, patterns: list[str]) -> Path:
        if not self.is_local:
            self.folder = _download(self.name, self.revision, patterns)
        return self.folder

    def tokenizer_folder(self) -> Path:
        return self.fetch([*_TOKENIZER_FILES, *["*.py"] * self.trust_remote_code])

    def whole_folder(self) -> Path:
        """With all that transformers needs to load the model."""
        self.tokenizer_folder()
        return self.folder if self.has_safetensors() else self.fetch(["pytorch_model*.bin"])

    def has_safetensors(self) -> bool:
        return any(self.fetch(_WEIGHT_FILES).glob("model.safetensors*"))

    @cached_property
    def stated_config(self) -> Config:
        path = self.folder / "config.json"
        if not path.is_file():
            raise FastclozeError(
                f"{self.name} has no config.json. Give a hub name, a folder written by "
                "save_pretrained, or a bundle from `fastcloze export`."
            )
        with self._reading(path):
            config = dict(json.loads(path.read_bytes()))
        if "model_type" not in config:
            raise FastclozeError(
                f'The config.json of {self.name} has no "model_type". Add it to a local copy, '
                'as in "model_type": "bert".'
            )
        return config

    @cached_property
    def config(self) -> Config:
        """The stated config over its architecture's defaults."""
        with self._reading(self.folder / "config.json"):
            full = import_transformers().AutoConfig.from_pretrained(
                self.tokenizer_folder(), trust_remote_code=self.trust_remote_code
            )
        return json.loads(full.to_json_string(use_diff=False)) | self.stated_config

    def has(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._tensors:
            raise self.lack_of(name, f"lacks the weight {name}. Use a whole checkpoint.")
        self._read.add(name)
        array = self._stored(name)
        if array.shape != shape or array.dtype.kind in "iub":
            raise FastclozeError(
                f"{self.name}: {name} is {array.dtype} {array.shape}, but the config calls for "
                f"floats of shape {shape}. Use the config that was saved with unquantized weights."
            )
        if not np.isfinite(array).all():
            raise FastclozeError(f"{self.name}: {name} holds NaN or infinity. Use a sound copy.")
        return array.astype(np.float32, copy=False)

    def lack_of(self, name: str, problem: str) -> FastclozeError:
        """Make the error for a missing weight, which may only be under a longer name."""
        if longer := next((n for n in self._tensors if n.endswith(f".{name}")), None):
            problem = (
                f"has the prefix {longer.removesuffix(name)!r} on the names of its weights. It was "
                "saved from a wrapper: save the model inside it with save_pretrained."
            )
        return FastclozeError(f"{self.name} {problem}")

    def unused(self) -> list[str]:
        """Name the tensors that the export has not read."""
        return [n for n in self._tensors if n not in self._read] if self._read else self.left_over

    def samples(self, most: int) -> list[bytes]:
        """Give some bytes, as they are stored, from the middle of up to `most` trained tensors."""
        names = sorted(name for name in self._tensors if name.endswith((".weight", ".bias")))
        arrays = (self._stored(name).ravel() for name in names[:: len(names) // most + 1])
        return [array[len(array) // 2 :][:32].tobytes() for array in arrays]

    def _stored(self, name: str) -> np.ndarray:
        import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
        from safetensors import safe_open

        path, key = self._tensors[name]
        # Opened for each tensor, because pages of an open mapping count as memory in use.
        with self._reading(path), safe_open(path, "numpy") as file:
            return np.asarray(file.get_tensor(key))

    def _adapter_refusal(self) -> FastclozeError:
        return FastclozeError(
            f"{self.name} holds an adapter, such as LoRA, which fastcloze does not apply. Merge it "
            "first: load it with PEFT, and save merge_and_unload() and the tokenizer to a new "
            "folder with save_pretrained. To score the base model, give that model alone."
        )

    @cached_property
    def _tensors(self) -> dict[str, tuple[Path, str]]:
        from safetensors import safe_open

        tensors: dict[str, tuple[Path, str]] = {}
        for path in self.weight_files:
            with self._reading(path), safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118  Not a dict.
                    name = _WRAPPERS.sub("", key).replace("Norm.gamma", "Norm.weight")
                    name = name.replace("Norm.beta", "Norm.bias")
                    if name in tensors:  # The earlier of the two is left unused.
                        tensors[f"{name} in {tensors[name][0].name}"] = tensors[name]
                    tensors[name] = path, key
        if any(map(_ADAPTER_TENSOR.search, tensors)):
            raise self._adapter_refusal()
        return tensors

    @cached_property
    def weight_files(self) -> list[Path]:
        """The safetensors files that transformers would load."""
        folder = self.fetch(_WEIGHT_FILES)
        if not any(folder.glob("model.safetensors*")):
            return []
        if (single := folder / "model.safetensors").is_file():
            return [single]
        with self._reading(index := folder / "model.safetensors.index.json"):
            names = json.loads(index.read_bytes())["weight_map"].values()
        return sorted({folder / name for name in names})

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise FastclozeError(
                f"Cannot read {path.name} of {self.name}: {first_line(error)}. "
                "Download or save the checkpoint again."
            ) from error


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import tqdm as hub_progress_bar

    # The hub's own switch for its bars is global, so it would change the caller's settings too.
    class Silent(hub_progress_bar):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    worth_a_bar = any("model*" in p or "model-*" in p for p in patterns) and sys.stderr.isatty()
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=None if worth_a_bar else Silent,
        )
        return Path(folder)
    except GatedRepoError as error:
        raise FastclozeError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, and then log in "
            "with `hf auth login`, or set HF_TOKEN."
        ) from error
    except Exception as error:
        raise FetchError(
            f"{name} is not a folder, and it could not be fetched from the Hugging Face hub "
            f"({first_line(error)}). Check the name, the revision and the connection. For an "
            "offline machine, run `fastcloze export MODEL --out DIR` elsewhere and copy DIR."
        ) from error
