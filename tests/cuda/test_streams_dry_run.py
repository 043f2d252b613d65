"""The order of streams, CUDA's errors and our kernel's launch. Both runtimes run these tests."""

import re

import pytest

from tests.cuda.test_engine_dry_run import run_cases
from tests.support.dry_run import needs_dry_run, unordered_work

pytestmark = needs_dry_run

N_BATCHES = 1200  # With an IOBinding, about one in 70 overtook its inputs.
ALLOC_FAILED, INTERNAL_ERROR = 3, 14  # cuBLAS's statuses.


@pytest.fixture(scope="module")
def found(tiny_model, checkpoint, tmp_path_factory):
    cases = {
        "in flight": ["two_in_flight", tiny_model, N_BATCHES],
        "causal": ["two_in_flight", checkpoint("gpt2"), 20],
        "self-check": ["self_check_threads", tiny_model],
        "no memory": ["failing_handle", tiny_model, ALLOC_FAILED],
        "thrown": ["failing_handle", tiny_model, INTERNAL_ERROR],
        "no memory to check": ["failing_handle_in_the_self_check", tiny_model, ALLOC_FAILED],
        "thrown in the check": ["failing_handle_in_the_self_check", tiny_model, INTERNAL_ERROR],
        "no nvrtc": ["without_nvrtc", tiny_model],
        "bad launches": ["bad_launches", tiny_model],
    }
    return run_cases(cases, tmp_path_factory.mktemp("streams"))


def test_no_kernel_reads_a_copy_that_it_is_not_ordered_after(found):
    assert found["in flight"] == [N_BATCHES, 2, []]
    assert found["causal"][2] == []


def test_work_that_overtakes_a_copy_is_noticed(tmp_path):
    ordered = ["7 a0 copy h2d bytes=8 blocking=0", "7 a0 sync stream", "7 b0 gemm m=1"]
    overtaking = ["8 a0 copy h2d bytes=8 blocking=0", "8 0 sync stream", "8 c0 kernel grid=1"]
    (tmp_path / "log").write_text("".join(f"1 0 {line}\n" for line in ordered + overtaking))
    assert unordered_work(tmp_path / "log") == ["1 0 8 c0 kernel grid=1"]


def test_the_self_check_has_two_batches_in_flight(found):
    assert found["self-check"] == 2


def test_the_batch_is_halved_when_cublas_lacks_memory(found):
    n_scored, batch_tokens = found["no memory"]
    assert n_scored == 9
    assert batch_tokens < 32_768


def test_a_thrown_error_keeps_its_cause(found):
    assert re.match(r"The model failed on cuda:0: CUBLAS failure 14: \w", found["thrown"])
    assert "ERRTYPE" not in found["thrown"]


def test_the_kernels_self_check_explains_both(found):
    assert "does not fit in the free memory" in found["no memory to check"][0]
    assert (
        "fused head cannot be used on cuda:0: CUBLAS failure 14" in found["thrown in the check"][1]
    )


def test_without_nvrtc_the_run_goes_on_with_the_plain_head_and_says_so(found):
    n_scored, is_fused, notices = found["no nvrtc"]
    assert (n_scored, is_fused) == (1, False)
    assert re.search("NVRTC does not load .* goes on with the plain head", notices)


def test_a_launch_is_checked_for_its_grid_pointers_and_context(found):
    sound, *others = found["bad launches"]
    codes = [int(re.search(r"CUDA failure (\d+) in cuLaunchKernel", text)[1]) for text in others]
    # In cuda.h, 700 is an illegal address and 201 an invalid context. 9 is an empty grid.
    assert (sound, codes) == (None, [9, 700, 700, 700, 201])
