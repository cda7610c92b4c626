"""Drafts from n-grams and grammars: the answer is the same with them, in fewer passes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from mmexport import MMExportError, Pipeline
from mmexport.runtime.executor.speculation import pass_cost
from mmexport.runtime.runners.step import DecodeStep
from mmexport.runtime.sampling.drafts import Drafts
from tests.helpers import source_model
from tests.helpers.executions import CPU
from tests.helpers.running import prompt_of
from tests.helpers.support import CAT, ask, needs_kernels, photo
from tests.test_released import RELEASED

QUESTIONS = [ask("abcabcabc"), ask("Describe the picture.", photo(CAT, (60, 60))), ask("Say.")]
GREEDY = {"max_new_tokens": 80, "ignore_eos": True, "temperature": 0, "repetition_penalty": 1}
# Two letters in a random order, so that drafts are often made and often wrong.
LETTERS = {"logit_bias": dict.fromkeys((65, 66), 30), "temperature": 0.7, "seed": 3}
SCHEMA = {
    "type": "object",
    "properties": {name: {"enum": [1, 2, 3]} for name in ("first_quantity", "second_amount")},
    "required": ["first_quantity", "second_amount"],
    "additionalProperties": False,
}


@pytest.fixture(params=["cpu", "cuda", "tensorrt-rtx"])
def target(request):
    return request.param


@pytest.fixture(params=["qwen2_vl", "qwen3_5"])
def family(request):
    return request.param


@pytest.fixture
def pipeline(request, bundle, family, target):
    if target != "cpu":
        request.getfixturevalue("stand_in_gpu").accept_engines_of(bundle(family))
    return Pipeline(bundle(family).folder, target=target)


@pytest.fixture
def plain(bundle, family):
    return Pipeline(bundle(family).folder, target="cpu", draft_tokens=0)


@pytest.fixture
def passes(monkeypatch):
    """The batch and the width of each pass after prefill."""
    seen, run = [], DecodeStep.run
    monkeypatch.setattr(
        DecodeStep, "run", lambda self: seen.append(self.inputs["token_ids"].shape) or run(self)
    )
    return seen


def together(pipeline, settings):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda each: pipeline.generate(each, **settings), QUESTIONS))


def test_greedy_tokens_equal_transformers_in_fewer_passes(pipeline, checkpoint, family, passes):
    results, bias = [], {(65,): 30.0, (66,): 30.0}
    passes.clear()
    for messages in QUESTIONS:
        results.append(pipeline.generate(messages, **GREEDY, logit_bias=LETTERS["logit_bias"]))
        expected = source_model.answer(
            checkpoint(family), messages, 80, eos_token_id=None, sequence_bias=bias
        )
        assert results[-1].token_ids == expected.token_ids
    accepted = sum(each.accepted_tokens for each in results)
    assert 0 < accepted < sum(each.drafted_tokens for each in results)
    assert len(passes) == 3 * 79 - accepted


def test_a_seed_draws_the_same_tokens_in_a_batch_with_drafts(pipeline, plain, passes):
    settings = GREEDY | LETTERS | {"logprobs": 2, "repetition_penalty": 1.02}
    results = together(pipeline, settings)
    assert any(batch > 1 < width for batch, width in passes)
    for messages, result in zip(QUESTIONS, results, strict=True):
        expected = plain.generate(messages, **settings)
        assert (result.token_ids, expected.drafted_tokens) == (expected.token_ids, 0)
        ours, theirs = ([each.logprob for each in r.logprobs] for r in (result, expected))
        assert ours == pytest.approx(theirs, abs=1e-3)
    assert 0 < sum(r.accepted_tokens for r in results) < sum(r.drafted_tokens for r in results)


def test_the_tokens_that_a_schema_forces_are_drafted(pipeline, plain):
    settings = {"json_schema": SCHEMA, "temperature": 0, "repetition_penalty": 1.3}
    result = pipeline.generate(ask("Go."), **settings)
    assert result.text == plain.generate(ask("Go."), **settings).text
    assert result.accepted_tokens >= 0.7 * len(result.token_ids)


@pytest.mark.parametrize("settings", [{"max_new_tokens": 37}, {"max_new_tokens": 900}])
def test_drafts_pass_neither_the_answers_limit_nor_the_context(pipeline, plain, settings):
    settings, messages = GREEDY | {"logit_bias": {65: 100}} | settings, ask("~" * 590)
    result, expected = (each.generate(messages, **settings) for each in (pipeline, plain))
    assert (result.token_ids, result.finish_reason) == (expected.token_ids, "length")
    assert result.accepted_tokens > len(result.token_ids) / 2


def test_a_stop_string_ends_the_answer_inside_a_draft(bundle):
    pipeline, settings = Pipeline(bundle("qwen2_vl").folder), GREEDY | {"logit_bias": {65: 100}}
    letter = pipeline.generate(ask("Go."), **settings).text[0]
    for count in range(20, 28):
        result = pipeline.generate(ask("Go."), **settings, stop=letter * count)
        assert (len(result.token_ids), result.finish_reason) == (count, "stop")
        assert 0 < result.accepted_tokens <= result.drafted_tokens


@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_each_draft_gets_the_penalty_for_those_before_it(load, penalty):
    model, run = load("qwen2_vl", CPU), [7, 200, 201, 200, 202]
    prompt = prompt_of(model, ask("Say."))
    model.decoder.prefill(prompt, None)
    model.decoder.prefill(prompt, None, penalty)
    for count, (raw, ours) in enumerate(zip(*model.decoder.verify([run, run], 5), strict=True), 1):
        seen = torch.tensor([[*prompt.token_ids.tolist(), *run[:count]]])
        (scores,) = RepetitionPenaltyLogitsProcessor(penalty)(
            seen, torch.tensor(raw.logits())[None]
        )
        np.testing.assert_allclose(ours.logits(), scores, atol=1e-5)
        assert ours.top_ids.tolist() == scores.topk(64).indices.tolist()
        assert ours.log_sum_exp == pytest.approx(scores.logsumexp(0).item(), abs=1e-5)


def test_drafts_that_miss_cost_under_3_percent(bundle, passes):
    noise = {"logit_bias": dict.fromkeys(range(65, 75), 30), "temperature": 2, "seed": 0}
    settings = GREEDY | noise | {"max_new_tokens": 600}
    (pipeline := Pipeline(bundle("qwen2_vl").folder)).generate(ask("Go."), **settings)
    cost = pass_cost(pipeline._executor.decoder)
    assert sum(cost.of(width) for _, width in passes) < 1.03 * 600


def test_the_option_caps_the_width_of_a_pass(bundle, passes):
    pipeline = Pipeline(bundle("qwen2_vl").folder, draft_tokens=2)
    pipeline.generate(ask("Go."), **GREEDY, logit_bias={65: 100})
    assert max(width for _, width in passes) == 3


def test_an_older_onnx_runtime_drafts_only_for_a_sequence_that_is_alone(
    bundle, passes, monkeypatch
):
    monkeypatch.setattr(onnxruntime, "__version__", "1.26.0")
    monkeypatch.setenv("MMEXPORT_CPU_KERNELS", "0")  # ours draft for a batch on any version
    pipeline, settings = Pipeline(bundle("qwen2_vl").folder), GREEDY | {"logit_bias": {65: 100}}
    assert pipeline.generate(QUESTIONS[0], **settings).accepted_tokens
    assert [each.token_ids for each in together(pipeline, settings)] == [[65] * 80] * 3
    assert {width for batch, width in passes if batch > 1} == {1}


def test_a_verify_pass_is_captured_and_then_replayed(bundle, stand_in_gpu):
    stand_in_gpu.accept_engines_of(built := bundle("qwen2_vl"))
    pipeline, calls = Pipeline(built.folder), stand_in_gpu.device.calls
    pipeline._executor.prepare()
    calls.clear()
    result = pipeline.generate(ask("Go."), **GREEDY, logit_bias={65: 100})
    assert calls["launch"] == 79 - result.accepted_tokens < 30
    assert calls["instantiate"] == 0


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("scheme", ["int8", "w8a8", "int4"])
def test_a_quantised_decoder_drafts_by_default_and_changes_no_score(quantized, scheme):
    folder, settings = quantized("qwen2_vl", scheme, "fp32").folder, {"logit_bias": {65: 100}}
    plain, drafted = (
        Pipeline(folder, **options).generate(ask("Go."), **GREEDY, **settings, logprobs=5)
        for options in ({"draft_tokens": 0}, {})
    )
    assert (drafted.logprobs, drafted.accepted_tokens > 0) == (plain.logprobs, True)


@pytest.mark.slow
def test_onnx_runtimes_quantised_kernels_draft_only_when_asked_to(quantized, monkeypatch):
    monkeypatch.setenv("MMEXPORT_CPU_KERNELS", "0")
    folder, settings = quantized("qwen2_vl", "int8", "fp32").folder, {"logit_bias": {65: 100}}
    assert not Pipeline(folder).generate(ask("Go."), **GREEDY, **settings).drafted_tokens
    assert (
        Pipeline(folder, draft_tokens=7).generate(ask("Go."), **GREEDY, **settings).accepted_tokens
    )


@pytest.mark.parametrize("value", [-1, 8, 1.5, "many"])
def test_a_bad_number_of_draft_tokens_is_refused(bundle, value):
    with pytest.raises(MMExportError, match="draft_tokens"):
        Pipeline(bundle("qwen2_vl").folder, draft_tokens=value)


def test_a_bundle_of_format_1_cannot_be_asked_for_drafts():
    with pytest.raises(MMExportError, match="build it again from its checkpoint"):
        Pipeline(RELEASED / "format-1", draft_tokens=3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [3, 4, 9, 2]),  # the longest match, not the latest
        ([2, 3, 9, 2, 5, 6, 7, 8, 2], [5, 6, 7, 8]),
        ([1, 2, 1, 2, 1], [2, 1, 2, 1]),
        ([1, 2, 0, 0, 3, 1], [2]),  # 0 is media
        ([1, 2, 3], []),
    ],
)
def test_an_n_gram_draft_goes_on_as_the_text_did_before(load, text, expected):
    ids = np.array(text)
    prompt = prompt_of(load("qwen2_vl", CPU), ask(""))
    drafts = Drafts(replace(prompt, token_ids=ids, merge_index=np.where(ids, -1, 0)), 9)
    assert [each.token_id for each in drafts.propose(4, None)] == expected
