"""Plain transformers, one sequence at a time, for the tests that have PyTorch."""

import math

import torch
import transformers

from tests.support.checkpoints import CAUSAL_VOCABULARY, write_causal_tokenizer

_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "vocab_size": len(CAUSAL_VOCABULARY)}
_SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
_ATTENTION |= {"max_position_embeddings": 64}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [4.0] * 4}
_GEMMA = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 12, "num_hidden_layers": 4}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_GEMMA |= {"vocab_size_per_layer_input": len(CAUSAL_VOCABULARY), "hidden_size_per_layer_input": 8}
_GEMMA |= {"final_logit_softcapping": 5.0, "pad_token_id": 1}
SLOW_KINDS = {
    "mamba": _SIZES | {"state_size": 4},
    "rwkv": _SIZES | {"context_length": 64, "rescale_every": 2},
    "olmoe": _SIZES | _ATTENTION | {"num_experts": 4, "num_experts_per_tok": 2},
    "phi3": _SIZES
    | _ATTENTION
    | {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
    | {"rope_scaling": _LONG_ROPE},
    "gemma4": {"text_config": _SIZES | _ATTENTION | _GEMMA},
}


@torch.no_grad()
def write_slow_model(folder, kind):
    """Its weights are large enough that a wrong step shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SLOW_KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.15
    model.save_pretrained(folder)
    write_causal_tokenizer(folder)
    return folder


class Plain:
    def __init__(self, name, *, is_masked=False, revision=None):
        loader = (
            transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
        )
        self.model = loader.from_pretrained(name, revision=revision, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    @torch.no_grad()
    def output(self, ids):
        return self.model(torch.tensor([ids]), output_hidden_states=True)

    def bits(self, before, scored, temperature=1):
        """Return the surprisal of each of the `scored` ids after those `before`."""
        logits = self.output(before + scored).logits[0, len(before) - 1 : -1].double()
        log_probs = (logits / temperature).log_softmax(-1)[range(len(scored)), scored]
        return (log_probs / -math.log(2)).numpy()

    def windowed_bits(self, before, scored, window, stride):
        """Score each token in the first window that holds it. Every window begins with `before`."""
        found = []
        for start in range(0, len(scored), stride):
            bits = self.bits(before, scored[start : start + window - len(before)])
            found += list(bits[len(found) - start :])
        return found

    def next_probs(self, before):
        return self.output(before).logits[0, -1].double().softmax(-1).numpy()
