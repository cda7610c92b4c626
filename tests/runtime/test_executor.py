"""The executor: batching, its caches, its queue, and what a request can ask of it."""

import gc
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
import torch

from mmexport import MMExportError, Pipeline, QueueFullError
from mmexport.runtime.executor.request import Request
from mmexport.runtime.media.io import video
from mmexport.runtime.runners.decoder import DecoderRunner
from mmexport.runtime.runners.tower import TowerRunner
from tests.helpers import source_model
from tests.helpers.coverage import pairs
from tests.helpers.families import TEXT_FAMILIES, conversations
from tests.helpers.media_files import write_video
from tests.helpers.support import CAT, ROCKET, ask, pan, photo, say, speech

UNCACHED = {"prefix_cache": 0, "tower_cache": 0}
QUESTION = ask("Describe the picture.", photo(CAT))
ENDLESS = {"max_new_tokens": 600, "ignore_eos": True}
SETTINGS = [
    {"max_new_tokens": 40, "temperature": 0},
    {"max_new_tokens": 9, "temperature": 1, "top_k": 0, "seed": 3},
    {"max_new_tokens": 25, "repetition_penalty": 1.5, "seed": 5},
    {"max_new_tokens": 17, "temperature": 0.8, "top_p": 0.9, "seed": 4, "presence_penalty": 1},
]


@pytest.fixture
def opened(bundle):
    return lambda name="qwen2_vl", **options: Pipeline(bundle(name).folder, target="cpu", **options)


@pytest.fixture
def calls(monkeypatch):
    """Each tower run, and the size of each decode step."""
    seen, run, decode = [], TowerRunner.run, DecoderRunner.decode
    monkeypatch.setattr(TowerRunner, "run", lambda *a: seen.append("tower") or run(*a))
    monkeypatch.setattr(DecoderRunner, "decode", lambda *a: seen.append(len(a[1])) or decode(*a))
    return seen


