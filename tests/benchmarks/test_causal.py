"""gpt2 on the CPU: against minicons and a tuned PyTorch loop, in integers, and on long texts."""

import re
import time
from contextlib import suppress
from statistics import median

import polars as pl
import psutil
import pyarrow.parquet as pq
import pytest

from fastcloze import Engine
from fastcloze.bench import machine
from fastcloze.bench.measure import results_of
from fastcloze.bench.peers import race
from fastcloze.bench.workloads import Sentences, built_in
from tests.benchmarks.racing import (
    LEVEL,
    assert_leads,
    default_and_fp32,
    leads_of,
    run_race,
)
from tests.support.causal_variants import NEO
from tests.support.helpers import FASTCLOZE, research_data
from tests.support.internals import encoder_of, executor_of

GPT2 = "openai-community/gpt2"
OTHERS = ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]
SLOW_PEER_SECONDS = 5  # A peer that needs longer gets only the first rows.


@pytest.mark.parametrize(
    ("model", "name", "count", "least"),
    [(GPT2, "text", 6, 1.2), (GPT2, "completions", 800, 8), (NEO, "text", 6, 1.2)],
)
def test_the_lead(model, name, count, least, record, tmp_path):
    engines, file = default_and_fp32(model), tmp_path / "rows.parquet"
    engine = engines[-1]
    workload = built_in(name, Sentences(encoder_of(engine)), encoder_of(engine).sizes.n_layers)
    workload.write(file, count)
    reference = results_of(executor_of(engine), workload.task, pq.read_table(file)[:200])
    peers = race.peers_for(executor_of(engine).setup.device, workload.peer_method)
    lines = run_race(engines, peers, workload, file, reference, SLOW_PEER_SECONDS)

    leads = {own: leads_of(lines[f"fastcloze, {own}"], lines) for own in ("int16", "fp32")}
    record(
        {"lead": leads, "lines": lines}
        | machine.describe(executor_of(engine).setup.device, race.PACKAGES)
    )
    for line in (line for line in lines.values() if line["precision"] == "fp32"):
        error = line["error_against_fp32"]
        assert (error["max"] < 0.002, error["rows_not_finite"]) == (True, 0), line["name"]
    assert leads["fp32"]["tuned loop, fp32"] >= LEVEL
    # The tuned loop shares a context among its targets, as we do. The other peers do not.
    assert min(n for peer, n in leads["int16"].items() if "tuned" not in peer) >= least
    assert_leads(leads["int16"], over_fp32=1.2)


@pytest.mark.parametrize(
    "model", [GPT2, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)]
)
def test_the_integer_precisions_on_provo(model, record):
    words = pl.read_csv(research_data("provo/published_gpt2.tsv"), separator="\t")[
        "text_id", "word"
    ]
    engines = {
        name: Engine(model, device="cpu", precision=name) for name in ("fp32", "int16", "int8")
    }
    seconds, bits = {name: [] for name in engines}, {}
    for _ in range(4):  # The first round warms them up.
        for name, engine in engines.items():
            started = time.perf_counter()
            bits[name] = engine.words(words, text_column="word", by="text_id")["surprisal_bits"]
            seconds[name].append(time.perf_counter() - started)
    rates = {name: len(words) / median(times[1:]) for name, times in seconds.items()}
    errors = {name: (found - bits["fp32"]).abs() for name, found in bits.items()}
    record({name: [rates[name], errors[name].mean(), errors[name].max()] for name in engines})
    assert not any(found.null_count() for found in errors.values())
    assert errors["int16"].mean() <= (0.002 if model == GPT2 else 0.005)
    if model == GPT2:  # The others have no further target, and their figures are only recorded.
        assert errors["int8"].mean() <= 0.05
        assert rates["int16"] >= 1.45 * rates["fp32"]
        assert rates["int8"] >= 1.5 * rates["fp32"]


@pytest.mark.full
def test_ten_times_the_words_in_one_text(record, tmp_path):
    engine, file = Engine(GPT2, device="cpu"), tmp_path / "rows.parquet"
    Sentences(encoder_of(engine)).write("text", file, 500)
    words, runs = " ".join(pl.read_parquet(file)["text"]).split(), {}
    for count in 10_000, 100_000:
        pl.DataFrame({"text": [" ".join(words[:count])]}).write_parquet(file)
        out, messages = tmp_path / f"{count}.parquet", tmp_path / "messages.txt"
        options = ["--model", GPT2, "--device", "cpu", "--precision", "fp32", "--out", out]
        with messages.open("w") as stderr:
            process, peak = psutil.Popen([*FASTCLOZE, "words", file, *options], stderr=stderr), 0
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, *(member.memory_info().rss for member in family))
                time.sleep(0.05)
        assert process.returncode == 0, messages.read_text()
        assert pl.read_parquet(out)["surprisal_bits"].count() == count
        seconds = float(re.search(r" in ([\d.]+) s", messages.read_text())[1])
        runs[count] = {"seconds": seconds, "peak_gb": peak / 2**30}
    ratio = runs[100_000]["seconds"] / runs[10_000]["seconds"]
    record({"runs": runs, "ratio": ratio})
    assert ratio <= 11
    assert runs[100_000]["peak_gb"] < 2
