"""Small seeded checkpoints in transformers' own layout. They need no download and no PyTorch."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

KINDS = ["bert", "roberta", "xlm-roberta", "distilbert", "camembert", "modernbert"]
CAUSAL_KINDS = ["gpt2", "gpt_neox", "llama", "qwen2", "mistral", "qwen3", "gemma2", "gemma3_text"]
CAUSAL_KINDS += ["olmo2", "opt", "gpt_neo", "olmo3", "smollm3", "granite"]
WINDOW = 12  # Far less than the test sequences, and than the places between a tree's branches.
HIDDEN, WIDE, LAYERS, POSITIONS = 128, 256, 3, 66

_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_WORDS = "the a she he we and of in on saw dog cat key keys door with her opened ran bird humming"
_MARKS = string.ascii_lowercase + string.digits + ".,!?'\"-()<>[]/"
VOCABULARY = list(
    dict.fromkeys([*_SPECIAL, *_WORDS.split(), *_MARKS, *(f"##{m}" for m in _MARKS), "##bird"])
)

CAUSAL_POSITIONS, END_OF_TEXT = 64, "<|endoftext|>"
# Each word is one token after a space, and so is each of its beginnings. Ġ stands for the space.
_MERGES = list(
    dict.fromkeys((f"Ġ{word[:n]}", word[n]) for word in _WORDS.split() for n in range(len(word)))
)
_MERGES += [("t", "h"), ("th", "e"), ("b", "i"), ("bi", "r"), ("bir", "d")]
CAUSAL_VOCABULARY = [END_OF_TEXT, *sorted(pre_tokenizers.ByteLevel.alphabet())]
CAUSAL_VOCABULARY += map("".join, _MERGES)
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_checkpoint(folder, kind="bert", *, edit=None, seed=0, **settings):
    """`edit` may change the tensors before they are saved, and `settings` go into the config."""
    folder.mkdir(parents=True)
    config, shapes = _LAYOUTS[kind](kind)
    if kind in CAUSAL_KINDS:
        config |= {"model_type": kind, "vocab_size": len(CAUSAL_VOCABULARY)}
        config |= {"bos_token_id": 0, "eos_token_id": 0}
    else:
        config |= {"model_type": kind, "vocab_size": len(VOCABULARY), "pad_token_id": 1}
        config = {"max_position_embeddings": POSITIONS} | config
    random = np.random.RandomState(seed)  # Its stream is frozen, so stored references stay true.
    tensors = {name: _random_tensor(random, name, shape) for name, shape in shapes.items()}
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | settings))
    if kind in CAUSAL_KINDS:
        write_causal_tokenizer(folder, kind)
    else:
        write_tokenizer(folder)
    return folder


def long_context(length, at):
    """`length` tokens with the start and end, and a blank that is the `at`th word."""
    words = list(np.random.RandomState(length).choice(_WORDS.split()[:12], length - 2))
    return " ".join([*words[:at], "___", *words[at + 1 :]])


def _random_tensor(random, name, shape):
    values = random.standard_normal(shape)
    if len(shape) == 2:
        values *= 0.2 if "embeddings" in name else 1.2 / np.sqrt(shape[1])
    else:
        values = 0.2 * values + name.endswith("weight")
    return values.astype(np.float32)


def _linear(name, n_in, n_out):
    return {f"{name}.weight": (n_out, n_in), f"{name}.bias": (n_out,)}


def _norm(name, width=None):
    width = width or HIDDEN
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def _embeddings(prefix, width=None):
    width = width or HIDDEN
    return {
        f"{prefix}.embeddings.word_embeddings.weight": (len(VOCABULARY), width),
        f"{prefix}.embeddings.position_embeddings.weight": (POSITIONS, width),
    } | _norm(f"{prefix}.embeddings.LayerNorm", width)


def _bert(kind):
    prefix = "bert" if kind == "bert" else "roberta"
    shapes = _embeddings(prefix)
    shapes[f"{prefix}.embeddings.token_type_embeddings.weight"] = (2, HIDDEN)
    for layer in range(LAYERS):
        at = f"{prefix}.encoder.layer.{layer}"
        for name in "self.query", "self.key", "self.value", "output.dense":
            shapes |= _linear(f"{at}.attention.{name}", HIDDEN, HIDDEN)
        shapes |= _linear(f"{at}.intermediate.dense", HIDDEN, WIDE)
        shapes |= _linear(f"{at}.output.dense", WIDE, HIDDEN)
        shapes |= _norm(f"{at}.attention.output.LayerNorm") | _norm(f"{at}.output.LayerNorm")
    if kind == "bert":
        shapes |= _linear("cls.predictions.transform.dense", HIDDEN, HIDDEN)
        shapes |= _norm("cls.predictions.transform.LayerNorm")
        shapes["cls.predictions.bias"] = (len(VOCABULARY),)
    else:
        shapes |= _linear("lm_head.dense", HIDDEN, HIDDEN) | _norm("lm_head.layer_norm")
        shapes["lm_head.bias"] = (len(VOCABULARY),)
    config = {"hidden_size": HIDDEN, "intermediate_size": WIDE, "num_hidden_layers": LAYERS}
    # An epsilon large enough that ignoring it would show.
    return config | {"num_attention_heads": 2, "layer_norm_eps": 1e-3}, shapes


def _distilbert(kind):
    shapes = _embeddings("distilbert")
    for layer in range(LAYERS):
        at = f"distilbert.transformer.layer.{layer}"
        for name in "q_lin", "k_lin", "v_lin", "out_lin":
            shapes |= _linear(f"{at}.attention.{name}", HIDDEN, HIDDEN)
        shapes |= _linear(f"{at}.ffn.lin1", HIDDEN, WIDE) | _linear(f"{at}.ffn.lin2", WIDE, HIDDEN)
        shapes |= _norm(f"{at}.sa_layer_norm") | _norm(f"{at}.output_layer_norm")
    shapes |= _linear("vocab_transform", HIDDEN, HIDDEN) | _norm("vocab_layer_norm")
    shapes["vocab_projector.bias"] = (len(VOCABULARY),)
    return {"dim": HIDDEN, "hidden_dim": WIDE, "n_layers": LAYERS, "n_heads": 2}, shapes


def _modernbert(kind):
    shapes = {"model.embeddings.tok_embeddings.weight": (len(VOCABULARY), HIDDEN)}
    norms = ["model.embeddings.norm", "model.final_norm", "head.norm"]
    for layer in range(LAYERS):
        at = f"model.layers.{layer}"
        norms += [f"{at}.mlp_norm", *[f"{at}.attn_norm"] * (layer > 0)]
        shapes[f"{at}.attn.Wqkv.weight"] = 3 * HIDDEN, HIDDEN
        shapes[f"{at}.attn.Wo.weight"] = HIDDEN, HIDDEN
        shapes[f"{at}.mlp.Wi.weight"] = 2 * WIDE, HIDDEN
        shapes[f"{at}.mlp.Wo.weight"] = HIDDEN, WIDE
    shapes |= {f"{name}.weight": (HIDDEN,) for name in norms}
    shapes |= {"head.dense.weight": (HIDDEN, HIDDEN), "decoder.bias": (len(VOCABULARY),)}
    config = {"hidden_size": HIDDEN, "intermediate_size": WIDE, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": 2, "norm_eps": 1e-3, "local_attention": 22}
    config |= {
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 900.0,
        "local_rope_theta": 40.0,
    }
    return config | {f"{role}_token_id": 0 for role in ("bos", "eos", "cls", "sep")}, shapes


def _gpt2(kind):
    shapes = {"transformer.wte.weight": (len(CAUSAL_VOCABULARY), HIDDEN)}
    shapes["transformer.wpe.weight"] = CAUSAL_POSITIONS, HIDDEN
    sizes = {"attn.c_attn": (HIDDEN, 3 * HIDDEN), "attn.c_proj": (HIDDEN, HIDDEN)}
    sizes |= {"mlp.c_fc": (HIDDEN, WIDE), "mlp.c_proj": (WIDE, HIDDEN)}
    for layer in range(LAYERS):
        at = f"transformer.h.{layer}"
        for name, shape in sizes.items():
            shapes |= {f"{at}.{name}.weight": shape, f"{at}.{name}.bias": shape[1:]}
        shapes |= _norm(f"{at}.ln_1") | _norm(f"{at}.ln_2")
    config = {"n_embd": HIDDEN, "n_inner": WIDE, "n_layer": LAYERS, "n_head": 2}
    config |= {"n_positions": CAUSAL_POSITIONS, "layer_norm_epsilon": 1e-3}
    return config, shapes | _norm("transformer.ln_f")


_ROTARY_CONFIG = {"hidden_size": HIDDEN, "intermediate_size": WIDE, "num_hidden_layers": LAYERS}
_ROTARY_CONFIG |= {"num_attention_heads": 4, "max_position_embeddings": CAUSAL_POSITIONS}


def _gpt_neox(kind):
    table = len(CAUSAL_VOCABULARY), HIDDEN
    shapes = {"gpt_neox.embed_in.weight": table, "embed_out.weight": table}
    for layer in range(LAYERS):
        at = f"gpt_neox.layers.{layer}"
        shapes |= _linear(f"{at}.attention.query_key_value", HIDDEN, 3 * HIDDEN)
        shapes |= _linear(f"{at}.attention.dense", HIDDEN, HIDDEN)
        shapes |= _linear(f"{at}.mlp.dense_h_to_4h", HIDDEN, WIDE)
        shapes |= _linear(f"{at}.mlp.dense_4h_to_h", WIDE, HIDDEN)
        shapes |= _norm(f"{at}.input_layernorm") | _norm(f"{at}.post_attention_layernorm")
    config = {"layer_norm_eps": 1e-3, "rotary_pct": 0.5, "rotary_emb_base": 900}
    return _ROTARY_CONFIG | config, shapes | _norm("gpt_neox.final_layer_norm")


def _llama(kind):
    """Llama's decoder is tied here, and Qwen2's is not."""
    table = len(CAUSAL_VOCABULARY), HIDDEN
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (HIDDEN,)}
    for layer in range(LAYERS):
        at = f"model.layers.{layer}"
        for name, width in {"q": HIDDEN, "k": HIDDEN // 2, "v": HIDDEN // 2, "o": HIDDEN}.items():
            shapes[f"{at}.self_attn.{name}_proj.weight"] = width, HIDDEN
            if kind == "qwen2" and name != "o":
                shapes[f"{at}.self_attn.{name}_proj.bias"] = (width,)
        shapes |= {f"{at}.mlp.{name}_proj.weight": (WIDE, HIDDEN) for name in ("gate", "up")}
        shapes[f"{at}.mlp.down_proj.weight"] = HIDDEN, WIDE
        shapes |= {f"{at}.{n}_layernorm.weight": (HIDDEN,) for n in ("input", "post_attention")}
    if kind == "qwen2":
        shapes["lm_head.weight"] = table
    config = {"num_key_value_heads": 2, "rms_norm_eps": 1e-3, "rope_theta": 900.0}
    return _ROTARY_CONFIG | config | {"tie_word_embeddings": kind == "llama"}, shapes


def _llamas_kin(kind):
    """All but OLMo have heads that are together wider than the model, as real ones often do."""
    config, shapes = _llama(kind)
    width = HIDDEN // 4 if kind == "olmo2" else 64
    norms = {"q_norm": width, "k_norm": width} if kind in {"qwen3", "gemma3_text"} else {}
    norms = {"q_norm": 4 * width, "k_norm": 2 * width} if kind == "olmo2" else norms
    for at in (f"model.layers.{layer}" for layer in range(LAYERS)):
        for name, n_heads in {"q": 4, "k": 2, "v": 2}.items():
            shapes[f"{at}.self_attn.{name}_proj.weight"] = n_heads * width, HIDDEN
        shapes[f"{at}.self_attn.o_proj.weight"] = HIDDEN, 4 * width
        shapes |= {f"{at}.self_attn.{name}.weight": (size,) for name, size in norms.items()}
        if kind == "olmo2" or "gemma" in kind:
            shapes[f"{at}.post_feedforward_layernorm.weight"] = (HIDDEN,)
        if kind == "olmo2":
            del shapes[f"{at}.input_layernorm.weight"]
        if "gemma" in kind:
            shapes[f"{at}.pre_feedforward_layernorm.weight"] = (HIDDEN,)
    if "gemma" not in kind:
        shapes["lm_head.weight"] = len(CAUSAL_VOCABULARY), HIDDEN
    windows = {"head_dim": width, "sliding_window": WINDOW}
    gemma = windows | {"query_pre_attn_scalar": 150, "tie_word_embeddings": True}
    return config | {
        "mistral": windows,
        "qwen3": windows | {"use_sliding_window": True, "max_window_layers": 1},
        "gemma2": gemma | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
        "gemma3_text": gemma | {"sliding_window_pattern": 2, "rope_local_base_freq": 40.0},
        "olmo2": {},
    }[kind] | {"pad_token_id": None}, shapes


def _with_a_few_settings(kind):
    config, shapes = _llamas_kin("olmo2") if kind == "olmo3" else _llama("llama")
    types = ["sliding_attention", "full_attention", "sliding_attention"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    # transformers 5 gives OLMo 3's local layers this theta, whatever an older config says.
    olmo = {"layer_types": types, "sliding_window": WINDOW, "rope_scaling": yarn, "rope_theta": 5e5}
    granite = {"embedding_multiplier": 6.0, "attention_multiplier": 0.1, "logits_scaling": 2.5}
    return config | {
        "olmo3": olmo,
        "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
        "granite": granite | {"residual_multiplier": 0.6},
    }[kind], shapes


def _opt(kind):
    shapes = {"model.decoder.embed_tokens.weight": (len(CAUSAL_VOCABULARY), HIDDEN)}
    shapes["model.decoder.embed_positions.weight"] = CAUSAL_POSITIONS + 2, HIDDEN
    for at in (f"model.decoder.layers.{layer}" for layer in range(LAYERS)):
        for name in "q", "k", "v", "out":
            shapes |= _linear(f"{at}.self_attn.{name}_proj", HIDDEN, HIDDEN)
        shapes |= _linear(f"{at}.fc1", HIDDEN, WIDE) | _linear(f"{at}.fc2", WIDE, HIDDEN)
        shapes |= _norm(f"{at}.self_attn_layer_norm") | _norm(f"{at}.final_layer_norm")
    config = _ROTARY_CONFIG | {"ffn_dim": WIDE}
    return config, shapes | _norm("model.decoder.final_layer_norm")


def _gpt_neo(kind):
    shapes = {"transformer.wte.weight": (len(CAUSAL_VOCABULARY), HIDDEN)}
    shapes["transformer.wpe.weight"] = CAUSAL_POSITIONS, HIDDEN
    for at in (f"transformer.h.{layer}" for layer in range(LAYERS)):
        shapes |= {f"{at}.attn.attention.{name}_proj.weight": (HIDDEN, HIDDEN) for name in "qkv"}
        shapes |= _linear(f"{at}.attn.attention.out_proj", HIDDEN, HIDDEN)
        shapes |= _linear(f"{at}.mlp.c_fc", HIDDEN, WIDE) | _linear(
            f"{at}.mlp.c_proj", WIDE, HIDDEN
        )
        shapes |= _norm(f"{at}.ln_1") | _norm(f"{at}.ln_2")
    config = {
        "hidden_size": HIDDEN,
        "intermediate_size": WIDE,
        "num_layers": LAYERS,
        "num_heads": 4,
    }
    config |= {"max_position_embeddings": CAUSAL_POSITIONS, "layer_norm_epsilon": 1e-3}
    config |= {"window_size": WINDOW, "attention_types": [[["global", "local", "local"], 1]]}
    return config, shapes | _norm("transformer.ln_f")


_LAYOUTS = dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert"], _bert)
_LAYOUTS |= {"distilbert": _distilbert, "modernbert": _modernbert}
_LAYOUTS |= {"gpt2": _gpt2, "gpt_neox": _gpt_neox, "llama": _llama, "qwen2": _llama}
_LAYOUTS |= dict.fromkeys(["mistral", "qwen3", "gemma2", "gemma3_text", "olmo2"], _llamas_kin)
_LAYOUTS |= dict.fromkeys(["olmo3", "smollm3", "granite"], _with_a_few_settings)
_LAYOUTS |= {"opt": _opt, "gpt_neo": _gpt_neo}


def write_causal_tokenizer(folder, kind="gpt2"):
    """Byte-level BPE, as GPT-2 has. Qwen2's splits the text by a pattern of its own."""
    vocabulary = {token: i for i, token in enumerate(CAUSAL_VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        split = pre_tokenizers.Split(Regex(_QWEN2_PATTERN), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, in_bytes])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict.fromkeys(["bos_token", "eos_token"], END_OF_TEXT)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_tokenizer(folder):
    vocabulary = {token: i for i, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = ["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"]
    config = dict(zip(roles, _SPECIAL, strict=True), tokenizer_class="PreTrainedTokenizerFast")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def sharpen_head(tensors):
    """An `edit` for BERT. Its logits grow, until int16's error passes the default's limit."""
    tensors["cls.predictions.transform.LayerNorm.weight"] *= np.float32(30)
