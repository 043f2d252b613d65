"""Models that run in PyTorch, against minicons. Their weights are random, and their sizes small."""

import pyarrow.parquet as pq
import pytest
import torch
import transformers

from fastcloze import Engine
from fastcloze.bench.measure import results_of
from fastcloze.bench.peers import race
from fastcloze.bench.workloads import Sentences, built_in
from tests.benchmarks.racing import leads_of, rate, run_race
from tests.benchmarks.test_causal import GPT2, SLOW_PEER_SECONDS
from tests.support.internals import encoder_of, executor_of
from tests.support.revisions import REVISIONS

SIZES = {"hidden_size": 512, "num_hidden_layers": 6, "bos_token_id": 50256, "eos_token_id": 50256}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 512}
SETTINGS = {"mamba": {}, "olmoe": EXPERTS | {"num_attention_heads": 8, "num_key_value_heads": 8}}


@pytest.fixture(scope="module", params=SETTINGS)
def engine(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("slow"), request.param
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, revision=REVISIONS[GPT2])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), **SIZES, **SETTINGS[kind]
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return Engine(folder, device="cpu")


@pytest.mark.parametrize(("name", "count"), [("text", 8), ("completions", 200)])
def test_the_route_is_as_fast_as_minicons(engine, name, count, record, tmp_path):
    executor, encoder, file = executor_of(engine), encoder_of(engine), tmp_path / "rows.parquet"
    workload = built_in(name, Sentences(encoder), encoder.sizes.n_layers)
    workload.write(file, count)
    reference = results_of(executor, workload.task, pq.read_table(file)[:200])
    peers = race.peers_for(executor.setup.device, workload.peer_method)
    minicons = [peer for peer in peers if peer.name == "minicons"]
    lines = run_race([engine], minicons, workload, file, reference, SLOW_PEER_SECONDS)

    (lead,) = leads_of(lines["fastcloze, fp32"], lines).values()
    error = lines["minicons, fp32"]["error_against_fp32"]["max"]
    record({"lead": lead, "error": error} | {name: rate(line) for name, line in lines.items()})
    assert error < 0.001
    assert lead >= 1
