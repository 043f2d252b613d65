"""Test a tokenizer on varied text: against the checkpoint's own files, and against itself."""

import json
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, models

from fastcloze.bundles.text_warnings import TWO_SPACES
from fastcloze.bundles.tokenizer import sampled_words
from fastcloze.errors import FastclozeError

_TEXTS = [
    "The well-known singer didn't sing; she (and 12,345 others) left at 9:30pm!",
    "McDonald's USA iPhone e-mail snake_case 3.14 $5 50% a+b=c #tag @name",
    "Café naïve Über straße süt çocuk İstanbul șarpe Ångström żółć",
    "Привет, мир. Ελλάδα. مرحبا שלום नमस्ते สวัสดี",
    "東京は晴れです。猫が魚を食べた。 한국어 🦩",
    "“Quoted” ‘text’ – with… ``marks'' ﬁ ½ ＡＢ cafe\u0301",
    "  two  spaces,\ta tab,\na new line\u00a0and a\u200bjoin ",
]


def probe_texts(tokenizer: Tokenizer) -> list[str]:
    """Texts in many scripts, and the vocabulary's own words, which suit any language."""
    words = sampled_words(tokenizer)
    return _TEXTS + [" ".join(words[at : at + 4]) for at in range(0, len(words), 4)]


def differing_texts(other: Tokenizer, texts: list[str], ids: list[list[int]]) -> list[str]:
    try:
        found = other.encode_batch(texts)
    except Exception:  # As a rebuilt WordPiece does when it lacks its unknown token.
        return texts
    return [
        text for text, ours, theirs in zip(texts, ids, found, strict=True) if ours != theirs.ids
    ]


def require_sentencepiece_if_needed(name: str, folder: Path) -> None:
    needed = "sentencepiece", "google", "google.protobuf"
    if _sentencepiece_file(folder) and not all(map(find_spec, needed)):
        raise FastclozeError(
            f"{name} has a SentencePiece model and no tokenizer.json. To convert it, run: "
            "pip install sentencepiece protobuf"
        )


def require_agreement_with_files(
    name: str, folder: Path, tokenizer: Tokenizer, texts: list[str]
) -> None:
    """For a tokenizer that transformers built, since the checkpoint has no tokenizer.json."""
    if fault := _disagreement(folder, tokenizer, texts):
        raise FastclozeError(
            f"The tokenizer that transformers builds for {name} does not match its files: {fault}. "
            'Check "tokenizer_class" in its tokenizer_config.json, or add its tokenizer.json.'
        )


def spacing_warnings(name: str, folder: Path, tokenizer: Tokenizer) -> list[str]:
    """A SentencePiece model may squeeze runs of spaces, which its converted form may not do."""
    if not (file := _sentencepiece_file(folder)):
        return []
    from sentencepiece import SentencePieceProcessor

    original = SentencePieceProcessor(model_file=str(file))
    if all(
        (original.encode(text) == original.encode("a b"))
        == (tokenizer.encode(text).ids == tokenizer.encode("a b").ids)
        for text in ("a  b", "a   b")
    ):
        return []
    return [
        f"The tokenizer that transformers builds for {name} and its {file.name} treat two spaces "
        "in a row differently, so a text that has them gets tokens that the model was not trained "
        f"on. {TWO_SPACES}"
    ]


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
