"""Small causal checkpoints whose start token or word boundaries are easy to get wrong.

Each is laid out as one in a public bug report. tests/reference/make_odd_causal.py scores them.
"""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.checkpoints import CAUSAL_VOCABULARY, write_checkpoint

CONTEXT, TARGET = "the old ferry left the", "quay"
SPACED_TEXT = "the ferry left.  it was   calm."
_MERGES = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
_ORDINARY = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
_A_WORD = len(_ORDINARY) - 1  # An id that is an ordinary piece, whichever special tokens there are.
_QWEN = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
_PIECE = {"learned": [("<", "s"), ("<s", ">")]}  # Merges that make <s> an ordinary piece.

# The special tokens, the tokenizer's settings, the config's start and end, and the right start.
STARTS = {
    "a word in the config": (["<s>", "<pad>", "</s>"], {}, _A_WORD, _A_WORD, "<s>"),
    "a word in the tokenizer": (["<s>", "</s>"], {"bos_token": "Ġz"}, None, 1, "<s>"),
    "padding in the config": (["<|endoftext|>", "<pad>"], {}, 1, 0, "<|endoftext|>"),
    "named padding": (["<go>", "<nothing>"], {"pad_token": "<nothing>"}, 1, 0, "<go>"),
    "a word in capitals": (["<|endoftext|>", "BOS"], {"bos_token": "BOS"}, None, 0, "BOS"),
    "unknown in the config": (["<unk>", "<s>", "</s>"], {}, 0, 2, "<s>"),
    "the end in the config": (["<s>", "</s>"], {}, 1, None, "<s>"),
    "only in the template": (["<go>", "<pad>", "</s>"], {"template": "<go>"}, 1, 2, "<go>"),
    "against the template": (
        ["<s>", "</s>"],
        {"template": "</s>", "bos_token": "<s>"},
        0,
        1,
        "</s>",
    ),
    "qwen saved again": (["<|endoftext|>", "<|im_end|>"], _QWEN, None, 1, "<|endoftext|>"),
    "qwen with a piece": (["<|endoftext|>", "<|im_end|>"], _QWEN | _PIECE, 0, 1, "<|endoftext|>"),
    "qwen saved again with a piece": (
        ["<|endoftext|>", "<|im_end|>"],
        _QWEN | _PIECE,
        None,
        1,
        "<|endoftext|>",
    ),
    "a piece and the config": (["<go>", "<stop>"], {"reserved": "<s>"}, 0, 1, "<go>"),
    "a piece and an end": (["<stop>"], _PIECE, None, 0, "<stop>"),
    "reserved but not declared": (["</s>"], {"reserved": "<s>"}, None, 0, "<s>"),
    "none": (["<pad>"], {"pad_token": "<pad>"}, _A_WORD, _A_WORD, None),
}


def write_odd(folder, special, settings, bos_id, eos_id, *, added=(), kind="llama", **config):
    write_checkpoint(folder, kind, bos_token_id=bos_id, eos_token_id=eos_id, **config)
    settings = dict(settings, tokenizer_class="PreTrainedTokenizerFast")
    learned, reserved = settings.pop("learned", []), settings.pop("reserved", "").split()
    tokens = [*special, *_ORDINARY, *map("".join, learned), *reserved]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    assert len(vocabulary) + len(added) <= len(CAUSAL_VOCABULARY)
    tokenizer = Tokenizer(models.BPE(vocabulary, _MERGES + learned))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(list(added))
    if first := settings.pop("template", None):
        marks = [(token, vocabulary[token]) for token in first.split()]
        tokenizer.post_processor = processors.TemplateProcessing(f"{first} $A", None, marks)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_with_runs_of_spaces(folder):
    """As in Pythia, runs of spaces are added tokens, which are spelled with real spaces."""
    roles = {"bos_token": "<s>", "eos_token": "</s>"}
    return write_odd(folder, ["<s>", "</s>"], roles, 0, 1, added=["   ", "  "])


def write_with_two_starts(folder):
    return write_odd(folder, ["<go>", "<s>", "</s>"], {"template": "<go> <s>"}, 1, 2)


def write_yarn(folder):
    """The trained length stands at the top of the config, and not among the rotary settings."""
    scaling = {"rope_scaling": {"type": "yarn", "factor": 8.0}}
    return write_checkpoint(folder, "llama", original_max_position_embeddings=16, **scaling)
