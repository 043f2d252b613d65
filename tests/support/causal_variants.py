"""Small causal checkpoints with each setting that changes a forward pass, and what they read."""

import json
import re
from pathlib import Path

import numpy as np

from fastcloze.export.cache import ModelSource
from fastcloze.models.batch import Batch, Outputs
from fastcloze.models.precisions import PRECISIONS
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Device
from fastcloze.runtime.network import Network
from tests.support.checkpoints import (
    CAUSAL_KINDS,
    CAUSAL_VOCABULARY,
    HIDDEN,
    LAYERS,
    write_checkpoint,
)

_REFERENCE = Path(__file__).parents[1] / "reference" / "causal_networks.json"
_TRAINED = {"factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0} | _TRAINED
_YARN = {"rope_type": "yarn"} | _TRAINED
_TUNED = {"beta_fast": 2.0, "beta_slow": 0.25, "mscale": 2.0, "mscale_all_dim": 0.5}


def _as_opt_350m(tensors):
    """Its tables are narrower than its layers, and it has no final norm."""
    random, at = np.random.RandomState(1), "model.decoder"
    tensors[f"{at}.embed_tokens.weight"] = tensors[f"{at}.embed_tokens.weight"][:, :48].copy()
    tensors[f"{at}.project_in.weight"] = random.randn(HIDDEN, 48).astype("f4")
    tensors[f"{at}.project_out.weight"] = random.randn(48, HIDDEN).astype("f4") / 5
    del tensors[f"{at}.final_layer_norm.weight"], tensors[f"{at}.final_layer_norm.bias"]


def _with_biases(tensors):
    random = np.random.RandomState(1)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name.replace("weight", "bias")] = random.randn(len(tensors[name])).astype("f4") / 3


def _untied(tensors):
    _with_biases(tensors)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"][::-1].copy()


def _without(pattern):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)]


# The settings are spelt as transformers 4 spells them.
VARIANTS = {kind: (kind, {}) for kind in CAUSAL_KINDS} | {
    "sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "partial linear": ("gpt_neox", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 3.0}}),
    "llama3": ("llama", {"rope_scaling": _LLAMA3}),
    "yarn": ("qwen2", {"rope_scaling": _YARN}),
    "tuned yarn": ("llama", {"rope_scaling": _YARN | _TUNED}),
    "goldfish": ("gpt2", {"activation_function": "gelu"}),
    "by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    "unscaled": ("gpt2", {"scale_attn_weights": False}),
    "neox 20b": ("gpt_neox", {"hidden_act": "gelu_fast"}),
    "neox unbiased": (
        "gpt_neox",
        {"attention_bias": False, "edit": _without(r"attention\..*bias")},
    ),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "edit": _with_biases}),
    "qwen2 windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    ),
    "untied granite": (
        "granite",
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "edit": _untied},
    ),
    "smollm3 windows": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "no window": ("mistral", {"sliding_window": None}),
    "stretched gemma": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "capped gemma": ("gemma3_text", {"final_logit_softcapping": 4.0}),
    "opt 350m": (
        "opt",
        {"do_layer_norm_before": False, "word_embed_proj_dim": 48, "edit": _as_opt_350m},
    ),
    "galactica": (
        "opt",
        {
            "activation_function": "gelu",
            "enable_bias": False,
            "edit": _without(r"(proj|fc.)\.bias"),
        },
    ),
}

# Three sequences. The second parts from the first after 30 tokens, and the third after 5.
_random = np.random.RandomState(0)
_tokens = _random.randint(1, len(CAUSAL_VOCABULARY), 52).tolist()
SEQUENCES = [[0, *_tokens[:39]]]
SEQUENCES += [SEQUENCES[0][:30] + _tokens[39:46], SEQUENCES[0][:5] + _tokens[46:]]
NEO = "EleutherAI/gpt-neo-125m"
LONG_TEXT = " ".join(f"On day {n} the keeper fed {n % 7 + 2} penguins." for n in range(34))
TARGETS = ["Then", "Then he slept", "Then it snowed", "Hummingbirds came"]
N_READ = 3  # The last tokens of each sequence, whose log probabilities are stored.
STORED_COLUMNS = slice(0, None, 32)  # Of the vectors, at the last token but one.


def write_variant(folder, name, **options):
    kind, settings = VARIANTS[name]
    return write_checkpoint(folder, kind, **settings | options)


def plain_batch():
    """The sequences, padded on the right."""
    ids = np.array([ids + [0] * (40 - len(ids)) for ids in SEQUENCES], np.int32)
    cells = [40 * row + np.arange(len(ids))[-N_READ - 1 : -1] for row, ids in enumerate(SEQUENCES)]
    return _batch(ids, np.concatenate(cells), {})


def tree_batch():
    """The same sequences as one tree, with some padding, after a row that is not read."""
    first, second, third = SEQUENCES
    ids = first + second[30:] + third[5:] + [0] * 3
    positions = [*range(40), *range(30, 37), *range(5, 11), 0, 0, 0]
    ends = [53] * 5 + [47] * 25 + [40] * 10 + [47] * 7 + [53] * 6 + [54, 55, 56]
    per_token = {"positions": [range(56), positions], "ends": [[56] * 56, ends]}
    cell = 56 + np.concatenate([np.arange(end - N_READ, end) - 1 for end in (40, 47, 53)])
    per_token = {name: np.array(values, np.int32) for name, values in per_token.items()}
    return _batch(np.array([ids[::-1], ids], np.int32), cell, per_token)


def lengthened(batch):
    """Padded until it attends in tiles. A tree then lies across the edge between two of them."""
    length = batch.ids.shape[1]
    n_before = 1955 if batch.per_token else 0
    padding = (0, 0), (n_before, 2104 - n_before - length)
    per_token = {name: np.pad(values, padding) for name, values in batch.per_token.items()}
    if per_token:
        per_token["ends"][:, n_before : n_before + length] += n_before
    cell = batch.token_index // length * 2104 + batch.token_index % length + n_before
    return _batch(np.pad(batch.ids, padding), cell, per_token)


def _batch(ids, cell, per_token):
    return Batch(ids, cell, np.ones_like(cell), ids.flat[cell + 1], per_token)


def open_network(folder, precision="fp32", device=None):
    source = ModelSource(str(folder))
    bundle = source.bundle()
    setup = Setup(device or Device(), PRECISIONS[precision])
    return Network(bundle.architecture, source.weights(bundle, precision), setup)


def largest_errors(network, name, *, long=False):
    """In bits and in a vector's values, from transformers (tests/reference/make_causal.py)."""
    expected = json.loads(_REFERENCE.read_bytes())[name]
    layers, in_scores, in_vectors = tuple(range(LAYERS + 1)), [], []
    for batch in plain_batch(), tree_batch():
        found = network.run(
            lengthened(batch) if long else batch, Outputs(log_prob=True, layers=layers)
        )
        vectors = [found[f"layer_{n}"][N_READ - 1 :: N_READ, STORED_COLUMNS] for n in layers]
        in_scores.append((found["log_prob"] - expected["log_prob"]) / np.log(2))
        in_vectors.append(np.stack(vectors, axis=1) - expected["vectors"])
    return np.abs(in_scores).max(), np.abs(in_vectors).max()
