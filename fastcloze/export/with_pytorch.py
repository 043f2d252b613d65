"""What the two routes that need PyTorch share: loading a model, and comparing ours with it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from fastcloze.errors import FastclozeError, first_line
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.models.architectures.base import Sizes
from fastcloze.models.batch import Batch, Results
from fastcloze.runtime.backends import pytorch_model
from fastcloze.runtime.self_check.probes import LONG_SENTENCE, probe

CHECKED_LENGTHS = 6, 16, 41, 131
_TOLERANCE_BITS, _TOLERANCE_OF_VECTORS = 0.005, 0.001


class MismatchError(FastclozeError):
    """A route cannot give this model's numbers."""


@contextmanager
def explained(checkpoint: Checkpoint, failure: str) -> Iterator[None]:
    """`failure` follows the model's name."""
    try:
        with pytorch_model.quiet():
            yield
    except FastclozeError:
        raise
    except Exception as error:
        raise MismatchError(
            f"{checkpoint.name} ({checkpoint.stated_config['model_type']!r}) {failure}: "
            f"{type(error).__name__}: {first_line(error)}.",
            "Use another model.",
        ) from error


def count_weights(checkpoint: Checkpoint) -> int:
    """Build the model without any memory for its weights, and so without downloading them."""
    with explained(checkpoint, "cannot be built by transformers"), torch.device("meta"):
        own_code = checkpoint.trust_remote_code
        config = pytorch_model.config_of(checkpoint.tokenizer_folder, own_code)
        loader = pytorch_model.loader_of(config, checkpoint.objective)
        model = loader.from_config(config, trust_remote_code=own_code)
    return sum(weight.numel() for weight in model.parameters())


def load(checkpoint: Checkpoint, *, is_eager: bool = False) -> Any:
    how = checkpoint.objective, checkpoint.trust_remote_code
    model, account = pytorch_model.load(checkpoint.whole_folder(), *how, is_eager=is_eager)
    if missing := sorted(account["missing_keys"]):
        raise FastclozeError(
            f"{checkpoint.name} has no trained {checkpoint.objective}-LM head, or lacks other "
            f"weights ({missing[0]}), so its predictions would be random.",
            f"Use one saved from {pytorch_model.loader_of(model.config, how[0]).__name__}.",
        )
    checkpoint.left_over = list(account["unexpected_keys"])
    checkpoint.loaded = {*model.state_dict(), *model.base_model.state_dict()}
    return model


def sample_tokens(tokenizer: Tokenizer) -> np.ndarray:
    return np.array(tokenizer.encode(LONG_SENTENCE * 10).ids, np.int32)


def _run(model: Any, ids: np.ndarray) -> Any:
    return pytorch_model.run_plainly(model, torch.tensor(ids).long(), output_hidden_states=True)


def _probe(tokens: np.ndarray, length: int, mask: int | None) -> Batch:
    if mask is not None:
        return probe(tokens, length, mask)
    ids = np.stack([np.resize(tokens, length), np.resize(tokens[1:], length)])
    token_index = np.array([0, length // 2, 2 * length - 2])
    return Batch(ids, token_index, np.ones_like(token_index), ids.flat[token_index + 1])


def require_causal(name: str, model: Any, tokens: np.ndarray, sizes: Sizes) -> None:
    """Check that what follows a token, be it other tokens or nothing, leaves its scores alone."""
    ids = _probe(tokens, min(CHECKED_LENGTHS[1], sizes.max_tokens), None).ids
    half = ids.shape[1] // 2
    ids[1, :half] = ids[0, :half]
    whole, cut = (
        _run(model, some).logits[:, :half].log_softmax(-1) for some in (ids, ids[:, :half])
    )
    if not (error_bits := float((whole - cut).abs().max()) / math.log(2)) <= _TOLERANCE_BITS:
        raise FastclozeError(
            f"{name} is not causal, though its config says so: later tokens move a token's scores "
            f"by {error_bits:.2g} bits. A model that sees its target gives no surprisal."
        )


def measure(
    model: Any, tokens: np.ndarray, mask: int | None, stated_limit: int, most_tokens: int
) -> Sizes:
    """Find the sizes from what the model does, since configs name them in many ways.

    A model whose hidden states are not one vector of one size for each token has no layers.
    """
    output, config = _run(model, _probe(tokens, 8, mask).ids), model.config.get_text_config()
    states = output.hidden_states or [output.logits[..., :1]]
    hidden = states[-1].shape[-1]
    has_layers = {tuple(state.shape) for state in states} == {(2, 8, hidden)}
    # RoBERTa's kin count positions from just above the padding id.
    tables = (m for name, m in model.named_modules() if name.endswith(".position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    n_heads, wide = (
        getattr(config, key, None) for key in ("num_attention_heads", "intermediate_size")
    )
    return Sizes(
        n_layers=len(states) - 1 if has_layers else 0,
        hidden=hidden,
        n_heads=n_heads if isinstance(n_heads, int) else 1,
        intermediate=wide if isinstance(wide, int) and wide else 4 * hidden,
        vocabulary=output.logits.shape[-1],
        max_tokens=min(stated_limit - (0 if padding is None else padding + 1), most_tokens),
    )


def compare(
    name: str,
    model: Any,
    run: Callable[[Batch], Results],
    tokens: np.ndarray,
    mask: int | None,
    lengths: set[int],
) -> float:
    """Return the largest error of `run` in bits, or raise a MismatchError.

    The longest comes first. BigBird, for one, changes its attention for good on a short row.
    """
    largest = 0.0
    for length in sorted(lengths, reverse=True):
        batch = _probe(tokens, length, mask)
        batch = replace(batch, width=np.ones_like(batch.width))
        if length > CHECKED_LENGTHS[-1]:
            batch = batch.slice(0, 1 if mask is not None else 2)
        found, output = run(batch), _run(model, batch.ids)
        log_probs = output.logits.flatten(0, 1)[batch.token_index].double().log_softmax(-1).numpy()
        expected = [log_probs[np.arange(len(batch)), batch.target], log_probs.max(axis=1)]
        ours = [found["log_prob"], found["top_log_probs"][:, 0]]
        error_bits, error = float(np.abs(np.subtract(ours, expected)).max()) / math.log(2), 0.0
        for layer, state in enumerate(output.hidden_states if "layer_0" in found else ()):
            right = state.flatten(0, 1)[batch.token_index].numpy()
            gaps = np.linalg.norm(found[f"layer_{layer}"] - right, axis=1)
            error = np.max([error, *gaps / (np.linalg.norm(right, axis=1) + 1e-6)])
        if not (error_bits <= _TOLERANCE_BITS and error <= _TOLERANCE_OF_VECTORS):
            raise MismatchError(
                f"The export of {name} does not match PyTorch at {length} tokens: scores differ "
                f"by {error_bits:.2g} bits and vectors by {error:.2%}.",
                "Use another model.",
            )
        largest = max(largest, error_bits)
    return largest
