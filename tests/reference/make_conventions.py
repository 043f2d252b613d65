"""Make conventions.json: GPT-2's scores under each convention of docs/methods.md, by plain loops.

Needs PyTorch. From the project's root: python -m tests.reference.make_conventions
"""

import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.reference.make import save
from tests.support.revisions import REVISIONS

NAME = "openai-community/gpt2"
TEXT = (
    "We watched a hummingbird at the feeder, and then the neighbour's kaleidoscope arrived by post "
    "in a very large box that nobody could lift alone."
)
WINDOW = 16

tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISIONS.get(NAME))
model = AutoModelForCausalLM.from_pretrained(NAME, revision=REVISIONS.get(NAME)).eval()
encoded = tokenizer(TEXT)


@torch.no_grad()
def token_bits(lead, window, stride):
    """Each token is scored in the first window that holds it."""
    ids, bits, start = encoded["input_ids"], [], 0
    while len(bits) < len(ids):
        sequence = lead + ids[start : start + window - len(lead)]
        log_probs = model(torch.tensor([sequence])).logits[0].double().log_softmax(-1)
        for at in range(len(lead) + len(bits) - start, len(sequence)):
            bits.append(-log_probs[at - 1, sequence[at]].item() / math.log(2) if at else None)
        start += stride
    return bits


@torch.no_grad()
def vector(word):
    first, last = (encoded.char_to_token(TEXT.index(word) + at) for at in (0, len(word) - 1))
    ids = torch.tensor([[tokenizer.bos_token_id, *encoded["input_ids"]]])
    state = model(ids, output_hidden_states=True).hidden_states[6][0, first + 1 : last + 2]
    return state.mean(0)[:8].tolist()


if __name__ == "__main__":
    start = [tokenizer.bos_token_id]
    settings = [(True, 1024, 512), (False, 1024, 512), (True, WINDOW, 8), (False, WINDOW, 13)]
    tokens = [
        {
            "bos": bos,
            "window": window,
            "stride": stride,
            "bits": token_bits(start * bos, window, stride),
        }
        for bos, window, stride in settings
    ]
    vectors = [{"word": word, "start_of_layer_6": vector(word)} for word in ("hummingbird", "box")]
    save("conventions", {"text": [TEXT], "tokens": tokens, "vectors": vectors})
