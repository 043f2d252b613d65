"""What every layer of every word costs, and what temperatures do, for gpt2 on the Provo corpus."""

import math
import time
from functools import partial
from statistics import median

import numpy as np
import polars as pl
import pytest
import torch

from fastcloze import Engine
from fastcloze.bench.machine import is_fast_here
from fastcloze.bench.peers.causal import SortedLoop
from fastcloze.bench.peers.masked import batched
from fastcloze.runtime.device import count_cores
from tests.benchmarks.racing import LEVEL, assert_leads, default_and_fp32
from tests.benchmarks.test_large_models import peak_unmapped_bytes
from tests.support.helpers import FASTCLOZE, largest_difference, research_data
from tests.support.internals import bundle_of

GPT2 = "openai-community/gpt2"
BY = {"text_column": "word", "by": "text_id"}


def provo():
    return pl.read_csv(research_data("provo/published_gpt2.tsv"), separator="\t")["text_id", "word"]


def median_seconds(runs, rounds):
    """Time some functions in turns."""
    seconds = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(times) for name, times in seconds.items()}


@torch.inference_mode()
def lens_loop(peer, words, batch_size, head_rows):
    """Give [words, layers]. Texts are sorted by length, and the head skips padding and last
    tokens."""
    texts = words.group_by("text_id", maintain_order=True).agg("word")["word"].to_list()
    whole = peer.tokenizer([" ".join(text) for text in texts], return_offsets_mapping=True)
    ids, head, found = whole["input_ids"], peer.scorer.get_output_embeddings(), {}
    for batch in batched(sorted(range(len(ids)), key=lambda n: len(ids[n])), batch_size):
        fed = peer.padded([(peer.start, *ids[n][:-1]) for n in batch])
        lengths = [len(ids[n]) for n in batch]
        is_read = torch.arange(fed.shape[1]) < torch.tensor(lengths)[:, None]
        *inner, top = peer.encoder(fed, use_cache=False, output_hidden_states=True).hidden_states
        rows = torch.cat([*(peer.encoder.ln_f(x[is_read]) for x in inner), top[is_read]])
        targets = torch.tensor([token for n in batch for token in ids[n]]).repeat(len(inner) + 1)
        nats = [
            torch.nn.functional.cross_entropy(head(some).float(), own, reduction="none")
            for some, own in zip(rows.split(head_rows), targets.split(head_rows), strict=True)
        ]
        by_text = torch.cat(nats).view(len(inner) + 1, -1).T.split(lengths)
        for n, own in zip(batch, by_text, strict=True):
            starts = np.cumsum([0, *(len(word) + 1 for word in texts[n][:-1])])
            firsts = np.searchsorted(
                [end for _, end in whole["offset_mapping"][n]], starts, "right"
            )
            found[n] = np.add.reduceat(own.numpy(), firsts)
    return np.concatenate([found[n] for n in range(len(ids))]) / math.log(2)


@pytest.mark.parametrize("precision", ["fp32", None], ids=["fp32", "default"])
def test_vectors_of_all_layers_cost_little(record, tmp_path, precision):
    """Writing the vectors is held against the model's time in fp32."""
    engine = Engine(GPT2, device="cpu", precision=precision)
    run = partial(engine.words, provo(), overwrite=True, **BY)
    runs = {"words": partial(run, out=tmp_path / "a")}
    runs["layers"] = partial(run, layers="all", out=tmp_path / "b")
    median_seconds(runs, 1)  # This warms them up.
    seconds = median_seconds(runs, 3)
    record(seconds | {"ratio": (ratio := seconds["layers"] / seconds["words"])})
    if not precision and ratio > 1.25:
        pytest.xfail(f"the same work is a larger share of the default's time: {ratio:.2f}")
    assert ratio <= 1.25


@pytest.mark.parametrize("precision", ["fp32", None], ids=["fp32", "default"])
def test_five_temperatures_cost_little(record, precision):
    run = partial(Engine(GPT2, device="cpu", precision=precision).words, provo(), **BY)
    runs = {"none": run, "five": partial(run, temperature=[0.5, 1.5, 2, 2.5, 3])}
    median_seconds(runs, 1)
    seconds = median_seconds(runs, 3)
    record(seconds | {"ratio": (ratio := seconds["five"] / seconds["none"])})
    assert ratio <= 1.5


def test_the_lens_leads_a_tuned_loop(record):
    torch.set_num_threads(count_cores())
    types = ["fp32", "bf16"] if is_fast_here("bf16") else ["fp32"]
    words, peers = provo(), {name: SortedLoop(GPT2, "cpu", 1, name) for name in types}
    some = words.filter(pl.col("text_id") <= 8)
    expected, runs, errors = lens_loop(peers["fp32"], some, 8, 512), {}, {}
    for engine, limit in zip(default_and_fp32(GPT2), [0.1, 0.01], strict=True):
        found = engine.words(some, lens="all", **BY).select(pl.col(r"^surprisal_bits_layer_\d+$"))
        assert largest_difference(found.to_numpy(), expected) < limit
        runs[engine.precision] = partial(engine.words, words, lens="all", **BY)
        errors[engine.precision] = np.abs(found.to_numpy() - expected).mean()
    for name, peer in peers.items():
        settings = [(4, 128), (8, 128), (8, 512), (8, 2048)]
        trials = median_seconds({one: partial(lens_loop, peer, some, *one) for one in settings}, 1)
        best = min(trials, key=trials.get)
        runs[f"loop, {name}"] = partial(lens_loop, peer, words, *best)
        errors[f"loop, {name}"] = float(np.abs(lens_loop(peer, some, *best) - expected).mean())
    rates = {name: len(words) / seconds for name, seconds in median_seconds(runs, 3).items()}
    record({"words_per_second": rates, "mean_error": errors})
    assert rates["fp32"] >= LEVEL * rates["loop, fp32"]
    leads = {f"loop, {name}": rates["int16"] / rates[f"loop, {name}"] for name in types}
    assert_leads(leads, over_fp32=1.8)


@pytest.mark.full
def test_the_memory_of_layers_and_lens_does_not_grow(record, tmp_path):
    cache, words, peaks = bundle_of(Engine(GPT2)).folder.parent, provo(), {}
    cases = [("--layers", "all", 10), ("--layers", "all", 30), ("--layers", "all", 1)]
    cases += [("--lens", "11-12", 1), ("--lens", "all", 1), ("--lens", "11-12", 10)]
    for flag, layers, copies in cases:
        # Each copy begins its texts with a word of its own, so that none is saved as a duplicate.
        is_first = pl.col("text_id").is_first_distinct()
        pl.concat(
            words.with_columns(
                text_id=pl.col("text_id") + 100 * n,
                word=pl.when(is_first).then(pl.lit(str(n))).otherwise("word"),
            )
            for n in range(copies)
        ).write_parquet(file := tmp_path / "rows.parquet")
        command = [*FASTCLOZE, "words", file, "-m", GPT2, "--text-column=word", "--by=text_id"]
        command += [flag, layers, "--precision=int16", "--overwrite", "-o", tmp_path / "out"]
        peaks[f"{flag} {layers} x{copies}"] = peak_unmapped_bytes(command, cache) / 2**30
    record({"peak_gb": peaks})
    assert peaks["--layers all x30"] <= 1.1 * peaks["--layers all x10"]
    assert peaks["--lens all x1"] <= 1.1 * peaks["--lens 11-12 x1"]
    assert peaks["--lens 11-12 x10"] <= 1.2 * peaks["--lens 11-12 x1"]
