"""The route through optimum. It needs PyTorch, so `make test-optimum` runs it on its own."""

import json

import polars as pl
import pytest
import torch
import transformers
from safetensors.torch import load_file

from fastcloze import Engine, FastclozeError
from fastcloze.export.cache import ModelSource
from fastcloze.models.architectures.traced import Traced
from tests.reference.make import CLOZE, SPANS, Plain, tiny_albert
from tests.support.checkpoints import VOCABULARY, write_checkpoint, write_tokenizer
from tests.support.comparisons import assert_scores_match, assert_tricky_rows, assert_vectors_match
from tests.support.helpers import BASE, REFERENCE, assert_same_rows, cloze_rows, fastcloze
from tests.support.internals import bundle_of

ALBERT = "albert/albert-base-v2"
ROWS = cloze_rows(40, longest=90)
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
SIZES |= {"intermediate_size": 48, "max_position_embeddings": 66, "initializer_range": 0.2}


def assert_matches_pytorch(model, spans=SPANS):
    engine, plain = Engine(model, device="cpu", precision="fp32"), Plain(model)
    assert isinstance(bundle_of(engine).architecture, Traced)
    assert_scores_match(engine, [plain.score(*row) for row in CLOZE])
    assert_vectors_match(engine, [plain.vectors(*row) for row in spans])


def test_albert_matches_pytorch(tmp_path):
    assert_matches_pytorch(tiny_albert(tmp_path / "model"))


@pytest.mark.parametrize("kind", ["electra", "deberta-v2", "mpnet", "xlm"])
def test_other_architectures_match_pytorch(tmp_path, kind):
    torch.manual_seed(0)
    tokens = {"vocab_size": len(VOCABULARY), "pad_index": 1}  # XLM's default is our [SEP].
    config = transformers.AutoConfig.for_model(kind, **tokens, **SIZES)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert_matches_pytorch(tmp_path)


def test_a_setting_that_the_direct_route_lacks_goes_through_optimum(tmp_path):
    assert_matches_pytorch(write_checkpoint(tmp_path / "model", hidden_act="relu"))


def test_modernbert_is_the_same_by_both_routes_or_refused(checkpoint, tmp_path):
    traced = ModelSource(str(checkpoint("modernbert")), route="optimum").bundle().folder
    engines = (Engine(m, precision="fp32") for m in (traced, checkpoint("modernbert")))
    assert_same_rows(*(engine.score(ROWS, layers="all") for engine in engines))
    newer = {"full_attention": {"rope_theta": 5.0}}
    folder = write_checkpoint(tmp_path / "newer", "modernbert", rope_parameters=newer)
    with pytest.raises(FastclozeError, match="rope_parameters"):
        ModelSource(str(folder), route="optimum").bundle()


def test_a_model_that_changes_its_attention_on_short_rows_is_refused(tmp_path):
    sizes = SIZES | {"max_position_embeddings": 160, "block_size": 8, "num_random_blocks": 1}
    config = transformers.BigBirdConfig(vocab_size=len(VOCABULARY), **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    with pytest.raises(FastclozeError, match="does not match PyTorch at 160"):
        ModelSource(str(tmp_path), route="optimum").bundle()
    with pytest.raises(FastclozeError, match="a short row changes its layers"):
        Engine(tmp_path)


def test_a_checkpoint_with_only_pytorch_model_bin(tiny, tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_same_rows(Engine(folder, device="cpu", precision="fp32").score(ROWS), tiny.score(ROWS))


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    source = tiny_albert(tmp_path / "model")
    transformers.AutoModel.from_pretrained(source).save_pretrained(source)
    with pytest.raises(FastclozeError, match="no trained masked-LM head"):
        Engine(source)


CUSTOM_CODE = """
import transformers

class Model(transformers.BertForMaskedLM):
    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None):
        output = super().forward(input_ids, attention_mask, token_type_ids)
        output.logits = output.logits * ({factor})
        return output
"""


def with_own_code(folder, factor):
    write_checkpoint(folder, auto_map={"AutoModelForMaskedLM": "custom.Model"})
    (folder / "custom.py").write_text(CUSTOM_CODE.format(factor=factor))
    return folder


def test_a_models_own_code_runs_only_when_trusted(tiny, tmp_path):
    folder = with_own_code(tmp_path / "flat", factor="1e-9")
    with pytest.raises(FastclozeError, match="trust_remote_code=True"):
        Engine(folder)
    found = Engine(folder, device="cpu", precision="fp32", trust_remote_code=True).score(ROWS)
    assert found["top_prob"].to_list() == pytest.approx([1 / len(VOCABULARY)] * len(ROWS), 1e-4)


def test_a_trace_that_is_wrong_at_other_lengths_is_refused(tmp_path):
    folder = with_own_code(tmp_path / "long", factor="2 if input_ids.shape[1] > 50 else 1")
    with pytest.raises(FastclozeError, match="does not match PyTorch at 66 tokens"):
        ModelSource(str(folder), trust_remote_code=True).export(tmp_path / "bundle", ["fp32"])
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("model", ["tiny", pytest.param(BASE, marks=pytest.mark.full)])
def test_both_routes_give_the_same_scores(tiny_model, model, tmp_path):
    model = tiny_model if model == "tiny" else model
    fastcloze("export", model, "--route", "optimum", "-o", tmp_path)
    assert json.loads((tmp_path / "bundle.json").read_text())["model_type"] == "traced"
    rows = pl.read_csv(REFERENCE / "cloze.tsv", separator="\t")["context", "target"]
    traced, direct = (
        Engine(m, device="cpu", precision="fp32").score(rows, layers="last")
        for m in (tmp_path, model)
    )
    assert_same_rows(traced, direct)


@pytest.mark.full
def test_the_real_albert():
    engine, plain = Engine(ALBERT, device="cpu", precision="fp32"), Plain(ALBERT)
    assert_tricky_rows(engine, ALBERT)
    assert_vectors_match(engine, [plain.vectors(*row) for row in SPANS[:-1]])
