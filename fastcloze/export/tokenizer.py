"""Find a checkpoint's true tokenizer, as an object of `tokenizers`, which is all that runs need.

transformers rebuilds a tokenizer from the class that the config declares, and its versions do so
differently. So a saved tokenizer.json decides, and anything rebuilt is validated against the files.
"""

import json
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from fastcloze.errors import FastclozeError, first_line
from fastcloze.export.checkpoint import Checkpoint, import_transformers
from fastcloze.models.bundles.bundle import supply_decoder, switch_off_training
from fastcloze.models.bundles.special_tokens import (
    ChatTemplate,
    Named,
    SpecialTokens,
    start_and_ends,
)
from fastcloze.models.bundles.warnings import BundleWarning, sampled_words, vocabulary_warnings

_HINT = "Save the model's own fast tokenizer into its folder with tokenizer.save_pretrained."
# transformers has these only in Python. A tokenizer.json beside one is not what the model saw.
_PYTHON_ONLY = {"BertJapanese", "Phobert", "Bertweet", "Esm", "XLM", "Flaubert", "Luke", "RoCBert"}
_TEXTS = [
    "The well-known singer didn't sing; she (and 12,345 others) left at 9:30pm!",
    "McDonald's USA iPhone e-mail snake_case 3.14 $5 50% a+b=c #tag @name",
    "Café naïve Über straße süt çocuk İstanbul șarpe Ångström żółć",
    "Привет, мир. Ελλάδα. مرحبا שלום नमस्ते สวัสดี",
    "東京は晴れです。猫が魚を食べた。 한국어 🦩",
    "“Quoted” ‘text’ – with… ``marks'' ﬁ ½ ＡＢ cafe\u0301",
    "  two  spaces,\ta tab,\na new line\u00a0and a\u200bjoin ",
]


@dataclass(frozen=True)
class ValidatedTokenizer:
    tokenizer: Tokenizer
    special: SpecialTokens
    warnings: list[BundleWarning]
    # These two go into the model's fingerprint, by which stored studies find their scores. A causal
    # model has the first start and all the ends that its files name. A masked one has the ids of
    # the probe texts, if transformers' rebuilt tokenizer gives others.
    named_start_and_ends: tuple[list[int], ...]
    differing_ids: list[list[int]] | None


def validate_tokenizer(checkpoint: Checkpoint, vocab_size: int) -> ValidatedTokenizer:
    folder = checkpoint.tokenizer_folder
    wrapper = _load_through_transformers(checkpoint, folder)
    rebuilt = Tokenizer.from_str(wrapper.backend_tokenizer.to_str())
    is_saved = (folder / "tokenizer.json").is_file()
    tokenizer = _load_saved(checkpoint, folder, wrapper) if is_saved else rebuilt
    had_dropout = switch_off_training(rebuilt) | switch_off_training(tokenizer)
    tokenizer = _without_specials_past(tokenizer, vocab_size)
    supply_decoder(tokenizer)
    special = _special_tokens(checkpoint, tokenizer, wrapper, vocab_size)

    # Texts in many scripts, and the vocabulary's own words, which suit any language.
    words, warnings = sampled_words(tokenizer), vocabulary_warnings(tokenizer)
    probes = _TEXTS + [" ".join(words[at : at + 4]) for at in range(0, len(words), 4)]
    named: tuple[list[int], ...] = ()
    if special.mask is None:
        by_tokenizer, by_config = _named_start_and_ends(checkpoint, tokenizer, wrapper)
        before, ends, start_warnings = start_and_ends(tokenizer, by_tokenizer, by_config)
        special, warnings = replace(special, before=before, ends=ends), warnings + start_warnings
        named_ends = [*by_tokenizer.ends, *by_config.ends]
        named = [*by_tokenizer.starts, *by_config.starts, *named_ends][:1], sorted(set(named_ends))
    ours = [encoding.ids for encoding in tokenizer.encode_batch(probes)]
    if not is_saved and (fault := _disagreement(folder, tokenizer, probes)):
        raise FastclozeError(
            f"The tokenizer that transformers builds for {checkpoint.name} does not match its "
            f"files: {fault}.",
            'Check "tokenizer_class" in its tokenizer_config.json, or add its tokenizer.json.',
        )
    differing = _differing_texts(rebuilt, probes, ours)
    if plain := [text for text in differing if text.isprintable() and "  " not in text]:
        text = (
            f"The tokenizer.json of {checkpoint.name} and its tokenizer_config.json give other "
            f"tokens for {min(plain, key=len)[:60]!r}. tokenizer.json is followed."
        )
        warnings.append(BundleWarning("tokenizer", text))
    is_corrected = bool(differing or had_dropout) and special.mask is not None
    return ValidatedTokenizer(tokenizer, special, warnings, named, ours if is_corrected else None)


