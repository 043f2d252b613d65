"""The self-check's sentences, and their fp32 CPU results, which a bundle stores."""

from collections.abc import Callable
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from fastcloze.bundles.probes import probe_tokens
from fastcloze.bundles.special_tokens import SpecialTokens
from fastcloze.models.architectures.base import Architecture, Sizes
from fastcloze.models.batch import Batch, Outputs, Results
from fastcloze.models.precisions import EXACT
from fastcloze.models.weights import Weights
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Device
from fastcloze.runtime.network import Network

LONG_SENTENCE = (
    "Rain fell on the town all week, and the river rose until it reached the old stone bridge. "
) * 14
_SENTENCES = [
    "The farmer opened the gate and led the horse into the field.",
    "Nobody knew why the last train had left so early that night, or who was on it.",
    LONG_SENTENCE,
]
_TREE_TOKENS = 24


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
    ids, token_indices = np.resize(tokens, _TREE_TOKENS), np.arange(_TREE_TOKENS, dtype=np.int32)
    trunk, half = np.array([[length // 4], [length // 3]]), _TREE_TOKENS // 2
    positions = np.where(token_indices < half, token_indices, token_indices - half + trunk).clip(
        max=length - 1
    )
    ends = np.where((trunk <= token_indices) & (token_indices < half), half, _TREE_TOKENS)
    per_token = {"positions": positions.astype(np.int32), "ends": ends.astype(np.int32)}
    token_index = np.array([half - 2, half, _TREE_TOKENS + half + 1])
    return Batch(
        np.stack([ids, ids]),
        token_index,
        np.ones(3, int),
        ids[token_index % _TREE_TOKENS + 1],
        per_token,
    )


def probes(tokenizer: Tokenizer, special: SpecialTokens, sizes: Sizes) -> list[Batch]:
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
    network = Network(
        architecture, weights, Setup(Device(), EXACT, n_threads, skips_prepacking=True)
    )
    return partial(network.run, outputs=Outputs(log_prob=True, top_k=1, layers=layers))
