"""Make choices.json and cprag.json with plain transformers, one masked pass at a time.

The first has sums over the tokens that two texts share. The second has the surprisal of each of
CPRAG-102's completions, and none of its text.

Needs PyTorch and ../shared/data/ettinger/CPRAG-102.tsv.
From the project's root: python -m tests.reference.make_choices
"""

import csv
import math
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from tests.reference.make import save
from tests.support.revisions import REVISIONS

NAME = "google/bert_uncased_L-2_H-128_A-2"
BASE = "google-bert/bert-base-uncased"
CPRAG = Path("../shared/data/ettinger/CPRAG-102.tsv")
COMPLETIONS = ["expected", "within_category", "between_category"]
PAIRS = [
    ("The hummingbird hovered by the feeder.", "The wasp hovered by the feeder."),
    ("Tall trees shade the old road.", "The old road has tall hedges, and no shade."),
    ("a dog and a dog ran", "a cat and a dog and a dog"),
]


@cache
def load(name):
    tokenizer = AutoTokenizer.from_pretrained(name, revision=REVISIONS[name])
    return tokenizer, AutoModelForMaskedLM.from_pretrained(name, revision=REVISIONS[name]).eval()


@torch.no_grad()
def masked_bits(name, ids, at, end):
    """Give the surprisal of the token at `at`, with the tokens from there up to `end` masked."""
    tokenizer, model = load(name)
    hidden = torch.tensor([[*ids[:at], *[tokenizer.mask_token_id] * (end - at), *ids[end:]]])
    return -model(hidden).logits[0, at].double().log_softmax(-1)[ids[at]].item() / math.log(2)


def shared(pair):
    tokenizer, _ = load(NAME)
    both = tokenizer(list(pair))["input_ids"]
    equal = [
        codes[1:] for codes in SequenceMatcher(None, *both).get_opcodes() if codes[0] == "equal"
    ]
    places = [[at for c in equal for at in range(c[side], c[side + 1])][1:-1] for side in (0, 2)]
    sums = [
        sum(masked_bits(NAME, ids, at, at + 1) for at in own)
        for ids, own in zip(both, places, strict=True)
    ]
    return {"a": pair[0], "b": pair[1], "n_shared": len(places[0]), "bits": sums}


def completion_bits(context, word):
    """Sum over the word's pieces, each masked together with the later ones."""
    tokenizer, _ = load(BASE)
    ids = tokenizer(f"{context} {word}.")["input_ids"]
    first, end = 1 + len(tokenizer.tokenize(context)), len(ids) - 2  # Before "." and [SEP].
    return sum(masked_bits(BASE, ids, at, end) for at in range(first, end))


def cprag():
    with CPRAG.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            context = f"{row['context_s1']} {row['context_s2']}"
            bits = [completion_bits(context, row[name]) for name in COMPLETIONS]
            yield {"item": int(row["item"]), "bits": bits}


if __name__ == "__main__":
    save("choices", {NAME: [shared(pair) for pair in PAIRS]})
    save("cprag", {BASE: list(cprag())})
