"""Tokenizing by distinct chunks gives what the tokenizer gives for the whole text."""

import functools
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from fastcloze import Engine
from fastcloze.export.checkpoint import Checkpoint
from fastcloze.export.tokenizer import validate_tokenizer
from fastcloze.options import SizeLimits
from fastcloze.ragged import Strings
from fastcloze.text.edits import Spans
from fastcloze.text.token_cache import can_cut, cut
from fastcloze.text.tokens import Encoder
from tests.support.checkpoints import write_checkpoint
from tests.support.comparisons import assert_scores_match
from tests.support.helpers import BASE, reference

# Only the tokenizers of these are downloaded.
MODELS = [
    BASE,
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "albert/albert-base-v2",
]
AWKWARD = [
    *[" "] * 12,
    *"\t\n\r\x00\x1f\x7f\x85\u00a0\u00ad\u200b\u200d\u2009\u3000\ufeff\ufffd\u0301\u0600\u037a▁Ġ",
    *[
        "  ",
        "'s",
        "''",
        "``",
        ".",
        "the",
        "Key",
        "é",
        "İ",
        "ß",
        "ΑΣ",
        "東京",
        "한",
        "की",
        "🦩",
        "ﬁ",
        "12",
    ],
    *["[MASK]", "<mask>", "</s>", "[SEP]", "<pad>"],
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), max_size=25).map("".join)


@functools.cache
def encoder_and_plain(model):
    proved = validate_tokenizer(Checkpoint(model), 300_000)
    tokenizer, special = proved.tokenizer, proved.special
    sizes = SimpleNamespace(max_tokens=512, vocabulary=300_000)
    return Encoder(Tokenizer.from_str(tokenizer.to_str()), special, sizes), tokenizer


def strings(texts):
    return Strings.from_arrow(pa.array(texts, pa.string()))


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=60)
@given(texts=st.lists(TEXTS, min_size=10, max_size=30))
def test_ids_and_words_are_the_tokenizers_own(model, texts):
    encoder, plain = encoder_and_plain(model)
    assert can_cut(plain)
    tokens = encoder.tokenize(strings(texts))
    expected = plain.encode_batch(texts, add_special_tokens=False)
    assert [list(ids) for ids in np.split(tokens.ids, tokens.offsets[1:-1])] == [
        e.ids for e in expected
    ]
    begins = [np.diff(e.word_ids, prepend=-1) != 0 for e in expected]
    assert list(encoder.begins_word(tokens)) == list(np.concatenate(begins))


@pytest.mark.parametrize(
    ("model", "before", "target", "after", "pieces"),
    [
        (MODELS[2], "I saw a ", "șarpe", ".", ["Ġ", "È", "Ļ", "ar", "pe"]),
        (MODELS[2], "I saw a  ", "key", ".", ["Ġkey"]),
        (MODELS[2], "🦩 é ", "key", " 東", ["Ġkey"]),
        (MODELS[2], "", "key", "", ["key"]),
        (MODELS[3], "I saw a ", "flower", ".", ["▁", "flower"]),
        (MODELS[4], "It is ", "key", ".", ["Ġkey"]),
        (BASE, "a small ", "cafe\u0301", " here", ["cafe"]),
    ],
)
def test_the_pieces_of_a_span(model, before, target, after, pieces):
    encoder, plain = encoder_and_plain(model)
    texts = strings(["an earlier row ", before + target + after])
    start = texts.starts[1:] + len(before.encode())
    spans = Spans(np.array([1]), start, start + len(target.encode()), np.zeros(1, np.int8))
    tokens = encoder.tokenize(texts)
    found, status = encoder.locate(tokens, spans)
    ids = tokens.ids[found.first[0] :][: found.count[0]]
    assert ([plain.id_to_token(i) for i in ids], status[0]) == (pieces, 0)


def test_cuts_fall_only_after_solid_characters():
    chunks = cut(strings(["a b  c\u00a0 é 東 d", "", " e"])).to_arrow().to_pylist()
    assert chunks == ["a", " b", "  c\u00a0 é", " 東", " d", " e"]


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.add_tokens(["new york"]),
        lambda t: t.add_tokens([AddedToken("zz", rstrip=True)]),
        lambda t: setattr(t, "normalizer", normalizers.Replace("a b", "c")),
        lambda t: setattr(t, "normalizer", normalizers.Prepend("x")),
        lambda t: setattr(t, "pre_tokenizer", None),
    ],
)
def test_a_tokenizer_that_may_reach_across_spaces_takes_the_plain_route(change):
    tokenizer = Tokenizer.from_str(encoder_and_plain(BASE)[1].to_str())
    change(tokenizer)
    assert not can_cut(tokenizer)
    texts = ["a b in new york", "", "zz  top a b", "new york", "a b in new york"]
    expected = [e.ids for e in tokenizer.encode_batch(texts, add_special_tokens=False)]
    sizes = SimpleNamespace(max_tokens=512, vocabulary=300_000)
    tokens = Encoder(tokenizer, encoder_and_plain(BASE)[0].special, sizes).tokenize(strings(texts))
    assert [list(ids) for ids in np.split(tokens.ids, tokens.offsets[1:-1])] == expected


def test_scores_by_the_plain_route_match_transformers(tmp_path):
    """This tokenizer reads "small dog" as "dog", which it cannot do one word at a time."""
    file = str(write_checkpoint(tmp_path / "bert") / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    shorten = normalizers.Replace("small dog", "dog")
    tokenizer.normalizer = normalizers.Sequence([shorten, normalizers.BertNormalizer()])
    tokenizer.save(file)
    stored = reference("scores")["bert"]
    rows = [row | {"context": row["context"].replace("dog", "small dog")} for row in stored]
    assert rows != stored
    assert_scores_match(Engine(tmp_path / "bert", device="cpu", precision="fp32"), rows)


def test_the_token_cache_stays_bounded(monkeypatch):
    encoder, plain = encoder_and_plain(BASE)
    monkeypatch.setattr(encoder, "limits", SizeLimits(token_cache_bytes=20_000))
    for lot in range(20):
        text = " ".join(f"w{lot}x{i}" for i in range(50))
        assert list(encoder.tokenize(strings([text])).ids) == plain.encode(text).ids[1:-1]
        assert encoder.token_cache.nbytes <= 20_000


QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def with_splitter(name):
    """ModernBERT's byte-level vocabulary, split as that causal model splits its text."""
    tokenizer = Tokenizer.from_str(encoder_and_plain(MODELS[4])[1].to_str())
    pattern = QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|" if name == "llama3" else r"|\p{N}|")
    first = pre_tokenizers.Split(Regex(pattern), "isolated")
    if name == "smollm2":
        first = pre_tokenizers.Digits(individual_digits=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == "smollm2")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, as_bytes])
    known = encoder_and_plain(MODELS[4])[0]
    return Encoder(tokenizer, known.special, known.sizes)


@pytest.mark.parametrize("name", ["smollm2", "qwen2", "llama3"])
@settings(max_examples=30)
@given(texts=st.lists(TEXTS, min_size=10, max_size=30))
def test_tokenizers_that_split_digits_or_by_a_pattern_keep_the_fast_route(name, texts):
    encoder = with_splitter(name)
    assert can_cut(encoder.tokenizer)
    tokens = encoder.tokenize(strings(texts))
    found = [list(ids) for ids in np.split(tokens.ids, tokens.offsets[1:-1])]
    assert found == [encoding.ids for encoding in encoder.tokenizer.encode_batch(texts)]
