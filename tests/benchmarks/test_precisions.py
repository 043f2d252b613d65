"""Speed against error on the CPU: our precisions and the fastest peers, on the published rows.

The rows are the priming stimuli of Misra, Ettinger and Rayz, and the errors are taken against the
probabilities that they published. A speed target holds only on a CPU with the instructions for it.
"""

import time

import polars as pl
import pytest

from fastcloze import Engine, kernels
from fastcloze.bench import machine, report
from fastcloze.bench.peers import race
from fastcloze.bench.workloads import from_source
from fastcloze.engine.tasks.score import Score
from fastcloze.export.calibration import int8_tensors
from fastcloze.models.precisions import PRECISIONS
from fastcloze.runtime.device import Device, count_cores, cpu_flags
from fastcloze.tables.read.source import open_source
from tests.benchmarks.racing import (
    LEVEL,
    assert_leads,
    leads_of,
    rate,
    run_race,
    speed_against_error,
)
from tests.support.helpers import BASE, research_data
from tests.support.internals import bundle_of, executor_of, weights_of

N_TRIPLES = 80  # Each gives three rows: unprimed, related and unrelated.
PEERS = {"tuned loop", "OpenVINO", "CTranslate2"}
# The default's speed as a multiple of fp32's. With plain AVX-512 the two multiply equally fast.
DEFAULT_TO_FP32 = {
    "avx512_vnni_amd": 2.4,
    "avx512_vnni": 1.9,
    "avx_vnni": 1.9,
    "avx2": 1.55,
    "avx512": LEVEL,
}


def published_rows():
    table = pl.read_csv(research_data("priming/published_bert-base-uncased.csv"))
    table = table.unique("isolated_context", keep="first", maintain_order=True)
    table = table.sample(N_TRIPLES, seed=0)
    return pl.concat(
        table.select(
            context=f"{kind}_context", target="target", bits=-pl.col(f"{kind}_probability").log(2)
        )
        for kind in ("isolated", "related", "unrelated")
    )


@pytest.fixture(scope="module")
def lines(results, tmp_path_factory):
    rows, file = published_rows(), tmp_path_factory.mktemp("race") / "rows.parquet"
    rows.drop("bits").write_parquet(file)
    precisions = [None, "fp32", "int8", *["bf16"] * machine.is_fast_here("bf16")]
    engines = [Engine(BASE, device="cpu", precision=name) for name in precisions]
    device, workload = (
        executor_of(engines[0]).setup.device,
        from_source(open_source(file, {}), Score()),
    )
    peers = [peer for peer in race.peers_for(device, "surprisal") if peer.name in PEERS]
    found = run_race(engines, peers, workload, file, rows["bits"].to_numpy(), rounds=9)
    setting = {"hardware": machine.describe(device), "threads_used": count_cores()}
    title = report.title(setting | {"model": BASE, "random_weights": False})
    speed_against_error(results / "speed-against-error", list(found.values()), title)
    return found


def require_instructions(precision):
    if not machine.is_fast_here(precision):
        pytest.skip(f"this CPU has none of {', '.join(PRECISIONS[precision].fast_with)}")


def test_every_tool_in_fp32_gives_the_published_scores(lines, record):
    record({"lines": lines} | machine.describe(Device(), race.PACKAGES))
    exact = [line for line in lines.values() if line["precision"] == "fp32"]
    assert max(line["error_against_fp32"]["max"] for line in exact) < 0.001
    assert not any(line["error_against_fp32"]["rows_not_finite"] for line in lines.values())


def test_the_error_of_the_default(lines):
    error = lines["fastcloze, int16"]["error_against_fp32"]
    assert (error["mean"] <= 0.002, error["max"] <= 0.02) == (True, True)


def test_the_speed_of_the_default(lines, record):
    default = lines["fastcloze, int16"]
    to_fp32 = rate(default) / rate(lines["fastcloze, fp32"])
    record({"to_fp32": to_fp32, "lead": (leads := leads_of(default, lines))})
    assert to_fp32 >= DEFAULT_TO_FP32[kernels.instruction_set()]
    assert_leads(leads, over_fp32=1.25)


def test_fp32_is_level_with_the_tuned_loop(lines):
    assert rate(lines["fastcloze, fp32"]) >= LEVEL * rate(lines["tuned loop, fp32"])


def test_the_error_of_int8(lines):
    assert lines["fastcloze, int8"]["error_against_fp32"]["mean"] <= 0.055


def test_the_speed_of_int8(lines):
    ours, has_vnni = rate(lines["fastcloze, int8"]), machine.is_fast_here("int8")
    assert ours >= (2.9 if has_vnni else 1.7) * rate(lines["fastcloze, fp32"])


def test_the_lead_of_int8_over_ctranslate2(lines):
    require_instructions("int8")
    assert rate(lines["fastcloze, int8"]) >= 1.3 * rate(lines["CTranslate2, int8"])


def test_calibrating_takes_no_longer_than_1500_rows_in_fp32(lines, record):
    engine = Engine(BASE, device="cpu", precision="fp32")
    bundle, fp32 = bundle_of(engine), weights_of(engine, "fp32")
    started = time.perf_counter()
    dict(
        int8_tensors(
            bundle.architecture, fp32, bundle.load_tokenizer(), bundle.special, count_cores()
        )
    )
    n_rows = (time.perf_counter() - started) * rate(lines["fastcloze, fp32"])
    record({"as_long_as_rows": n_rows})
    assert n_rows <= 1500


def test_the_error_of_bf16(lines):
    require_instructions("bf16")  # Without them it does not run at all.
    assert lines["fastcloze, bf16"]["error_against_fp32"]["mean"] <= 0.04


def test_the_speed_of_bf16(lines):
    if "amx_bf16" not in cpu_flags():
        pytest.skip("bf16 has a target only with AMX")
    ours = rate(lines["fastcloze, bf16"])
    assert ours >= 1.9 * rate(lines["fastcloze, fp32"])
    assert ours > max(rate(lines["tuned loop, bf16"]), rate(lines["OpenVINO, bf16"]))
