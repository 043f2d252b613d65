"""Batches that a bundle stores with their fp32 results, and the held-out text."""

import re
from collections import defaultdict
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from fastcloze.bundles.special_tokens import SpecialTokens
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Batch, Results

# Model-written sentences, each with the word to score in brackets. No calibration uses them.
HELD_OUT = files("fastcloze.bundles") / "held_out.txt"
_STORED_FIELDS = "ids", "cell", "width", "target"  # A file's names for a Batch's first four fields.


def write_probes(path: Path, batches: list[Batch], results: Iterable[Results]) -> None:
    arrays: Results = {}
    for number, (batch, outputs) in enumerate(zip(batches, results, strict=True)):
        fields = batch.ids, batch.token_index, batch.width, batch.target
        inputs = dict(zip(_STORED_FIELDS, fields, strict=True)) | batch.per_token
        arrays |= {f"{number}/in/{name}": array for name, array in inputs.items()}
        arrays |= {f"{number}/out/{name}": array for name, array in outputs.items()}
    np.savez(path, **arrays)  # type: ignore[arg-type]


def read_probes(path: Path) -> list[tuple[Batch, Results]]:
    probes: dict[str, dict[str, Results]] = {}
    with np.load(path) as arrays:
        for key, array in arrays.items():
            number, side, name = key.split("/")
            probes.setdefault(number, {"in": {}, "out": {}})[side][name] = array
    return [(_as_batch(probe["in"]), probe["out"]) for probe in probes.values()]


def _as_batch(inputs: Results) -> Batch:
    ids, token_index, width, target = map(inputs.pop, _STORED_FIELDS)
    return Batch(ids, token_index, width, target, per_token=inputs)


def held_out_batches(tokenizer: Tokenizer, special: SpecialTokens, sizes: Sizes) -> list[Batch]:
    """The held-out sentences for a causal model, which is read at every token."""
    by_length = defaultdict(list)
    for line in re.sub(r"[][]", "", HELD_OUT.read_text("utf-8")).splitlines():
        ids = (special.before + probe_tokens(tokenizer, line, framed=False))[: sizes.max_tokens]
        by_length[min(len(ids) + -len(ids) % 8, sizes.max_tokens)].append(ids)
    batches = []
    for length, sequences in by_length.items():  # No token attends to padding on its right.
        padded = np.array([np.resize(ids, length) for ids in sequences], np.int32)
        token_index = np.flatnonzero(np.arange(1, length + 1) < [[len(ids)] for ids in sequences])
        batches.append(
            Batch(padded, token_index, np.ones_like(token_index), padded.flat[token_index + 1])
        )
    return batches


def probe_tokens(tokenizer: Tokenizer, sentence: str, *, framed: bool = True) -> list[int]:
    """A vocabulary for molecules, say, may give hardly any token for an English sentence."""
    ids = tokenizer.encode(sentence, add_special_tokens=framed).ids
    return ids if len(ids) >= 6 else [i % tokenizer.get_vocab_size() for i in range(len(sentence))]
