"""What a large model needs: no fp32 copy for a GPU, and every refusal before a download."""

import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
from huggingface_hub.errors import GatedRepoError

from fastcloze import Engine, FastclozeError, progress, provenance
from fastcloze.export import routes
from fastcloze.export.cache import ModelSource
from fastcloze.models.bundles.bundle import PROBES
from fastcloze.runtime.self_check.probes import read_probes
from tests.support.causal_variants import write_variant
from tests.support.checkpoints import write_checkpoint
from tests.support.helpers import assert_same_rows, cloze_rows
from tests.support.internals import bundle_of, weights_of

ROWS = cloze_rows(6)
SEVENTY_BILLION = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80}


def own_code(kind, name):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": f"own.{name}"}
    return {"model_type": kind, "auto_map": classes, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCLOZE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with one model, whose revisions are the folders in `hub.folder`."""
    found = SimpleNamespace(folder=tmp_path / "hub", sent=[])

    def download(name, *, revision, allow_patterns, **options):
        (snapshot := tmp_path / "snapshots" / (revision or "main")).mkdir(
            parents=True, exist_ok=True
        )
        for file in (found.folder / snapshot.name).iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                found.sent.append(shutil.copy(file, snapshot) and file.name)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return found


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma2", "gemma3_text", "opt 350m"])
def test_a_layer_at_a_time_gives_the_whole_models_results_and_fingerprint(tmp_path, name):
    source = ModelSource(str(write_variant(tmp_path / "m", name)))
    whole, lean = (source.export(tmp_path / p, [p]) for p in ("fp32", "fp16"))
    assert lean.fingerprint == whole.fingerprint
    pairs = zip(read_probes(whole.folder / PROBES), read_probes(lean.folder / PROBES), strict=True)
    for (_, expected), (_, found) in pairs:
        assert found.keys() == expected.keys() - {"top_ids"}
        for key, values in found.items():
            assert values.ravel() == pytest.approx(
                expected[key].ravel(), abs=1 if key == "n_above" else 2e-4
            )


def test_a_run_in_fp16_stores_no_fp32_until_a_run_needs_it(tmp_path, cache):
    model, errors = write_checkpoint(tmp_path / "m", "llama"), []
    half = Engine(model, device="cpu", precision="fp16")
    half.score(ROWS, out=tmp_path / "lean")
    assert [path.name for path in cache.rglob("*.bin")] == ["weights.fp16.bin"]
    whole = ModelSource(str(model)).export(tmp_path / "bundle", ["fp32"]).folder
    assert_same_rows(
        Engine(model, device="cpu").score(ROWS), Engine(whole, device="cpu").score(ROWS), 0
    )

    shutil.rmtree(cache / "accuracy")
    Engine(whole, device="cpu", precision="fp16").score(ROWS, out=tmp_path / "whole")
    errors = [provenance(tmp_path / name)[0]["precision_error"] for name in ("lean", "whole")]
    assert errors[0]["mean_bits"] > 1e-4
    assert errors[0] == pytest.approx(errors[1], rel=0.02)


def test_a_weight_that_overflows_fp16_leaves_a_model_that_runs_in_fp32(tmp_path):
    def huge(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = 1e5

    model = write_checkpoint(tmp_path / "m", "llama", edit=huge)
    with pytest.raises(FastclozeError, match="overflows fp16"):
        Engine(model, device="cpu", precision="fp16").score(ROWS)
    assert Engine(model, device="cpu").score(ROWS)["surprisal_bits"].is_finite().sum() >= 5


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_two_revisions_never_share_a_cache_entry(hub, precision):
    folders = [write_checkpoint(hub.folder / f"step{n}", "gpt_neox", seed=n) for n in (1, 2)]
    options = {"device": "cpu", "precision": precision, "self_check": False}
    engines = [Engine("lab/model", revision=folder.name, **options) for folder in folders]
    found = [engine.score(ROWS) for engine in engines]
    assert [bundle_of(engine).revision for engine in engines] == ["step1", "step2"]
    assert (found[0]["surprisal_bits"] - found[1]["surprisal_bits"]).abs().mean() > 0.3
    assert len({weights_of(engine).path for engine in engines}) == 2


@pytest.mark.parametrize(
    ("kind", "settings", "options", "message"),
    [
        (
            "llama",
            SEVENTY_BILLION,
            {},
            r"7\d\.\d billion .* \d+\.\d GB of memory and \d+\.\d GB of disk",
        ),
        ("llama", {"model_type": "mamba"}, {}, "recurrent layers"),
        ("llama", {"model_type": "mixtral", "num_local_experts": 8}, {}, "mixture of experts"),
        (
            "llama",
            {"model_type": "llava", "text_config": {"hidden_size": 64}},
            {},
            "more than text",
        ),
        ("llama", {"model_type": "unheard_of"}, {}, "does not know"),
        ("llama", {"model_type": "rwkv"}, {}, "recurrent layers"),
        ("llama", {"model_type": "bloom"}, {}, "causal model of type 'bloom'.*optimum"),
        ("llama", own_code("phi3", "Phi3ForCausalLM"), {}, "of type 'phi3'.*needs PyTorch"),
        ("llama", own_code("falcon", "FalconForCausalLM"), {}, "of type 'falcon'.*needs PyTorch"),
        ("llama", own_code("phi3", "Phi3VForCausalLM"), {}, "trust_remote_code=True"),
        ("llama", own_code("llama", "LlamaForCausalLM"), {}, "trust_remote_code=True"),
        ("llama", {"hidden_act": "gelu_10"}, {}, "hidden_act='gelu_10'.*optimum"),
        ("llama", {"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ("gpt_neo", {}, {"precision": "bf16"}, "attention needs fp32"),
        ("olmo2", {}, {"precision": "bf16"}, "OpenVINO computes"),
        ("gpt2", {}, {"precision": "int8", "device": "cuda"}, "is for the CPU"),
    ],
)
def test_a_refusal_comes_before_the_weights(hub, monkeypatch, kind, settings, options, message):
    monkeypatch.setattr(routes, "find_spec", lambda name: None)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64e9))
    write_checkpoint(hub.folder / "main", kind, **settings)
    with pytest.raises(FastclozeError, match=message):
        Engine("lab/model", **{"device": "cpu"} | options)
    assert "model.safetensors" not in hub.sent


def test_a_full_disk_is_found_before_the_weights(hub, monkeypatch):
    folder = write_checkpoint(hub.folder / "main", "llama")
    size = (folder / "model.safetensors").stat().st_size  # It is downloaded, and then converted.
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1.9 * size))
    with pytest.raises(FastclozeError, match="GB of disk"):
        Engine("lab/model", device="cpu")
    assert "model.safetensors" not in hub.sent
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2.1 * size))
    Engine("lab/model", device="cpu")
    assert "model.safetensors" in hub.sent


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    def refuse(*arguments, **options):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(FastclozeError, match=r"is gated.*hf auth login"):
        Engine("lab/model")


def test_a_long_export_says_how_far_it_is(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_LAYERS_EVERY_SECONDS", 0)
    with caplog.at_level("INFO", "fastcloze"):
        ModelSource(str(checkpoint("llama"))).export(tmp_path / "bundle", ["fp16"])
    assert "Converting the weights: layer 2 of 3" in caplog.text
    assert "reference scores in fp32: layer 3 of 3" in caplog.text
