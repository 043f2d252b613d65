"""Random Llamas of real sizes, saved in bf16: an export's memory, and a GPU run's cache."""

import json
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

from tests.support.checkpoints import write_causal_tokenizer
from tests.support.dry_run import dry_run, needs_dry_run
from tests.support.helpers import EXAMPLES, FASTCLOZE

# Llama 3.2 1B and Llama 3.1 8B: the hidden size, the wide one, the layers, and whether it is tied.
SHAPES = {"1B": (2048, 8192, 16, True), "8B": (4096, 14_336, 32, False)}
VOCABULARY = 128_256


def write_llama(folder, size):
    hidden, wide, n_layers, is_tied = SHAPES[size]
    pool = (np.random.default_rng(0).standard_normal(1 << 24) / 50).astype(ml_dtypes.bfloat16)
    parts = [{"model.embed_tokens": (VOCABULARY, hidden), "model.norm": (hidden,)}]
    parts += [{"lm_head": (VOCABULARY, hidden)}] * (not is_tied)
    layer = {f"self_attn.{n}_proj": (hidden // (4 if n in "kv" else 1), hidden) for n in "qkvo"}
    layer |= {"mlp.gate_proj": (wide, hidden), "mlp.up_proj": (wide, hidden)}
    layer |= {"mlp.down_proj": (hidden, wide), "input_layernorm": (hidden,)}
    layer |= {"post_attention_layernorm": (hidden,)}
    parts += [{f"model.layers.{n}.{k}": v for k, v in layer.items()} for n in range(n_layers)]
    files = {}
    folder.mkdir()
    for number, shapes in enumerate(parts):
        tensors = {}
        for name, shape in shapes.items():  # Each begins elsewhere, so that no two are equal.
            files[f"{name}.weight"] = f"model-{number}.safetensors"
            tensors[f"{name}.weight"] = np.resize(pool[len(files) :], shape) + pool.dtype.type(
                len(shape) == 1
            )
        save_file(tensors, folder / f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = {"model_type": "llama", "hidden_size": hidden, "intermediate_size": wide}
    config |= {"num_hidden_layers": n_layers, "num_attention_heads": 32, "num_key_value_heads": 8}
    config |= {"vocab_size": VOCABULARY, "tie_word_embeddings": is_tied, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131_072}))
    write_causal_tokenizer(folder)
    return size_of(folder)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def peak_unmapped_bytes(command, cache):
    environment, peak = os.environ | {"FASTCLOZE_CACHE": str(cache)}, 0
    process = psutil.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):
            for member in process, *process.children(recursive=True):
                status = Path(f"/proc/{member.pid}/status").read_text()
                peak = max(peak, 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
        time.sleep(0.02)
    assert process.returncode == 0
    return peak


@needs_dry_run
@pytest.mark.full
@pytest.mark.parametrize("size", SHAPES)
def test_a_large_llama(size, record, tmp_path):
    model, cache = tmp_path / "model", tmp_path / "cache"
    n_bytes, found = write_llama(model, size), {}
    commands = {
        "export": [*FASTCLOZE, "export", model, "--precision", "fp16", "-o", tmp_path / "b"]
    }
    # The dry run's device gives only zeros, which the self-check would refuse.
    run = ["score", EXAMPLES / "cloze.csv", "-m", model, "--device", "cuda", "--no-self-check"]
    commands["run"] = [*dry_run("--memory-mb", 24_000), *FASTCLOZE, *run]
    for name in ["export", "run"] if size == "1B" else ["run"]:
        started = time.perf_counter()
        found[f"{name}_memory"] = peak_unmapped_bytes(commands[name], cache) / n_bytes
        found[f"{name}_seconds"] = time.perf_counter() - started
    record(found := found | {"checkpoint_gb": n_bytes / 1e9, "cache": size_of(cache) / n_bytes})
    assert found.get("export_memory", found["run_memory"]) < 0.75
    assert found["cache"] <= 1.1
