"""Write the column expected_corrected_bits of causal.tsv with plain transformers, in float64.

A token begins a word if its decoded text begins with a space, as Pythia's runs of spaces do.
Needs PyTorch. From the project's root: python -m tests.reference.make_boundaries
"""

import math
from functools import cache

import polars as pl
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.helpers import REFERENCE
from tests.support.revisions import REVISIONS


@cache
def load(name):
    tokenizer = AutoTokenizer.from_pretrained(name, revision=REVISIONS[name])
    model = AutoModelForCausalLM.from_pretrained(name, revision=REVISIONS[name]).double().eval()
    texts = (
        tokenizer.decode([i], clean_up_tokenization_spaces=False) for i in range(len(tokenizer))
    )
    return tokenizer, model, [i for i, text in enumerate(texts) if text.startswith(" ")]


@torch.no_grad()
def corrected_bits(row):
    tokenizer, model, spaced = load(row["model"])
    before = row["context"].partition("___")[0] if "___" in row["context"] else row["context"] + " "
    if before and not before.endswith(" "):
        return None
    ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(before + row["target"])])
    probs, count = model(ids[None]).logits[0].softmax(-1), int(row["expected_pieces"])
    word = probs[-count - 1 : -1].gather(1, ids[-count:, None]).prod()
    ends = probs[:, [*spaced, tokenizer.eos_token_id]].sum(1)
    divisor = ends[-count - 1] if before else 1 - probs[0, spaced].sum()
    return str(round(-math.log2(word * ends[-1] / divisor), 6))


if __name__ == "__main__":
    rows = pl.read_csv(file := REFERENCE / "causal.tsv", separator="\t", infer_schema=False)
    bits = pl.Series(list(map(corrected_bits, rows.rows(named=True))))
    rows.with_columns(expected_corrected_bits=bits).write_csv(file, separator="\t")
