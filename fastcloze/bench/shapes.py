"""Random weights in a model's shape, for machines where nothing downloads."""

import itertools
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from fastcloze.errors import FastclozeError
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.export.write import write_bundle
from fastcloze.models.architectures import ARCHITECTURES, CAUSAL_TYPES
from fastcloze.models.architectures.base import Config

_LARGE = {"hidden_size": 1024, "intermediate_size": 4096}
_LARGE |= {"num_hidden_layers": 24, "num_attention_heads": 16}
_ROBERTA = {"model_type": "roberta", "vocab_size": 50_265, "max_position_embeddings": 514}
# What differs from transformers' defaults for the type.
_SHAPES: dict[str, Config] = {
    "bert-base-uncased": {"model_type": "bert"},
    "bert-large-uncased": {"model_type": "bert"} | _LARGE,
    "distilbert-base-uncased": {"model_type": "distilbert"},
    "ModernBERT-base": {"model_type": "modernbert"},
    "roberta-base": _ROBERTA,
    "roberta-large": _ROBERTA | _LARGE,
    "xlm-roberta-base": _ROBERTA | {"vocab_size": 250_002},
    "gpt2": {"model_type": "gpt2"},
    "gpt-neo-125m": {"model_type": "gpt_neo", "hidden_size": 768, "num_layers": 12, "num_heads": 12}
    | {"attention_types": [[["global", "local"], 6]]},
    "pythia-70m": {"model_type": "gpt_neox", "vocab_size": 50_304, "hidden_size": 512}
    | {"intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8},
    "SmolLM2-135M": {"model_type": "llama", "vocab_size": 49_152, "hidden_size": 576}
    | {"intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    | {"num_key_value_heads": 3, "max_position_embeddings": 8192, "tie_word_embeddings": True},
}
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]


class _RandomCheckpoint(Checkpoint):
    weight_files: list[Path] = []

    def __init__(self, folder: Path, keeps_tensors: bool) -> None:
        super().__init__(str(folder))
        self.kept: dict[str, np.ndarray] = {}
        self._keeps_tensors = keeps_tensors
        self._random = np.random.default_rng(0)

    def has_safetensors(self) -> bool:
        return True

    def has(self, name: str) -> bool:
        if (kind := self.config["model_type"]) in CAUSAL_TYPES:
            if name == ("embed_out.weight" if kind == "gpt_neox" else "lm_head.weight"):
                return not self.config.get("tie_word_embeddings", True)
            return name.startswith(("transformer.", "gpt_neox.", "model."))
        return not any(f"{part}." in name for part in ("decoder", "projector"))  # These are tied.

    def tensor(self, name: str, *shape: int, n_rows: int = 0) -> np.ndarray:
        is_scale = len(shape) == 1 and name.endswith("weight")
        drawn = 0.02 * self._random.standard_normal(shape, np.float32) + np.float32(is_scale)
        drawn = self.kept.setdefault(name, drawn) if self._keeps_tensors else drawn
        n_added = max(n_rows - shape[0], 0)
        return np.concatenate([drawn, np.zeros((n_added, *shape[1:]), np.float32)])


def random_bundle(model: str, scratch: Path, *, for_peers: bool = False) -> Path:
    """`model` is one of the shapes above, or a folder with a config.json.

    With `for_peers`, the checkpoint that the bundle names as its model gets the same weights.
    """
    if (stated := Path(model) / "config.json").is_file():
        config = Checkpoint(model).stated_config
    elif (config := _SHAPES.get(model.rpartition("/")[2], {})) == {}:
        raise FastclozeError(
            f"--random-weights does not know the shape of {model}, and there is no {stated}.",
            f"Give a folder with its config.json, or one of {', '.join(_SHAPES)}.",
        )
    if config["model_type"] not in ARCHITECTURES:
        raise FastclozeError(f"--random-weights is only for the types {', '.join(ARCHITECTURES)}.")
    folder, bundle = scratch / "checkpoint", scratch / "bundle"
    folder.mkdir()
    bundle.mkdir()
    if is_causal := config["model_type"] in CAUSAL_TYPES:
        config = config | {"bos_token_id": 0, "eos_token_id": 0}  # As in the made-up vocabulary.
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = _RandomCheckpoint(folder, for_peers)
    _write_tokenizer(folder, checkpoint.config["vocab_size"], is_causal)
    write_bundle(checkpoint, bundle, ["fp32"], "direct")
    if for_peers:
        save_file(checkpoint.kept, folder / "model.safetensors", metadata={"format": "pt"})
    return bundle


def _write_tokenizer(folder: Path, size: int, is_causal: bool) -> None:
    """WordPiece over made-up words, in which any English text can be encoded."""
    characters = [chr(code) for code in range(0x21, 0x7F) if not chr(code).isupper()]
    syllables = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
    words = ("".join(w) for n in (1, 2, 3) for w in itertools.product(syllables, repeat=n))
    tokens = itertools.chain(
        _SPECIAL, characters, (f"##{character}" for character in characters), words
    )
    vocabulary = dict(zip(tokens, range(size), strict=False))
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    if not is_causal:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = ["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"]
    config = dict(zip(roles, _SPECIAL, strict=True), tokenizer_class="PreTrainedTokenizerFast")
    if is_causal:
        config |= {"bos_token": _SPECIAL[0], "eos_token": _SPECIAL[0]}
    inputs = {"model_input_names": ["input_ids", "attention_mask"]}  # All architectures take these.
    (folder / "tokenizer_config.json").write_text(json.dumps(config | inputs))
