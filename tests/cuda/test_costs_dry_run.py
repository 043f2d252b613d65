"""What a run holds on the GPU, how it is padded, and what it copies."""

from weakref import WeakSet

import numpy as np
import pytest

from fastcloze.models.batch import Outputs
from fastcloze.runtime.backends import OutOfMemoryError
from fastcloze.runtime.backends.onnx_cpu import typed_out_of_memory
from fastcloze.runtime.backends.onnx_cuda import _SessionsByKind
from tests.cuda.test_engine_dry_run import run_cases
from tests.support import checkpoints
from tests.support.causal_variants import open_network
from tests.support.checkpoints import HIDDEN, LAYERS, WINDOW, long_context, write_checkpoint
from tests.support.dry_run import copied_back_bytes, is_attention, needs_dry_run, number

pytestmark = needs_dry_run

N_WORDS = 7
TEXT = {"text": ["a dog saw the cat with her."]}  # Each word is one token in both vocabularies.
PAST_THE_WINDOW = 2 * WINDOW + 2


def test_streams_and_handles_do_not_grow_with_the_layers(tmp_path, monkeypatch):
    texts = [{"context": [long_context(n, n - 3)], "target": ["dog"]} for n in (8, 100)]
    texts += [{"context": ["a dog saw the ___ .", "a dog saw her ___ ."], "target": "cat"}]
    cases = {}
    for kind in "llama", "modernbert":
        for n_layers in 2, 32:
            monkeypatch.setattr(checkpoints, "LAYERS", n_layers)
            settings = {"num_hidden_layers": n_layers, "max_position_embeddings": 256}
            model = write_checkpoint(tmp_path / f"{kind}{n_layers}", kind, **settings)
            cases[f"{kind} {n_layers}"] = ["handles", model, texts]
    found = run_cases(cases, tmp_path)
    for kind in "llama", "modernbert":
        for few, many in zip(found[f"{kind} 2"], found[f"{kind} 32"], strict=True):
            assert 0 < many <= few + 4  # A second batch in flight may or may not get its own.


@pytest.fixture(scope="module")
def traces(trace, checkpoint):
    tagged = {"text": ["a " * PAST_THE_WINDOW + "<strong>dog</strong>"]}
    runs = {"embed": [checkpoint("gemma3_text"), {}, "embed", tagged, {"layers": "2"}]}
    for kind in "gpt2", "bert":
        for name in "lens", "layers":
            options = {name: "all", "surprisal_only": True}
            runs[f"{kind} {name}"] = [checkpoint(kind), {}, "words", TEXT, options]
        measures = {"temperature": [0.5, 1.5, 2, 2.5, 3], "renyi": [0.5, 2]}
        runs[f"{kind} default"] = [checkpoint(kind), {}, "words", TEXT, {}]
        runs[f"{kind} measures"] = [checkpoint(kind), {}, "words", TEXT, measures]
    return trace(80, runs)


def test_causal_embed_is_padded_to_8_tokens_and_stays_fused_past_a_window(traces):
    first = next(event for event in traces["embed"] if event.startswith("gemm"))
    assert number(first, "m") == 32  # The start token and 27 words.
    assert len(list(filter(is_attention, traces["embed"]))) == 2


@pytest.mark.parametrize(("kind", "n_readouts"), [("gpt2", N_WORDS + 1), ("bert", 2 * N_WORDS)])
def test_no_logits_leave_the_gpu_with_every_layer_of_every_word(traces, kind, n_readouts):
    """A word's vector is read at its own token, and its score at a mask or at the one before."""
    n_states = LAYERS + 1
    assert copied_back_bytes(traces[f"{kind} lens"]) == 4 * N_WORDS * n_states
    assert copied_back_bytes(traces[f"{kind} layers"]) == 4 * n_readouts * (1 + n_states * HIDDEN)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_temperatures_take_no_further_launch_and_one_number_each(traces, kind):
    default, measures = traces[f"{kind} default"], traces[f"{kind} measures"]
    launches = [[e for e in log if e.startswith(("kernel", "gemm"))] for log in (default, measures)]
    assert launches[0] == launches[1]
    assert copied_back_bytes(measures) - copied_back_bytes(default) == 4 * 7 * N_WORDS


def test_the_logits_are_not_copied_within_the_gpu_either(traces):
    log = traces["gpt2 lens"]
    copies = [number(event, "bytes") for event in log if event.startswith("copy d2d")]
    n_logits = len(checkpoints.CAUSAL_VOCABULARY) + -len(checkpoints.CAUSAL_VOCABULARY) % 64
    assert any(e.startswith(f"gemm m={N_WORDS} n={n_logits} ") for e in log)
    assert not {2 * N_WORDS * n_logits, 2 * N_WORDS * n_logits * LAYERS} & set(copies)


def test_idle_sessions_are_closed_before_a_batch_is_given_up(checkpoint):
    class Session:
        def run(self, feed):
            if len(opened) > 1:  # The memory holds only one workspace.
                raise OutOfMemoryError
            return {"length": feed["input_ids"].shape[1]}

    def open_session(graph, is_short):
        opened.add(session := Session())
        return session

    opened, body = WeakSet(), open_network(checkpoint("bert"), "fp16").body(Outputs(log_prob=True))
    sessions = _SessionsByKind(body, open_session, frozenset())
    for length in 8, 100, 8:
        assert sessions.run({"input_ids": np.zeros((1, length))}) == {"length": length}


@pytest.mark.parametrize(
    ("cause", "kind"),
    [("", OutOfMemoryError), ("CUDA failure 700: an illegal memory access", RuntimeError)],
)
def test_a_cuda_call_whose_cause_another_thread_erased_is_tried_again(cause, kind):
    call = "onnxruntime::CudaCall(ERRTYPE, const char*) [with ERRTYPE = cudaError; Status = void]"
    with pytest.raises(kind), typed_out_of_memory():
        raise RuntimeError(f"{call} {cause}\n\n")