def _without_specials_past(tokenizer: Tokenizer, vocab_size: int) -> Tokenizer:
    """Drop the special tokens that the model has no row for. transformers adds its class's own."""
    added = tokenizer.get_added_tokens_decoder()
    if not (past := {i for i, token in added.items() if token.special and i >= vocab_size}):
        return tokenizer
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] not in past]
    if past.intersection(tokenizer.encode("").ids):  # Its template adds one, so it must stay.
        return tokenizer
    return Tokenizer.from_str(json.dumps(saved))


def _load_through_transformers(checkpoint: Checkpoint, folder: Path) -> Any:
    transformers, name = import_transformers(), checkpoint.name
    declared = _read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    declared = declared or checkpoint.stated_config.get("tokenizer_class") or ""
    no_fast_form = FastclozeError(
        f"The tokenizer of {name} ({declared or 'the default of its type'}) has no fast form: "
        "transformers has it only in Python. Such models are not supported."
    )
    if declared.removesuffix("Tokenizer") in _PYTHON_ONLY:
        raise no_fast_form
    needed = "sentencepiece", "google", "google.protobuf"
    if _sentencepiece_file(folder) and not all(map(find_spec, needed)):
        raise FastclozeError(
            f"{name} has a SentencePiece model and no tokenizer.json.",
            "To convert it, run: pip install sentencepiece protobuf",
        )
    loader = transformers.AutoTokenizer
    if declared == "TokenizersBackend":
        loader = transformers.PreTrainedTokenizerFast  # Its name in transformers 4.
    try:
        wrapper = loader.from_pretrained(folder, trust_remote_code=checkpoint.trust_remote_code)
    except Exception as error:
        hint = _HINT
        if transformers.__version__ >= "5" and not (folder / "tokenizer.json").is_file():
            hint = (
                "transformers 4 builds some older tokenizers that 5 cannot. If the files are "
                'whole, run pip install "transformers<5". It is needed only for the export.'
            )
        raise FastclozeError(
            f"Cannot load the tokenizer of {name}: {first_line(error)}.", hint
        ) from error
    if not hasattr(wrapper, "backend_tokenizer"):
        raise no_fast_form
    return wrapper


