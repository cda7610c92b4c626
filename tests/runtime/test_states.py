"""Recurrent states stay right through prefix reuse, slots that change hands and batches."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from mmexport import MMExportError, Pipeline
from mmexport.runtime.enums import Target
from mmexport.runtime.runners.component import Binding
from mmexport.runtime.runners.probe import check_probe
from mmexport.runtime.runners.step import DecodeStep
from tests.helpers import source_model
from tests.helpers.running import on_cpu
from tests.helpers.support import CAT, ask, photo, say

SETTINGS = {"max_new_tokens": 20, "ignore_eos": True}
STORY = "".join(f"{number} cats, " for number in range(70))  # longer than one prefill chunk


@pytest.fixture(params=["cpu", "cuda", "tensorrt-rtx"])
def pipeline(request, bundle):
    built = bundle("qwen3_5")
    if request.param != "cpu":
        request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    return Pipeline(built.folder, target=request.param)


@pytest.fixture
def answer(pipeline, checkpoint):
    def checked(messages):
        result = pipeline.generate(messages, **SETTINGS)
        expected = source_model.answer(checkpoint("qwen3_5"), messages, 20, eos_token_id=None)
        assert result.token_ids == expected.token_ids
        return result

    return checked


def test_a_prefix_is_reused_only_up_to_a_saved_state(answer):
    first = ask("Describe the picture, then say what differs.", photo(CAT))
    alone = answer(first)
    assert alone.cached_tokens == 0
    assert alone.prompt_tokens - 32 <= answer(first).cached_tokens < alone.prompt_tokens
    follow_up = answer([*first, say("A cat."), *ask("And then?")])
    assert follow_up.cached_tokens >= 32
    assert not follow_up.tower_seconds


def test_a_shared_start_is_reused_once_it_has_been_seen_to_branch(answer):
    results = [answer([say(STORY[:200], "system"), *ask(each * 40)]) for each in "xyz"]
    assert results[-1].cached_tokens >= 160


def test_sequences_that_join_and_leave_a_batch_keep_their_own_states(pipeline, checkpoint):
    jobs = [(ask(STORY[:length]), count) for length, count in [(9, 40), (580, 3), (1, 9), (70, 25)]]

    def tokens(job):
        return pipeline.generate(job[0], max_new_tokens=job[1], ignore_eos=True).token_ids

    folder = checkpoint("qwen3_5")
    expected = [source_model.answer(folder, *job, eos_token_id=None).token_ids for job in jobs]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(tokens, jobs * 2)) == expected * 2


def test_an_onnx_runtime_without_their_kernel_is_named(bundle, monkeypatch):
    folder = bundle("qwen3_5").folder
    monkeypatch.setattr("onnxruntime.__version__", "1.25.0")
    with pytest.raises(MMExportError, match=r"1.25.0 is too old .* install 1.26"):
        Pipeline(folder, target="cpu")


@pytest.mark.parametrize("states", [1, 2])
def test_a_shared_start_outlasts_the_ends_of_its_prompts(bundle, states):
    folder = bundle("qwen3_5").folder
    pipeline = Pipeline(folder, target="cpu", prefix_cache=10**6)
    pipeline._executor.scheduler._prefixes._most_states = states
    for side in (90, 120, 150, 180):
        messages = [say(STORY[:180], "system"), *ask("x" * 50, photo(CAT, (side, 150)))]
        result = pipeline.generate(messages, max_new_tokens=1)
    assert result.cached_tokens >= 160


def lose_a_steps_state(monkeypatch):
    run = DecodeStep.run

    def forgetful(self):
        states = {n: t.read() for n, t in self.binding.tensors.items() if "past_recurrent" in n}
        run(self)
        for name, values in states.items():
            self.binding.tensors[name].fill(values)

    monkeypatch.setattr(DecodeStep, "run", forgetful)


def lose_the_media(monkeypatch):
    run = Binding.run
    blind = lambda self, given: run(self, {**given, "media_rows": 0 * given["media_rows"]})  # noqa: E731
    monkeypatch.setattr(Binding, "run", blind)


@pytest.mark.parametrize("fault", [lose_a_steps_state, lose_the_media])
@pytest.mark.parametrize("scheme", [None, pytest.param("int4", marks=pytest.mark.slow)])
def test_near_ties_do_not_excuse_a_fault_in_the_probe(
    bundle, quantized, monkeypatch, scheme, fault
):
    built = quantized("qwen3_5_moe", scheme) if scheme else bundle("qwen3_5_moe", "fp16")
    runner = on_cpu(built, Target.TENSORRT_RTX).decoder.runner
    assert not check_probe(runner, built, "probe").failed
    fault(monkeypatch)
    assert check_probe(runner, built, "probe").failed
