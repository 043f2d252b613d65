"""Write odd_causal.json. It needs PyTorch and transformers 5."""

import json
import math
import re
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from tests.support import odd_causal as odd
from tests.support.checkpoints import write_checkpoint

LINE_BREAKS = ["\nthe", "the\n", "\n", "\tthe"]


def load(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    return tokenizer, encode, lambda ids: model(torch.tensor([ids])).logits[0].double().softmax(-1)


def bits(folder, start, context, continuation):
    tokenizer, encode, run = load(folder)
    lead = [tokenizer.token_to_id(start)] if start else []
    before, ids = lead + encode(context), lead + encode(context + continuation)
    p = run(ids)
    return -sum(math.log2(p[at - 1, ids[at]]) for at in range(len(before), len(ids)))


def corrected_bits(folder):
    """A word's tokens include all of the spaces before it."""
    tokenizer, encode, run = load(folder)
    size = run([0]).shape[1]
    spaced = torch.tensor([tokenizer.decode([i]).startswith(" ") for i in range(size)])
    ends, ids, found = spaced | (torch.arange(size) == 1), [0], []
    for word in re.findall(r" *[^ ]+", odd.SPACED_TEXT):
        first, ids = len(ids), ids + encode(word)
        p = run(ids)
        plain = math.prod(p[at - 1, ids[at]] for at in range(first, len(ids)))
        before = p[first - 1, ends if word[0] == " " else ~spaced].sum()
        found.append(-math.log2(plain * p[-1, ends].sum() / before))
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        scratch, row, end = Path(name), (odd.CONTEXT, f" {odd.TARGET}"), "<|endoftext|>"
        plain = write_checkpoint(scratch / "plain", "llama")
        found = {
            "starts": {
                case: bits(odd.write_odd(scratch / case, *layout), start, *row)
                for case, (*layout, start) in odd.STARTS.items()
            },
            "spaces": corrected_bits(odd.write_with_runs_of_spaces(scratch / "spaces")),
            "two_starts": bits(
                odd.write_with_two_starts(scratch / "two"), "<go>", f"<s>{row[0]}", row[1]
            ),
            "yarn": bits(odd.write_yarn(scratch / "yarn"), end, *row),
            "plain": bits(plain, end, *row),
            "line_breaks": {text: bits(plain, end, "a dog.", text) for text in LINE_BREAKS},
        }
    Path(__file__).with_name("odd_causal.json").write_text(json.dumps(found, indent=1) + "\n")