def _load_saved(checkpoint: Checkpoint, folder: Path, wrapper: Any) -> Tokenizer:
    """tokenizer.json, with any tokens that only the checkpoint's other files list."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    listed = {i: {"content": t} for t, i in _read_json(folder / "added_tokens.json").items()}
    stated = _read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    listed |= {int(i): settings for i, settings in stated.items()}
    for i, settings in sorted(listed.items()):
        if tokenizer.token_to_id(settings["content"]) is None:
            tokenizer.add_tokens([AddedToken(**settings)])
        if tokenizer.token_to_id(settings["content"]) != i:
            raise FastclozeError(
                f"The tokenizer files of {checkpoint.name} disagree on the id of "
                f"{settings['content']!r}.",
                _HINT,
            )
    whole = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    named = (token for token in wrapper.all_special_tokens if token not in whole)
    tokenizer.add_special_tokens([t for t in named if tokenizer.token_to_id(t) is not None])
    return tokenizer


def _special_tokens(
    checkpoint: Checkpoint, tokenizer: Tokenizer, wrapper: Any, vocab_size: int
) -> SpecialTokens:
    """transformers gives only their names. The ids are those of our tokenizer."""
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder()
    unscorable = {vocabulary[token] for token in wrapper.all_special_tokens if token in vocabulary}
    unscorable |= {i for i, token in added.items() if token.special}
    ordinary = sorted(set(vocabulary.values()) - unscorable)

    # Given no vocabulary file, transformers 5 makes a tokenizer of special tokens alone.
    if len(ordinary) < 2:
        raise FastclozeError(f"{checkpoint.name} has no tokenizer files.", _HINT)
    if (size := max(vocabulary.values()) + 1) > vocab_size:
        raise FastclozeError(
            f"The tokenizer of {checkpoint.name} has {size:,} tokens, but the model has only "
            f"{vocab_size:,}, and so none for {tokenizer.id_to_token(size - 1)!r}.",
            "Use the tokenizer that the model was trained with.",
        )
    if checkpoint.objective == "causal":
        return SpecialTokens(None, [], [], sorted(unscorable), chat=_chat_template(wrapper))
    if wrapper.mask_token not in vocabulary:
        raise FastclozeError(f"The tokenizer of {checkpoint.name} has no mask token.", _HINT)

    sample = tokenizer.encode(
        " ".join(["a", *(str(tokenizer.id_to_token(i)) for i in ordinary[-20:])])
    )
    text = [i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    if not text:
        raise FastclozeError(f"The tokenizer of {checkpoint.name} gives no token at all.", _HINT)
    before, after = sample.ids[: text[0]], sample.ids[text[-1] + 1 :]
    if not (before or after):  # It has no template, but its model was trained with what it names.
        before = _named(vocabulary, wrapper.cls_token or wrapper.bos_token)
        after = _named(vocabulary, wrapper.sep_token or wrapper.eos_token)
    return SpecialTokens(vocabulary[wrapper.mask_token], before, after, sorted(unscorable))


def _chat_template(wrapper: Any) -> ChatTemplate | None:
    stated = wrapper.chat_template
    if not (template := stated.get("default") if isinstance(stated, dict) else stated):
        return None
    tokens = {
        name: text for name, text in wrapper.special_tokens_map.items() if isinstance(text, str)
    }
    return {"template": template, "tokens": tokens}


def _named(vocabulary: dict[str, int], token: str | None) -> list[int]:
    return [vocabulary[token]] if token in vocabulary else []


def _named_start_and_ends(
    checkpoint: Checkpoint, tokenizer: Tokenizer, wrapper: Any
) -> tuple[Named, Named]:
    """Read the start and the ends that the tokenizer's settings name, and that the config does."""

    def own(role: str) -> list[int]:
        found = tokenizer.token_to_id(getattr(wrapper, role) or "")
        return [] if found is None else [found]

    def configured(role: str) -> list[int]:
        stated = checkpoint.stated_config.get(f"{role}_id")
        listed = stated if isinstance(stated, list) else [stated]
        return [i for i in listed if i is not None and i >= 0 and tokenizer.id_to_token(i)]

    by_tokenizer = Named(own("bos_token"), own("eos_token"), own("pad_token") + own("unk_token"))
    return by_tokenizer, Named(configured("bos_token"), configured("eos_token"))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise FastclozeError(f"Cannot read {path}: {first_line(error)}.", _HINT) from error


def _differing_texts(other: Tokenizer, texts: list[str], ids: list[list[int]]) -> list[str]:
    try:
        found = other.encode_batch(texts)
    except Exception:  # As a rebuilt WordPiece does when it lacks its unknown token.
        return texts
    return [text for text, ours, its in zip(texts, ids, found, strict=True) if ours != its.ids]


def _disagreement(folder: Path, tokenizer: Tokenizer, texts: list[str]) -> str | None:
    if file := _sentencepiece_file(folder):
        return _disagreement_with_sentencepiece(file, tokenizer, texts)
    kind: type
    if (file := folder / "vocab.json").is_file():
        stated, kind = json.loads(file.read_bytes()), models.BPE
    elif (file := folder / "vocab.txt").is_file():
        stated, kind = models.WordPiece.read_file(str(file)), models.WordPiece
    else:
        return None
    if not isinstance(tokenizer.model, kind):
        return f"it is {type(tokenizer.model).__name__}, and {file.name} is for {kind.__name__}"
    ours = tokenizer.get_vocab()
    # Readers of vocab.txt differ on white space at the end of a line, such as U+2028.
    trimmed = {(token.strip(), i) for token, i in ours.items()}
    odd = (t for t, i in stated.items() if t.strip() and (t.strip(), i) not in trimmed)
    return next((f"{token!r} has another id than in {file.name}" for token in odd), None)


def _disagreement_with_sentencepiece(
    file: Path, tokenizer: Tokenizer, texts: list[str]
) -> str | None:
    from sentencepiece import SentencePieceProcessor

    original = SentencePieceProcessor(model_file=str(file))
    for text in texts:
        # A class may add steps of its own, such as lower-casing, so both get the normalized text.
        plain = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
        plain = " ".join(plain.replace("▁", " ").split())
        if original.unk_id() in (ids := original.encode(plain)):
            continue
        ours = tokenizer.encode(" ".join(text.split()), add_special_tokens=False).tokens
        theirs = original.id_to_piece(ids)
        if sorted(ours) != sorted(theirs):  # Splits that are equally probable may be in any order.
            return f"{text[:40]!r} gets other tokens than from {file.name}"
    return None


def _sentencepiece_file(folder: Path) -> Path | None:
    has_better = any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt"))
    return None if has_better else next(iter(sorted(folder.glob("*.model"))), None)
