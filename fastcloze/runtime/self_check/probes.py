"""The self-check's batches and the held-out text, which a bundle stores with fp32 results."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from fastcloze.models.architectures.base import Architecture, Sizes
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.models.bundles.special_tokens import SpecialTokens
from fastcloze.models.precisions import EXACT
from fastcloze.models.weights import Weights
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Device
from fastcloze.runtime.network import Network

# Model-written sentences, each with the word to score in brackets. No calibration uses them.
HELD_OUT = files("fastcloze.runtime.self_check") / "held_out.txt"
_STORED_FIELDS = "ids", "cell", "width", "target"  # A file's names for a Batch's first four fields.
LONG_SENTENCE = (
    "Rain fell on the town all week, and the river rose until it reached the old stone bridge. "
) * 14
_SENTENCES = [
    "The farmer opened the gate and led the horse into the field.",
    "Nobody knew why the last train had left so early that night, or who was on it.",
    LONG_SENTENCE,
]
_TREE_TOKENS = 24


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
    """Return the held-out sentences as batches that score their words."""
    make = _causal_held_out if special.mask is None else _masked_held_out
    return make(tokenizer, special, sizes)


def _masked_held_out(tokenizer: Tokenizer, special: SpecialTokens, sizes: Sizes) -> list[Batch]:
    """Read each token of the bracketed word, with it and the word's later tokens masked."""
    by_length = defaultdict(list)
    for line in HELD_OUT.read_text("utf-8").splitlines():
        before, word, after = re.split(r"[][]", line)
        encoding = tokenizer.encode(before + word + after)
        pieces = [
            at
            for at, (start, end) in enumerate(encoding.offsets)
            if start < len(before + word) and end > len(before)
        ]
        is_known = not {encoding.ids[at] for at in pieces} & set(special.unscorable)
        for at in pieces if is_known and len(encoding) <= sizes.max_tokens else ():
            ids = np.array(encoding.ids, np.int32)
            ids[at : pieces[-1] + 1] = special.mask or 0
            by_length[len(ids)].append((ids, at, encoding.ids[at]))
    batches = []
    for length, passes in by_length.items():
        ids, places, targets = map(np.array, zip(*passes, strict=True))
        token_index = np.arange(len(ids)) * length + places
        batches.append(Batch(ids, token_index, np.ones_like(token_index), targets))
    return batches


def _causal_held_out(tokenizer: Tokenizer, special: SpecialTokens, sizes: Sizes) -> list[Batch]:
    """Read every token, which costs no more than reading one."""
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


def probe(tokens: np.ndarray, max_tokens: int, mask: int) -> Batch:
    """Two sequences, each read at its mask, and the second also over two tokens."""
    tokens = np.append(tokens[:-1][: max_tokens - 1], tokens[-1])
    length = len(tokens)
    early, late = length // 3, 2 * length // 3
    ids = np.stack([tokens, tokens])
    ids[0, early] = ids[1, late] = mask
    token_index = np.array([early, length + late - 1, length + late])
    return Batch(ids, token_index, np.array([1, 2, 1]), tokens[token_index % length])


def causal_probe(tokens: np.ndarray) -> Batch:
    """One sequence, read at three positions for the token that follows, once over two tokens."""
    token_index = np.array([1, 2, 3]) * (len(tokens) - 2) // 3
    return Batch(tokens[None], token_index, np.array([1, 2, 1]), tokens[token_index + 1])


def tree_probe(tokens: np.ndarray) -> Batch:
    """Two prefix trees, in each of which two branches grow from a trunk of another length."""
    length = min(len(tokens), _TREE_TOKENS)
    ids, at = np.resize(tokens, _TREE_TOKENS), np.arange(_TREE_TOKENS, dtype=np.int32)
    trunk, half = np.array([[length // 4], [length // 3]]), _TREE_TOKENS // 2
    positions = np.where(at < half, at, at - half + trunk).clip(max=length - 1)
    ends = np.where((trunk <= at) & (at < half), half, _TREE_TOKENS)
    per_token = {"positions": positions.astype(np.int32), "ends": ends.astype(np.int32)}
    token_index = np.array([half - 2, half, _TREE_TOKENS + half + 1])
    targets = ids[token_index % _TREE_TOKENS + 1]
    return Batch(np.stack([ids, ids]), token_index, np.ones(3, int), targets, per_token)


def probe_batches(tokenizer: Tokenizer, special: SpecialTokens, sizes: Sizes) -> list[Batch]:
    max_tokens = sizes.max_tokens
    if (mask := special.mask) is not None:
        texts = [probe_tokens(tokenizer, sentence) for sentence in _SENTENCES]
        return [probe(np.array(ids, np.int32), max_tokens, mask) for ids in texts]
    texts = [special.before + probe_tokens(tokenizer, s, framed=False) for s in _SENTENCES]
    rows = [np.array(ids[:max_tokens], np.int32) for ids in texts]
    batches = list(map(causal_probe, rows))
    if sizes.takes_trees and max_tokens >= _TREE_TOKENS:
        batches.append(tree_probe(rows[-1]))
    return batches


def exact_model(
    architecture: Architecture, weights: Weights, n_threads: int
) -> Callable[[Batch], Results]:
    """The model in fp32 on the CPU, with its scores and every layer."""
    layers = tuple(range(architecture.sizes.n_layers + 1))
    setup = Setup(Device(), EXACT, n_threads, skips_prepacking=True)
    network = Network(architecture, weights, setup)
    return partial(network.run, outputs=Outputs(log_prob=True, top_k=1, layers=layers))