class Gate:
    """Holds up whoever reaches it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def before(self, function):
        def gated(*arguments):
            self.reached.set()
            assert self.opened.wait(60)
            return function(*arguments)

        return gated


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        pytest.param(*pair, marks=() if pair == ("qwen2_vl", "fp32") else pytest.mark.slow)
        for pair in pairs(["fp32", "w8a8"])
        if "_moe" not in pair[0] or pair[1] == "fp32"  # QMoE's sums vary with the batch
    ],
)
def test_every_answer_in_a_mixed_batch_equals_its_solo_answer(
    bundle, quantized, calls, family, scheme
):
    folder = (bundle(family) if scheme == "fp32" else quantized(family, scheme)).folder
    alone, questions = Pipeline(folder, target="cpu", **UNCACHED), conversations(family)

    def answer(pipeline, number):
        messages = questions[number % len(questions)]
        if family not in TEXT_FAMILIES:
            return pipeline.encode(messages)["final_hidden_states"].tolist()
        settings = SETTINGS[number % len(SETTINGS)]
        return pipeline.generate(messages, ignore_eos=True, **settings).token_ids

    if family in TEXT_FAMILIES:
        reply = alone.generate(questions[1], **SETTINGS[0]).text
        questions.append([*questions[1], say(reply), *ask("And then?")])
    numbers = range(3 * len(questions))
    expected = [answer(alone, number) for number in numbers]
    for caches in (UNCACHED, {}):
        pipeline = Pipeline(folder, target="cpu", **caches)
        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(answer, [pipeline] * len(numbers), numbers)) == expected
    assert 3 in calls or family not in TEXT_FAMILIES


@pytest.mark.parametrize(
    ("target", "kind"), [("cpu", None), ("cuda", "staged"), ("tensorrt-rtx", "primitive")]
)
def test_a_follow_up_repeats_neither_the_tower_nor_the_prefill(
    variant, checkpoint, calls, request, target, kind
):
    built = variant("qwen2_vl", "fp16" if kind else "fp32", kind)
    if kind:
        request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    # With no tower cache, so that only the prefix can spare the tower.
    pipeline = Pipeline(built.folder, target=target, tower_cache=0, devices=kind and [2, 0, 1])
    letters = {"json_schema": {"const": "zzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzz"}}
    first = pipeline.generate(QUESTION, **letters)
    messages = [*QUESTION, say(first.text), *ask("Why?")]
    second = pipeline.generate(messages, max_new_tokens=5)
    assert second.token_ids == source_model.answer(checkpoint("qwen2_vl"), messages, 5).token_ids
    assert calls.count("tower") == 1
    assert first.cached_tokens == 0
    assert second.cached_tokens > first.prompt_tokens + len(first.token_ids) - 17


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen2_vl", "image"), ("qwen2_vl", "video"), ("glm_asr", "audio")]
)
def test_the_caches_tell_media_of_one_size_apart(opened, calls, tmp_path, family, kind):
    def medium(number):
        if kind == "video":  # under one name
            return write_video(tmp_path / "clip.mkv", list(pan(2, (84, 56)) >> number))
        return (
            speech(3) / (1 + 9 * number)
            if kind == "audio"
            else photo([CAT, ROCKET][number], (150, 99))
        )

    def scores(pipeline, number, text="Describe."):
        result = pipeline.generate(ask(text, {kind: medium(number)}), max_new_tokens=3, logprobs=0)
        return pytest.approx([each.logprob for each in result.logprobs], abs=1e-5)

    first, second = (scores(opened(family, **UNCACHED), number).expected for number in (0, 1))
    assert first != pytest.approx(second, abs=1e-3)
    for caches in ({}, {"prefix_cache": 0}, {"tower_cache": 0}):
        pipeline = opened(family, **caches)
        assert [scores(pipeline, number) for number in (0, 1, 0, 1)] == [first, second] * 2
    calls.clear()
    pipeline = opened(family, prefix_cache=0)
    with ThreadPoolExecutor(3) as threads:
        messages = ask("Another question.", {kind: medium(0)})
        list(threads.map(lambda _: pipeline.generate(messages, max_new_tokens=2), range(3)))
    assert calls.count("tower") == 1


def test_the_caches_drop_the_oldest_to_stay_within_their_bounds(opened, calls):
    # A block is 16 rows of 3 layers' keys and values, 2 heads of 16 in fp32.
    # An image is 4 rows of 96.
    pipeline = opened(prefix_cache=5 * 16 * 768, tower_cache=2 * 4 * 384)

    def cached(letter):
        return pipeline.generate(ask(letter * 150), max_new_tokens=1).cached_tokens

    assert [cached(letter) for letter in "~~^^~"] == [0, 80, 0, 80, 0]
    images = [photo(CAT, (56 + number, 56)) for number in range(3)]
    for number, runs in ((0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)):
        pipeline.encode(ask("", images[number]))
        assert calls.count("tower") == runs


def test_slow_media_holds_up_no_other_request(opened, monkeypatch):
    pipeline, gate = opened(**UNCACHED), Gate()
    monkeypatch.setattr(
        "mmexport.runtime.media.processors.video.PatchedVideo._resize", gate.before(lambda _, f: f)
    )
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(
            pipeline.generate, ask("", {"video": pan(2, (56, 56))}), max_new_tokens=2
        )
        assert gate.reached.wait(60)
        assert len(pipeline.generate(QUESTION, max_new_tokens=3).token_ids) == 3
        gate.opened.set()
        assert slow.result().preprocess_seconds > slow.result().tower_seconds > 0


def test_decoding_a_video_file_counts_as_preprocessing(opened, tmp_path, monkeypatch):
    """On a clock that only converting a frame moves."""
    question, converted = ask("", {"video": write_video(tmp_path / "a.mkv", pan(4, (56, 56)))}), []
    pipeline, convert = opened(**UNCACHED), video._picture_of
    monkeypatch.setattr(video, "_picture_of", lambda f: converted.append(f) or convert(f))
    monkeypatch.setattr(time, "perf_counter", lambda: len(converted))
    result = pipeline.generate(question, max_new_tokens=1)
    assert (result.preprocess_seconds, result.tower_seconds) == (4, 0)


def test_closing_a_stream_frees_its_slot_at_once(opened, calls, monkeypatch):
    pipeline, gate, advance = opened(), Gate(), Request.advance
    gated = gate.before(advance)
    monkeypatch.setattr(
        Request, "advance", lambda r, *p: (gated if r.token_ids else advance)(r, *p)
    )
    stream = pipeline.stream(ask("Say."), logit_bias={40: 100}, **ENDLESS)
    next(stream)
    assert gate.reached.wait(60)
    stream.close()
    gate.opened.set()
    pipeline.generate(ask("Say."), max_new_tokens=3)
    assert calls == [1, 1, 1]


def test_a_full_queue_says_so_and_a_dropped_stream_makes_room(opened):
    pipeline = opened(max_queue=6)
    streams = [pipeline.stream(ask("Say."), max_new_tokens=20) for _ in range(3 + 6)]
    assert all(map(next, streams))
    with pytest.raises(QueueFullError, match="the queue is full, with 6 requests"):
        pipeline.generate(ask("Say."))
    streams.pop()
    gc.collect()
    assert pipeline.generate(ask("Say."), max_new_tokens=1).token_ids


def test_a_request_that_fails_on_the_loop_fails_alone(opened, monkeypatch):
    pipeline, advance = opened(), Request.advance
    expected = pipeline.generate(QUESTION, **ENDLESS).text

    def fragile(request, *given):
        if request.settings.seed == 13 and len(request.token_ids) == 2:
            raise RuntimeError("a fault")
        advance(request, *given)

    monkeypatch.setattr(Request, "advance", fragile)
    stream = pipeline.stream(QUESTION, **ENDLESS)
    text = next(stream)
    with pytest.raises(RuntimeError, match="a fault"):
        pipeline.generate(QUESTION, seed=13)
    with pytest.raises(MMExportError, match="frame 1 of"):
        pipeline.generate(ask("", {"video": [photo(CAT), b"no image"]}))
    assert text + "".join(stream) == expected


def test_logprobs_are_the_source_models(opened, checkpoint):
    expected = source_model.answer(checkpoint("qwen2_vl"), QUESTION, 6)
    theirs = torch.tensor(np.array(expected.logits)).log_softmax(1)
    result = opened().generate(QUESTION, max_new_tokens=6, logprobs=4)
    assert [each.token_id for each in result.logprobs] == expected.token_ids
    for ours, row in zip(result.logprobs, theirs, strict=True):
        values, ids = row.topk(4)
        assert [each.token_id for each in ours.top] == ids.tolist()
        assert [each.logprob for each in ours.top] == pytest.approx(values.tolist(), abs=1e-4)
    worst = int(theirs[0, :256].argmin())  # which is not among the graph's candidates
    forced = opened().generate(QUESTION, max_new_tokens=1, logprobs=0, logit_bias={worst: 100})
    assert forced.logprobs[0].logprob == pytest.approx(theirs[0, worst].item(), abs=1e-4)
    assert forced.logprobs[0].rank == (theirs[0] >= theirs[0, worst]).sum()


SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"enum": ["cat", "犬"]},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "name": {"type": "string", "maxLength": 5},
    },
    "required": ["animal", "legs", "name"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_an_answer_fits_its_json_schema(opened, family):
    pipeline = opened(family)
    for settings in (
        {"temperature": 0},
        {"temperature": 1, "top_k": 0},
        {"temperature": 2, "top_k": 3},
    ):
        result = pipeline.generate(conversations(family)[1], json_schema=SCHEMA, seed=1, **settings)
        jsonschema.validate(json.loads(result.text), SCHEMA)
        assert result.finish_reason == "stop"


def test_a_schema_takes_the_likeliest_token_that_it_allows(opened, checkpoint):
    logits = source_model.answer(checkpoint("qwen2_vl"), QUESTION, 1).logits[0]
    tokenizer = source_model.processor_of(checkpoint("qwen2_vl")).tokenizer
    best = max(range(10), key=lambda digit: logits[tokenizer.convert_tokens_to_ids(str(digit))])
    assert opened().generate(QUESTION, json_schema={"enum": [*range(10)]}).text == str(best)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "colour"}}, "the JSON schema cannot be used"),
        ({"json_schema": {"$ref": "other.json"}}, "the JSON schema cannot be used"),
        ({"logit_bias": {320: 1}}, "logit_bias has token 320, and the last is 319"),
    ],
)
def test_bad_settings_are_refused_before_any_work(opened, calls, settings, message):
    with pytest.raises(MMExportError, match=message):
        opened().stream(QUESTION, **settings)
    assert not calls
