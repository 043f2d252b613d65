"""Temperatures and Rényi entropies against plain transformers, from each of the CPU's heads."""

import numpy as np
import pytest
from scipy.special import log_softmax

from fastcloze import Engine
from tests.support.helpers import CPU_DEFAULT
from tests.support.plain import Plain

TEMPERATURES, ORDERS = [0.5, 1, 2.5, 100], [0.01, 0.5, 0.99, 1, 2, 100]
OPTIONS = {"temperature": TEMPERATURES, "renyi": ORDERS}


def renyi_bits(logits, order):
    log_probs = log_softmax(np.asarray(logits, float))
    if order == 1:
        return -(np.exp(log_probs) * log_probs).sum() / np.log(2)
    return np.logaddexp.reduce(order * log_probs) / (1 - order) / np.log(2)


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 0.001), (CPU_DEFAULT, 0.02)])
@pytest.mark.parametrize("kind", ["gpt2", "granite"])
def test_a_causal_model(checkpoint, kind, precision, limit):
    engine, plain = (
        Engine(checkpoint(kind), device="cpu", precision=precision),
        Plain(checkpoint(kind)),
    )
    text, close = "she saw a hummingbird", {"abs": limit}
    ids, n_last = plain.ids(text), len(plain.ids(" hummingbird"))
    logits = plain.output([0, *ids]).logits[0, :-1].numpy()
    tokens = engine.words([text], per_token=True, **OPTIONS)
    whole = engine.words([text], per_text=True, temperature=TEMPERATURES)
    word = engine.words([text], **OPTIONS)[-1]
    target = engine.score({"context": "she saw a", "target": "hummingbird"}, **OPTIONS)
    for temperature in TEMPERATURES:
        name, bits = f"surprisal_bits_temperature_{temperature}", plain.bits([0], ids, temperature)
        assert tokens[name].to_list() == pytest.approx(bits, **close)
        assert whole[name][0] == pytest.approx(bits.sum(), **close)
        assert [word[name][0], target[name][0]] == pytest.approx(
            [bits[-n_last:].sum()] * 2, **close
        )
    for order in ORDERS:
        name, bits = f"renyi_bits_{order}", [renyi_bits(row, order) for row in logits]
        assert tokens[name].to_list() == pytest.approx(bits, **close)
        assert [word[name][0], target[name][0]] == pytest.approx([bits[-n_last]] * 2, **close)


def test_a_masked_model_sums_the_same_pieces_and_describes_one_mask(tiny, tiny_model):
    def logits(text, at):
        return plain.output(plain.tokenizer.encode(text)).logits[0, at].numpy()

    plain = Plain(tiny_model, is_masked=True)
    found = tiny.score({"context": "a ___ ran .", "target": "hummingbird"}, **OPTIONS)
    passes = logits("a [MASK] [MASK] ran .", 2), logits("a humming [MASK] ran .", 3)
    for temperature in TEMPERATURES:
        pieces = zip(passes, plain.ids("hummingbird"), strict=True)
        bits = -sum(log_softmax(row / temperature)[piece] for row, piece in pieces) / np.log(2)
        assert found[f"surprisal_bits_temperature_{temperature}"][0] == pytest.approx(
            bits, abs=0.001
        )
    alone = tiny.score({"context": ["a ___ ran ."]}, target=False, renyi=ORDERS)
    for order in ORDERS:
        name, bits = f"renyi_bits_{order}", renyi_bits(logits("a [MASK] ran .", 2), order)
        assert [found[name][0], alone[name][0]] == pytest.approx([bits, bits], abs=0.001)
