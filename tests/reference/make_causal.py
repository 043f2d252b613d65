"""Write causal_networks.json with plain transformers, in fp32, one sequence at a time.

Run it where PyTorch is installed: python -m tests.reference.make_causal
"""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.causal_variants import (
    LONG_TEXT,
    N_READ,
    NEO,
    SEQUENCES,
    STORED_COLUMNS,
    TARGETS,
    VARIANTS,
    write_variant,
)
from tests.support.revisions import REVISIONS


@torch.no_grad()
def reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    log_probs, vectors, before_projection = [], [], []
    if projection := dict(model.named_modules()).get("model.decoder.project_out"):
        projection.register_forward_pre_hook(lambda _, inputs: before_projection.append(inputs[0]))
    for ids in map(torch.tensor, SEQUENCES):
        output = model(ids[None], output_hidden_states=True)
        following = output.logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        log_probs.append(following[-N_READ:, 0])
        states = list(output.hidden_states)
        if states[-1].shape != states[0].shape:  # OPT-350M's, which is taken before its projection.
            states[-1] = before_projection[-1]
        vectors.append(torch.stack(states)[:, 0, -2, STORED_COLUMNS])
    found = {"log_prob": torch.cat(log_probs), "vectors": torch.stack(vectors)}
    return {name: values.double().round(decimals=5).tolist() for name, values in found.items()}


@torch.no_grad()
def real_reference():
    """The bits of each token of a text that is longer than GPT-Neo's window."""
    options = {"revision": REVISIONS[NEO]}
    model = AutoModelForCausalLM.from_pretrained(NEO, **options).double().eval()
    tokenizer = AutoTokenizer.from_pretrained(NEO, **options)

    def bits(text):
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text)])
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[
            :, 0
        ] / -math.log(2)

    tokens = bits(LONG_TEXT)
    targets = [bits(f"{LONG_TEXT} {target}")[len(tokens) :].sum().item() for target in TARGETS]
    return {"tokens": tokens.round(decimals=5).tolist(), "targets": targets}


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        found = {name: reference(write_variant(Path(scratch, name), name)) for name in VARIANTS}
    found[NEO] = real_reference()
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in found.items())
    Path(__file__).with_name("causal_networks.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
