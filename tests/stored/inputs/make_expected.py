"""Print expected.json, from plain transformers. Run it in this folder, with PyTorch installed.

Usage: python make_expected.py BERT GPT2, the checkpoints of the two bundles. They are those of
`write_checkpoint`, with HIDDEN, WIDE and LAYERS set to 32, 64 and 2.
"""

import csv
import json
import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

torch.set_grad_enabled(False)
bert = AutoModelForMaskedLM.from_pretrained(sys.argv[1])
gpt2 = AutoModelForCausalLM.from_pretrained(sys.argv[2])
wordpiece, bpe = map(AutoTokenizer.from_pretrained, sys.argv[1:])
rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))


def bits(model, ids):
    return -model(torch.tensor([ids])).logits[0].double().log_softmax(-1) / math.log(2)


def masked(row):
    """Each word of a text is one token, and the target is the last."""
    ids, cloze = wordpiece.encode(row["text"]), row["context"].replace("___", "[MASK]")
    mask, blank = wordpiece.mask_token_id, len(ids) - 2
    at_blank = bits(bert, wordpiece.encode(cloze))[blank].tolist()
    by_token = dict(
        zip(wordpiece.convert_ids_to_tokens(range(len(at_blank))), at_blank, strict=True)
    )
    each = [bits(bert, [*ids[:i], mask, *ids[i + 1 :]])[i, ids[i]] for i in range(1, blank + 1)]
    layers = bert(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return {
        "target": by_token[row["target"]],
        "blank": {token: value for token, value in by_token.items() if token.isalpha()},
        "text": sum(each).item(),
        "vector": layers[-1][0, blank].tolist(),
    }


def tokens_and_words(text):
    encoding = bpe(text)
    ids = encoding.input_ids
    tokens = bits(gpt2, [bpe.bos_token_id, *ids])[range(len(ids)), ids].tolist()
    words = [0.0] * len(text.split())
    for word, value in zip(encoding.word_ids(), tokens, strict=True):
        words[word] += value
    return tokens, words


def causal(row):
    tokens, words = tokens_and_words(row["text"])
    other = tokens_and_words(row["context"].replace("___ .", row["other"]))[1][-1]
    return {"target": words[-1], "other": other, "tokens": tokens, "words": words}


exact = json.dumps({"bert": list(map(masked, rows)), "gpt2": list(map(causal, rows))})
print(json.dumps(json.loads(exact, parse_float=lambda text: round(float(text), 5))))
