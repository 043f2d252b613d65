"""Small seeded checkpoints in transformers' own layout. They need no download and no PyTorch."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

KINDS = ["bert", "roberta", "xlm-roberta", "distilbert", "camembert", "modernbert"]
HIDDEN, WIDE, LAYERS, POSITIONS = 128, 256, 3, 66

_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_WORDS = "the a she he we and of in on saw dog cat key keys door with her opened ran bird humming"
_MARKS = string.ascii_lowercase + string.digits + ".,!?'\"-()<>[]/"
VOCABULARY = list(
    dict.fromkeys([*_SPECIAL, *_WORDS.split(), *_MARKS, *(f"##{m}" for m in _MARKS), "##bird"])
)


def write_checkpoint(folder, kind="bert", *, edit=None, seed=0, **settings):
    """`edit` may change the tensors before they are saved, and `settings` go into the config."""
    folder.mkdir(parents=True)
    config, shapes = _LAYOUTS[kind](kind)
    config |= {"model_type": kind, "vocab_size": len(VOCABULARY), "pad_token_id": 1}
    config = {"max_position_embeddings": POSITIONS} | config
    random = np.random.RandomState(seed)  # Its stream is frozen, so stored references stay true.
    tensors = {name: _random_tensor(random, name, shape) for name, shape in shapes.items()}
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | settings))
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


def _norm(name, width=HIDDEN):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def _embeddings(prefix, width=HIDDEN):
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


_LAYOUTS = dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert"], _bert)
_LAYOUTS |= {"distilbert": _distilbert, "modernbert": _modernbert}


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
