"""Several answers to one prompt: `n`, and beam search against transformers'."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mmexport import MMExportError, Pipeline
from mmexport.runtime.runners.decoder import DecoderRunner
from mmexport.runtime.runners.tower import TowerRunner
from tests.helpers import source_model
from tests.helpers.families import conversations
from tests.helpers.support import CAT, ask, photo

QUESTION = ask("Describe the picture.", photo(CAT, (120, 80)))
UNCACHED = {"prefix_cache": 0, "tower_cache": 0}


@pytest.fixture
def runs(monkeypatch):
    """Each tower run and each prefill."""
    seen, run, prefill = [], TowerRunner.run, DecoderRunner.prefill_chunks
    monkeypatch.setattr(TowerRunner, "run", lambda *a: seen.append("tower") or run(*a))
    monkeypatch.setattr(
        DecoderRunner, "prefill_chunks", lambda *a: seen.append("prefill") or prefill(*a)
    )
    return seen


def their_beams(folder, messages, ends, beams=3, **settings):
    inputs = source_model.inputs_for(folder, messages)
    output = source_model.model_of(folder).generate(
        **inputs,
        **{"max_new_tokens": 16, "num_beams": beams, "num_return_sequences": beams} | settings,
        do_sample=False,
        eos_token_id=ends,
        output_scores=True,
        return_dict_in_generate=True,
    )
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    answers = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
    return [each[:n] for each, n in zip(answers, lengths, strict=True)], output.sequences_scores


def assert_same_beams(pipeline, folder, messages, **settings):
    """Some likely tokens end an answer, so that the beams' lengths differ."""
    ends = sorted({*source_model.answer(folder, messages, 9, eos_token_id=None).token_ids[4::2]})
    model = pipeline._executor
    sampling = model.manifest.sampling.model_copy(update={"end_token_ids": tuple(ends)})
    model.manifest = model.manifest.model_copy(update={"sampling": sampling})
    expected, scores = their_beams(folder, messages, ends, **settings)
    result = pipeline.generate(messages, num_beams=3, n=3, max_new_tokens=16, **settings)
    assert [each.token_ids for each in result.answers] == expected
    assert [each.beam_score for each in result.answers] == pytest.approx(scores.tolist(), rel=1e-4)
    assert [each.text for each in result.answers] == [
        source_model.text_of(folder, [n for n in each if n not in ends]) for each in expected
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": 2.5},
        {"length_penalty": -1.0},
        {"repetition_penalty": 1.6},
    ],
    ids=str,
)
def test_beams_are_transformers(bundle, checkpoint, settings):
    for messages in (QUESTION, ask("Say."), ask("What differs?")):
        pipeline = Pipeline(bundle("qwen2_vl").folder, target="cpu")
        assert_same_beams(pipeline, checkpoint("qwen2_vl"), messages, **settings)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("qwen3_5", "cpu"),
        ("glm_asr", "cpu"),
        ("idefics3", "cpu"),
        ("qwen2_vl", "tensorrt-rtx"),
        ("qwen3_5", "cuda"),
    ],
)
def test_other_families_and_backends_search_alike(request, bundle, checkpoint, family, target):
    built = bundle(family)
    if target != "cpu":
        request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    pipeline = Pipeline(built.folder, target=target)
    assert_same_beams(pipeline, checkpoint(family), conversations(family)[1])


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"n": 7, "temperature": 1}], ids=str)
def test_the_tower_and_the_prefill_run_once(bundle, runs, settings):
    pipeline = Pipeline(bundle("qwen2_vl").folder, target="cpu", **UNCACHED)
    result = pipeline.generate(QUESTION, max_new_tokens=6, **settings)
    assert (runs, len(result.answers)) == (["tower", "prefill"], settings.get("n", 1))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5"])
def test_more_answers_than_slots_each_follow_the_source_model(bundle, checkpoint, family):
    pipeline = Pipeline(bundle(family).folder, target="cpu")
    settings = {"max_new_tokens": 8, "ignore_eos": True, "temperature": 1, "top_k": 0, "seed": 2}
    answers = pipeline.generate(QUESTION, n=5, logprobs=0, **settings).answers
    assert len({tuple(each.token_ids) for each in answers}) == 5
    assert answers[0].token_ids == pipeline.generate(QUESTION, **settings).token_ids
    for each in answers:
        tokens = iter(each.token_ids)
        forced = {"prefix_allowed_tokens_fn": lambda *_, tokens=tokens: [next(tokens)]}
        theirs = source_model.answer(checkpoint(family), QUESTION, 8, eos_token_id=None, **forced)
        expected = torch.tensor(theirs.logits).log_softmax(-1)[range(8), each.token_ids]
        assert [p.logprob for p in each.logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_searches_and_plain_requests_share_the_batch(bundle, checkpoint):
    pipeline, folder = Pipeline(bundle("qwen2_vl").folder, target="cpu"), checkpoint("qwen2_vl")
    widths, settings = [1, 2, 1, 3, 2, 1], {"max_new_tokens": 16, "ignore_eos": True}
    with ThreadPoolExecutor(6) as pool:
        results = [
            *pool.map(lambda n: pipeline.generate(QUESTION, num_beams=n, **settings), widths)
        ]
    expected = {n: their_beams(folder, QUESTION, None, n)[0][0] for n in (2, 3)}
    expected[1] = source_model.answer(folder, QUESTION, 16, eos_token_id=None).token_ids
    assert [each.token_ids for each in results] == [expected[n] for n in widths]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 4}, "rebuild it with --max-batch 4"),
        ({"num_beams": 2, "n": 3}, "n is 3, above num_beams"),
        ({"num_beams": 2, "temperature": 1}, "beam search does not sample"),
        ({"num_beams": 2, "regex": "a"}, "beam search cannot use regex"),
        ({"n": 17}, "n is 17.*16"),
    ],
)
def test_what_a_search_cannot_do_is_refused(bundle, settings, message):
    with pytest.raises(MMExportError, match=message):
        Pipeline(bundle("qwen2_vl").folder, target="cpu").generate(QUESTION, **settings)
