"""The benchmarks still run. Nothing here judges a time."""

import pytest

from benchmarks import host, llama_cpp, soak
from mmexport.diagnostics.bench import Timing
from tests.stand_ins.idle import IdleCuda

pytestmark = pytest.mark.slow


def test_with_an_idle_gpu_a_greedy_token_is_one_launch_and_one_wait(bundle):
    with host.idle_model(bundle("qwen2_vl", "fp16"), cuda := IdleCuda()) as model:
        assert host.calls_per_token(model, cuda, host.SETTINGS["greedy"]) == 2


def test_a_short_soak_loses_no_request(bundle, tmp_path):
    outcomes, counted, _ = soak.soak(bundle("qwen2_vl").folder, tmp_path, 400)
    assert outcomes == {"answered": 320, "refused": 40, "left": 40}
    assert (counted["ok"] + counted["cancelled"], counted["invalid"]) == (360, 40)
    assert counted["cancelled"]


def test_llama_cpp_is_timed_by_its_log_and_refused_with_other_tiles_than_ours():
    tile = "mtmd batch encoding done in 2000 ms\n"
    totals = (
        "print: prompt eval time =    4500.00 ms /   144 tokens\n"
        "print:        eval time =     630.00 ms /    63 runs (  100.00 tokens per second)\n"
    )
    assert llama_cpp.timing_in(2 * tile + totals, 64, 2) == Timing(0, 4, 0.5, 4.5, 100, 5.13)
    with pytest.raises(SystemExit, match="13 tiles"):
        llama_cpp.timing_in(13 * tile + totals, 64, 2)
