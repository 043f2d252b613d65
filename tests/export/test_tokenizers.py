"""Checkpoints whose tokenizer is easy to get wrong. Expected tokens are those of the saved files,
and expected scores are plain transformers' (the scripts in ../shared/cases/checkpoints)."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from fastcloze import Engine, FastclozeError
from fastcloze.export import routes
from fastcloze.export.cache import ModelSource
from fastcloze.export.checkpoint import Checkpoint, import_transformers
from tests.support.checkpoints import VOCABULARY, write_checkpoint
from tests.support.comparisons import assert_scores_match
from tests.support.helpers import ROOT, fastcloze, largest_difference, reference
from tests.support.stored_runs import rewrite_as_version_2

SPECIAL = VOCABULARY[:5]
ROLES = ["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"]
NAMES = dict(zip(ROLES, SPECIAL, strict=True)) | {"bos_token": "[CLS]", "eos_token": "[SEP]"}


def with_tokenizer(folder, tokenizer, declared, **settings):
    write_checkpoint(folder)
    (folder / "tokenizer.json").unlink()
    if tokenizer:
        tokenizer.add_special_tokens(SPECIAL)
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        tokenizer.save(str(folder / "tokenizer.json"))
    config = NAMES | {"tokenizer_class": declared} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def numbered(tokens):
    return {token: i for i, token in enumerate([*SPECIAL, *tokens])}


def wordpiece(words, normalizer):
    letters = sorted(set("".join(words)) - set(words))
    tokenizer = Tokenizer(models.WordPiece(numbered([*words, *letters]), unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizers.WhitespaceSplit()
    return tokenizer


def masked_ids(engine, context, target, sequences_run):
    sequences_run.clear()
    found = engine.score({"context": context, "target": target})
    assert found.select("status", "n_pieces").row(0) == ("ok", 1)
    return sequences_run[-1].tolist()


@pytest.mark.parametrize("declared", ["RobertaTokenizer", "BertTokenizer"])
def test_the_saved_tokenizer_decides_whatever_class_is_declared(tmp_path, declared, sequences_run):
    words = ["the", "well-known", "singer", "sang", ".", "well", "known"]
    saved = wordpiece(words, normalizers.BertNormalizer())
    engine = Engine(with_tokenizer(tmp_path / "m", saved, declared), device="cpu")
    found = masked_ids(engine, "the well-known ___ sang .", "singer", sequences_run)
    assert found == [[0, 5, 6, 4, 8, 9, 2]]


def test_accents_are_kept_where_the_saved_tokenizer_keeps_them(tmp_path):
    saved = wordpiece(["küçük", "süt", "sut"], normalizers.BertNormalizer(strip_accents=False))
    folder = with_tokenizer(tmp_path / "m", saved, "BertTokenizer", do_lower_case=True)
    found = Engine(folder, device="cpu").score(
        {"context": "küçük ___ süt", "target": ["süt", "sut"]}
    )
    assert found["surprisal_bits"].n_unique() == 2


def test_a_bundle_whose_tokenizer_no_export_checked_warns_on_every_run(tmp_path, caplog):
    saved = wordpiece(["küçük", "süt", "sut"], normalizers.BertNormalizer())
    folder = with_tokenizer(tmp_path / "m", saved, "BertTokenizer", do_lower_case=True)
    fastcloze("export", folder, "--out", tmp_path / "bundle")
    rewrite_as_version_2(tmp_path / "bundle", {})
    Engine(tmp_path / "bundle")
    assert "The tokenizer rewrites" in caplog.text


@pytest.mark.parametrize(
    ("strips_accents", "message"), [(False, "tokenizer.json is followed"), (True, "rewrites")]
)
def test_a_warning_of_the_tokenizer_shows_at_the_export_alone(
    tmp_path, caplog, strips_accents, message
):
    saved = wordpiece(
        ["süt", "sut", "the", "dog"], normalizers.BertNormalizer(strip_accents=strips_accents)
    )
    folder = with_tokenizer(tmp_path / "m", saved, "BertTokenizer", do_lower_case=True)
    assert fastcloze("export", folder).stderr.count(message) == 1
    caplog.clear()
    Engine(folder, device="cpu").score({"context": "the ___ sut", "target": "süt"})
    assert message not in caplog.text


def test_an_export_gives_the_warnings_about_the_model_too(tmp_path):
    folder = write_checkpoint(tmp_path / "m", "gpt2", architectures=["GPT2Model"])
    assert fastcloze("export", folder).stderr.count("without a language-model head") == 1


def test_dropout_is_switched_off(tmp_path, sequences_run):
    tokens, merges = ["a", "b", "ab", "abab"], [("a", "b"), ("ab", "ab")]
    saved = Tokenizer(models.BPE(numbered(tokens), merges, dropout=0.9, unk_token="[UNK]"))
    saved.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    engine = Engine(with_tokenizer(tmp_path / "m", saved, "PreTrainedTokenizerFast"), device="cpu")
    assert masked_ids(engine, "abab ab ___ abab", "abab", sequences_run) == [[0, 8, 7, 4, 8, 2]]


def test_a_dropped_character_does_not_shift_the_target(tmp_path, sequences_run):
    folder = with_tokenizer(tmp_path / "m", None, "RobertaTokenizer")
    (folder / "vocab.json").write_text(json.dumps(numbered([*"CON", "Cl"])))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    engine = Engine(folder, device="cpu")
    assert masked_ids(engine, "ClC___O", "N", sequences_run) == [[0, 5, 5, 4, 6, 2]]
    found = engine.score({"context": ["ClC___O", "CC___O"], "target": ["N", "Cl"]})
    assert found["status", "note"].rows() == [("ok", "unknown_context"), ("unknown_target", None)]
    assert engine.words({"text": "ClC"}, per_text=True)["status"].item() == "unknown_target"


@pytest.mark.parametrize("name", ["BertJapanese", "Phobert", "Bertweet", "Esm"])
def test_a_tokenizer_with_no_fast_form_is_refused_before_optimum(tmp_path, monkeypatch, name):
    monkeypatch.setattr(routes, "find_spec", lambda name: None)
    folder = with_tokenizer(tmp_path / "m", None, f"{name}Tokenizer")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FastclozeError, match=r"no fast form.*not supported"):
        Engine(folder)


def test_a_sentencepiece_model_alone_names_its_package(tmp_path, monkeypatch):
    monkeypatch.setattr("fastcloze.export.tokenizer.find_spec", lambda name: None)
    folder = with_tokenizer(tmp_path / "m", None, "XLMRobertaTokenizer")
    (folder / "sentencepiece.bpe.model").touch()
    with pytest.raises(FastclozeError, match="pip install sentencepiece"):
        Engine(folder)


def test_a_rebuilt_tokenizer_must_agree_with_the_vocabulary_file(tmp_path, monkeypatch):
    folder = with_tokenizer(tmp_path / "m", None, "BertTokenizer")
    (folder / "vocab.txt").write_text("\n".join([*SPECIAL, "b", "a"]))
    rebuilt = import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=wordpiece("ab", None), mask_token="[MASK]"
    )
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: rebuilt)
    with pytest.raises(FastclozeError, match=r"another id than in vocab\.txt"):
        Engine(folder)


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    import huggingface_hub

    def refuse(*arguments, **options):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(FastclozeError, match="hf auth login"):
        Checkpoint("some/model")


PAIRS = {
    "context": [
        "Where did you leave the keys? [SEP] They are on the ___.",
        "The baby was crying. </s></s> Her ___ picked her up.",
        "It rained all day.[SEP]The streets were ___.",
    ],
    "target": ["table", "mother", "wet"],
}


def test_an_inner_separator_gets_a_note_or_joins_a_pair(base):
    plain, paired = (base.score(PAIRS, segments=segments) for segments in (False, True))
    assert plain["note"].to_list() == ["inner_separator", None, "inner_separator"]
    assert plain["status"][1] == "unknown_marker"
    assert largest_difference(plain["surprisal_bits"][::2], [2.5477, 6.4622]) < 1e-3
    assert paired["note"].null_count() == 3
    assert largest_difference(paired["surprisal_bits"], [3.6322, 1.2271, 6.9496]) < 1e-3
    words = base.words(
        [PAIRS["context"][2].replace("___", "wet").replace("[SEP]", " [SEP] ")], segments=True
    )
    assert words["surprisal_bits"][-1] == pytest.approx(6.9496, abs=1e-3)


def test_a_released_bundle_asks_to_be_exported_again_for_segments():
    with pytest.raises(FastclozeError, match="second token type"):
        Engine(ROOT / "tests/stored/v1/bundle").score(PAIRS, segments=True)


def test_a_masked_model_gets_the_start_and_end_that_its_template_lacks(tmp_path):
    folder = write_checkpoint(tmp_path / "m")
    saved = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(saved | {"post_processor": None}))
    old = ModelSource(str(folder)).export(tmp_path / "old", ["fp32"]).folder
    rewrite_as_version_2(old, {"checks": 3}, before=[], after=[])
    for model in folder, old:
        assert_scores_match(
            Engine(model, device="cpu", precision="fp32"), reference("scores")["bert"]
        )
