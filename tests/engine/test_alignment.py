"""Whatever the tokenizer, the pieces of a row that is ok spell its target."""

from types import SimpleNamespace

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from fastcloze.models.bundles.special_tokens import SpecialTokens
from fastcloze.ragged import Strings
from fastcloze.text.blanks import fill_blanks
from fastcloze.text.tokens import Encoder

LETTERS = ["a", "b", "c", "A", "e", "é", "\u0301", "ﬁ", "f", "i", "İ", "東", ".", "-"]
TEXT = st.lists(st.sampled_from([*LETTERS, " ", " ", "\u200b"]), max_size=5).map("".join)
NORMALIZERS = ["NFC", "NFD", "NFKC", "Lowercase", "StripAccents", "BertNormalizer"]
SPLITTERS = [None, "Whitespace", "WhitespaceSplit", "BertPreTokenizer", "Metaspace"]


@st.composite
def tokenizers(draw):
    missing = draw(st.sets(st.sampled_from([*LETTERS, " "]), max_size=3))
    letters = [letter for letter in [*LETTERS, " ", "▁"] if letter not in missing]
    merges = draw(st.lists(st.tuples(*[st.sampled_from(letters)] * 2), max_size=8, unique=True))
    tokens = ["[UNK]", *letters, *map("".join, merges), *(f"##{letter}" for letter in letters)]
    vocabulary = {token: i for i, token in enumerate(dict.fromkeys(tokens))}
    kinds = [
        models.BPE(vocabulary, merges),
        models.BPE(vocabulary, merges, unk_token="[UNK]"),
        models.WordPiece(vocabulary, unk_token="[UNK]"),
        models.Unigram([(token, -1.0) for token in vocabulary], 0),
    ]
    tokenizer = Tokenizer(kinds[draw(st.integers(0, 5)) % 4])
    if steps := draw(st.lists(st.sampled_from(NORMALIZERS), max_size=2)):
        tokenizer.normalizer = normalizers.Sequence([getattr(normalizers, s)() for s in steps])
    if splitter := draw(st.sampled_from(SPLITTERS)):
        tokenizer.pre_tokenizer = getattr(pre_tokenizers, splitter)()
    return tokenizer


def solid(text):
    return "".join(text.replace("▁", " ").replace("##", "").split())


@settings(max_examples=250)
@given(tokenizer=tokenizers(), rows=st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=12, max_size=12))
def test_the_pieces_of_an_ok_row_spell_its_target(tokenizer, rows):
    sizes = SimpleNamespace(max_tokens=99, vocabulary=99)
    encoder = Encoder(Tokenizer.from_str(tokenizer.to_str()), SpecialTokens(0, [], [], [0]), sizes)
    columns = [f"{a}___{b}" for a, _, b in rows], [target for _, target, _ in rows]
    texts, spans, *_ = fill_blanks(
        *(Strings.from_arrow(pa.array(column)) for column in columns), as_written=True
    )
    tokens = encoder.tokenize(texts)
    found, status = encoder.locate(tokens, spans)
    for row, text in enumerate(texts.to_arrow().to_pylist()):
        assert (
            tokens.ids[found.text_start[row] : found.text_end[row]].tolist()
            == tokenizer.encode(text).ids
        )
        if status[row] == 0:
            ids = tokens.ids[found.first[row] :][: found.count[row]]
            target = columns[1][row].strip()
            expected = (
                tokenizer.normalizer.normalize_str(target) if tokenizer.normalizer else target
            )
            assert solid("".join(map(tokenizer.id_to_token, ids))) == solid(expected)


@pytest.mark.parametrize(
    ("context", "target", "note"),
    [
        ("🔓 🚪 ___ 🎉.", "key", "unknown_context"),
        ("a [SEP] b ___ .", "key", "inner_separator"),
        ("[CLS] a ___ . [SEP]", "key", None),
    ],
)
def test_notes_on_odd_text(small, context, target, note):
    found = small.score({"context": context, "target": target})
    assert found.select("status", "note").row(0) == ("ok", note)


@pytest.mark.parametrize("before", ["saw", "café", "7"])
def test_a_targets_leading_space_is_kept_after_a_letter_or_digit(tiny, before):
    rows = {"context": [f"{before}<mask>.", f"{before} <mask>."], "target": [" dog", "dog"]}
    found = tiny.score(rows)
    assert found["n_pieces"].to_list() == [1, 1]
    assert found["surprisal_bits"].n_unique() == 1
