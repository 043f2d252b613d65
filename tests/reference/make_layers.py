"""Write layers.json with plain transformers, in fp32, one pass at a time.

Run it where PyTorch is installed: python -m tests.reference.make_layers
"""

import json
import math
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tests.support import layers as given
from tests.support.checkpoints import CAUSAL_KINDS, write_checkpoint
from tests.support.revisions import REVISIONS

FINAL_NORMS = ["transformer.ln_f", "gpt_neox.final_layer_norm", "model.norm", "model.final_norm"]
FINAL_NORMS += ["model.decoder.final_layer_norm"]


class Reference:
    def __init__(self, name, is_causal):
        self.is_causal, options = is_causal, {"revision": REVISIONS.get(name, "main")}
        kind = AutoModelForCausalLM if is_causal else AutoModelForMaskedLM
        self.model = kind.from_pretrained(name, attn_implementation="eager", **options).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(name, **options)
        self.modules = dict(self.model.named_modules())
        self.norm = next((self.modules[n] for n in FINAL_NORMS if n in self.modules), lambda x: x)
        self.states = cache(self._states)

    def _states(self, ids):
        """Give [layers, tokens, hidden]. The top layer is the one that the head reads."""
        body = self.modules.get("model", self.model.base_model)
        output = body(torch.tensor([ids]), output_hidden_states=True)
        return torch.cat([*output.hidden_states[:-1], output.last_hidden_state])

    def head(self, x):
        modules, config = self.modules, self.model.config
        if self.is_causal:
            logits = self.model.get_output_embeddings()(x) / getattr(config, "logits_scaling", 1)
            cap = getattr(config, "final_logit_softcapping", None)
            return cap * torch.tanh(logits / cap) if cap else logits
        if "vocab_transform" in modules:
            x = modules["vocab_layer_norm"](self.model.activation(modules["vocab_transform"](x)))
            return modules["vocab_projector"](x)
        if "decoder" in modules:
            return modules["decoder"](modules["head"](x))
        return modules.get("cls", modules.get("lm_head"))(x)

    def lens(self, ids, at, target):
        rows = self.states(tuple(ids))[:, at]
        rows = torch.cat([self.norm(rows[:-1]), rows[-1:]])
        return self.head(rows).log_softmax(-1)[:, target] / -math.log(2)

    def tokens(self, words, index):
        """Give a text's tokens, and the range of those of one word."""
        parts = words, words[:index], words[: index + 1]
        ids, before, through = (
            self.tokenizer.encode(" ".join(part), add_special_tokens=False) for part in parts
        )
        return ids, len(before), len(through)

    def word(self, words, index, window=None):
        """Give a word's surprisal at each layer, and its tokens' vectors: [tokens, layers,
        hidden]."""
        ids, first, end = self.tokens(words, index)
        bits, vectors = 0, []
        if self.is_causal:
            for at in range(first, end):
                start = 0
                while window and at >= start + window - 1:
                    start += given.STRIDE
                seen = [self.model.config.bos_token_id, *ids[start : at + 1]]
                bits += self.lens(seen, -2, ids[at])
                vectors.append(self.states(tuple(seen))[:, -1])
            return bits, torch.stack(vectors)
        config = self.model.config
        room = config.max_position_embeddings - 2 * ("roberta" in self.modules) - 2 - (end - first)
        left = min(first, max(room // 2, room - (len(ids) - end)))
        kept = ids[first - left : end + room - left]
        seen = [self.tokenizer.cls_token_id, *kept, self.tokenizer.sep_token_id]
        first, end = left + 1, left + 1 + end - first
        for at in range(first, end):
            masked = seen[:at] + [self.tokenizer.mask_token_id] * (end - at) + seen[end:]
            bits += self.lens(masked, at, seen[at])
        return bits, self.states(tuple(seen))[:, first:end].transpose(0, 1)

    def record(self):
        short, long, n = given.SHORT.split(), given.LONG.split(), given.N_CONTEXT_WORDS
        window = given.WINDOW if self.is_causal else None
        cases = {"short": [self.word(short, index) for index in range(len(short))]}
        cases["long"] = [self.word(long, index, window) for index in given.LONG_WORDS]
        found = {
            name: [
                {"lens": rounded(bits), "tokens": rounded(vectors[:, :, given.STORED_COLUMNS])}
                for bits, vectors in words
            ]
            for name, words in cases.items()
        }
        cut = ((short[max(i - n, 0) : i + n + 1], min(i, n)) for i in range(len(short)))
        return found | {"limited": [rounded(self.word(*each)[0][-1]) for each in cut]}


def rounded(values):
    return values.double().round(decimals=4).tolist()


if __name__ == "__main__":
    lines = []
    with TemporaryDirectory() as scratch, torch.no_grad():
        for name in given.MODELS:
            model = name if "/" in name else str(write_checkpoint(Path(scratch, name), name))
            record = Reference(model, name in [*CAUSAL_KINDS, given.GPT2]).record()
            lines.append(f"{json.dumps(name)}: {json.dumps(record, separators=(',', ':'))}")
    Path(__file__).with_name("layers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
