"""Timeouts, cancelling, closing and asyncio, for `Pipeline` and `Tower`."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import numpy as np
import pytest
import torch

from mmexport import (
    CancelledError,
    CancelToken,
    MMExportError,
    Pipeline,
    RequestTimeoutError,
    Tower,
)
from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.executor.admission import PREPARED_AHEAD
from mmexport.runtime.inputs.messages import read_messages
from tests import ROOT
from tests.helpers import source_model
from tests.helpers.servers import wait_until
from tests.helpers.steps import Steps
from tests.helpers.support import CAT, ROCKET, ask, photo, speech

IMAGE = photo(CAT)
QUESTION = ask("What is this?", IMAGE)
TILES = 7  # two rows of three, and the overview
ENDLESS = {"max_new_tokens": 300, "ignore_eos": True, "logit_bias": {40: 100}}
PLAIN = {"target": "cpu", "prefix_cache": 0, "tower_cache": 0, "draft_tokens": 0}


@pytest.fixture
def folder(bundle):
    return bundle("idefics3").folder


@pytest.fixture
def pipeline(folder):
    with Pipeline(folder, **PLAIN) as loaded:
        yield loaded


@pytest.fixture
def tower(folder):
    with Tower(folder, backend="cpu") as loaded:
        yield loaded


@pytest.fixture
def steps(folder, monkeypatch):
    return Steps(monkeypatch)


@pytest.fixture
def expected(checkpoint):
    return source_model.answer(checkpoint("idefics3"), QUESTION, 4).token_ids


async def joined(stream):
    return "".join([text async for text in stream])


CALLS = {
    "generate": lambda p, t, **k: p.generate(QUESTION, **k),
    "stream": lambda p, t, **k: list(p.stream(QUESTION, **k)),
    "encode": lambda p, t, **k: p.encode(QUESTION, **k),
    "tower": lambda p, t, **k: t([IMAGE], **k),
}
ASYNC_CALLS = {
    "agenerate": lambda p, t, **k: p.agenerate(QUESTION, **k),
    "astream": lambda p, t, **k: joined(p.astream(QUESTION, **k)),
    "aencode": lambda p, t, **k: p.aencode(QUESTION, **k),
    "acall": lambda p, t, **k: t.acall([IMAGE], **k),
}
EVERY_CALL = CALLS | {
    name: lambda *a, call=call, **k: asyncio.run(call(*a, **k))
    for name, call in ASYNC_CALLS.items()
}


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_token_stops_a_call_after_the_step_under_way(pipeline, tower, steps, expected, name):
    steps.during(3, (token := CancelToken()).cancel)
    for _ in range(2):  # a token stays cancelled
        with pytest.raises(CancelledError, match="the request was cancelled"):
            EVERY_CALL[name](pipeline, tower, cancel=token)
        assert (steps.count, token.cancelled) == (3, True)
    assert pipeline.generate(QUESTION, max_new_tokens=4).token_ids == expected


@pytest.mark.parametrize("name", EVERY_CALL)
def test_a_timeout_stops_a_call_after_the_step_under_way(pipeline, tower, steps, name):
    steps.hold(1)
    with pytest.raises(TimeoutError, match=r"its timeout of 0\.05 s") as caught:
        EVERY_CALL[name](pipeline, tower, timeout=0.05)
    assert isinstance(caught.value, RequestTimeoutError)
    assert steps.count <= 1


@pytest.mark.parametrize("name", ASYNC_CALLS)
def test_the_event_loop_runs_during_a_call_and_cancels_it(pipeline, tower, steps, name):
    async def main():
        task = asyncio.create_task(ASYNC_CALLS[name](pipeline, tower))
        while not steps.reached.is_set():
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        wait_until(
            lambda: not any(t.name.startswith("mmexport-call") for t in threading.enumerate())
        )

    steps.hold(3)
    asyncio.run(main())
    assert steps.count == 3


def test_async_forms_give_the_source_models_results(folder, checkpoint, expected):
    async def main():
        async with Pipeline(folder, target="cpu") as pipeline, Tower(folder) as tower:
            return await asyncio.gather(
                joined(pipeline.astream(QUESTION, max_new_tokens=4)),
                pipeline.aencode(QUESTION),
                tower.acall([IMAGE]),
                *(pipeline.agenerate(QUESTION, max_new_tokens=4, timeout=600) for _ in range(9)),
            )

    text, arrays, (output,), *results = asyncio.run(main())
    source = checkpoint("idefics3")
    assert [each.token_ids for each in results] == [expected] * 9
    assert text == source_model.text_of(source, expected)
    pixels = source_model.inputs_for(source, QUESTION)["pixel_values"]
    theirs = source_model.model_of(source).get_image_features(pixels).pooler_output
    for ours in (arrays["media_embeds"], output.rows):
        np.testing.assert_allclose(ours, torch.cat(theirs).flatten(0, -2).detach(), atol=1e-4)


def test_leaving_an_async_stream_stops_its_work(pipeline, steps):
    async def main():
        async with aclosing(pipeline.astream(QUESTION, **ENDLESS)) as stream:
            await anext(stream)
            assert await asyncio.to_thread(steps.reached.wait, 60)
        await pipeline.agenerate(ask("Say."), max_new_tokens=1)

    steps.hold(TILES + 3)
    asyncio.run(main())
    assert steps.count == TILES + 3 + 1


def test_waiting_calls_decode_no_image_and_the_event_loop_starts_one_thread(
    pipeline, steps, expected, monkeypatch
):
    read, starters, start = [], [], threading.Thread.start
    monkeypatch.setattr(
        "mmexport.runtime.pipeline.read_messages", lambda m: read.append(1) or read_messages(m)
    )
    monkeypatch.setattr(
        threading.Thread, "start", lambda t: starters.append(threading.current_thread()) or start(t)
    )
    seen, admission = [], pipeline._admission
    steps.during(1, lambda: (wait_until(lambda: len(admission) == 12), seen.append(len(read))))

    async def ask_all():
        calls = (pipeline.agenerate(QUESTION, max_new_tokens=4, timeout=600) for _ in range(12))
        return await asyncio.gather(*calls)

    assert [each.token_ids for each in asyncio.run(ask_all())] == [expected] * 12
    assert seen[0] <= 3 + PREPARED_AHEAD
    assert starters.count(threading.main_thread()) == 1


def test_a_cancelled_stream_leaves_the_queue_though_it_is_not_read_again(pipeline):
    next(stream := pipeline.stream(QUESTION, cancel=(token := CancelToken()), **ENDLESS))
    token.cancel()
    assert len(pipeline._admission) == 0
    with pytest.raises(CancelledError):
        next(stream)


def test_a_token_cancels_only_its_own_requests(pipeline, steps, expected):
    steps.during(TILES + 3, (token := CancelToken()).cancel)
    with ThreadPoolExecutor(4) as threads:
        doomed = [
            threads.submit(pipeline.generate, QUESTION, cancel=token, **ENDLESS) for _ in "ab"
        ]
        spared = threads.submit(pipeline.generate, QUESTION, max_new_tokens=4, cancel=CancelToken())
    assert [type(each.exception()) for each in doomed] == [CancelledError] * 2
    assert spared.result().token_ids == expected


def test_a_tile_that_waits_behind_another_requests_step_is_not_run(pipeline, steps, monkeypatch):
    loop, token, posts = pipeline._executor.loop, CancelToken(), []
    post = loop.post

    def cancelling(task):
        if steps.count == 2 and not posts:  # the third tile, which is now past the caller's checks
            posts.append(task)
            token.cancel()
        post(task)

    monkeypatch.setattr(loop, "post", cancelling)
    with pytest.raises(CancelledError):
        pipeline.generate(QUESTION, cancel=token)
    assert steps.count == 2


def test_a_call_that_waits_for_the_tower_times_out_meanwhile(tower, steps):
    def second_call():
        with pytest.raises(RequestTimeoutError):
            threads.submit(tower, [IMAGE], timeout=0.05).result(20)

    with ThreadPoolExecutor(1) as threads:
        steps.during(1, second_call)
        assert len(tower([IMAGE])) == 1


@pytest.mark.slow
def test_a_transcript_is_cancelled_too_and_has_an_async_form(bundle, monkeypatch):
    pipeline, steps = Pipeline(bundle("glm_asr").folder, **PLAIN), Steps(monkeypatch)
    steps.during(1, (token := CancelToken()).cancel)
    with pytest.raises(CancelledError):
        pipeline.transcribe(speech(70), cancel=token)
    assert steps.count == 1
    result = asyncio.run(pipeline.atranscribe(speech(2), max_new_tokens=3, translate_to="de"))
    same = pipeline.transcribe(speech(2), max_new_tokens=3, translate_to="de")
    assert (result.segments, result.prompt_tokens) == (same.segments, same.prompt_tokens)


@pytest.mark.slow
def test_hidden_states_are_cancelled_between_chunks(bundle, monkeypatch):
    pipeline, steps = Pipeline(bundle("ming_image").folder, **PLAIN), Steps(monkeypatch)
    pipeline.encode(messages := ask("~" * 450))
    assert steps.count == 2
    steps.during(1, (token := CancelToken()).cancel)
    with pytest.raises(CancelledError):
        pipeline.encode(messages, cancel=token)
    assert steps.count == 1


@pytest.mark.parametrize("name", EVERY_CALL)
def test_closing_cancels_a_call_and_refuses_later_ones(pipeline, tower, steps, name):
    model = tower if name in ("tower", "acall") else pipeline
    steps.hold(1)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(EVERY_CALL[name], pipeline, tower, cancel=CancelToken())
        assert steps.reached.wait(60)
        model.close()
        with pytest.raises(CancelledError, match=f"the {type(model).__name__} was closed"):
            running.result()
    with pytest.raises(MMExportError, match="is closed: load the bundle again"):
        EVERY_CALL[name](pipeline, tower)
    assert (steps.count, pipeline.target, tower.backend) == (1, "cpu", "cpu")


def test_closing_frees_the_model_though_a_stream_and_a_traceback_remain(folder, steps, monkeypatch):
    sessions, load, before = weakref.WeakSet(), OrtBackend.load, set(threading.enumerate())
    monkeypatch.setattr(OrtBackend, "load", lambda *a: sessions.add(s := load(*a)) or s)
    with Pipeline(folder, target="cpu") as pipeline, Tower(folder, backend="cpu") as tower:
        steps.during(2, (token := CancelToken()).cancel)
        with pytest.raises(MMExportError) as caught:
            pipeline.generate(QUESTION, cancel=token)
        with pytest.raises(MMExportError) as refused:
            pipeline.generate(ask("~" * 999))
        begun, unread = (pipeline.stream(QUESTION, timeout=600, **ENDLESS) for _ in "ab")
        next(begun)
        (output,) = tower([IMAGE])
        kept = output.rows.copy()
        assert len(sessions) == 3
    assert (len(sessions), bool(caught.tb), bool(refused.tb)) == (0, True, True)
    np.testing.assert_array_equal(output.rows, kept)
    for stream in (begun, unread):
        with pytest.raises(CancelledError, match="the Pipeline was closed"):
            next(stream)
    wait_until(lambda: set(threading.enumerate()) <= before, 20)


@pytest.mark.slow
def test_closing_gives_back_all_that_a_stand_in_gpu_held(bundle, request):
    built = bundle("qwen2_vl", "fp16")
    (gpu := request.getfixturevalue("stand_in_gpu")).accept_engines_of(built)
    with Pipeline(built.folder) as pipeline, Tower(built.folder) as tower:
        next(stream := pipeline.stream(QUESTION, **ENDLESS))
        asyncio.run(tower.acall([IMAGE]))
        assert (pipeline.target, bool(gpu.device.allocations)) == ("tensorrt-rtx", True)
    device = gpu.device
    assert not (device.allocations | device.pinned | device.graphs | device.streams | device.events)
    stream.close()


def test_a_call_can_close_its_own_model_as_a_signal_handler_would(tower, steps):
    steps.during(2, tower.close)  # a tower runs on its caller's thread
    with pytest.raises(CancelledError, match="the Tower was closed"):
        tower([IMAGE], timeout=600)
    assert steps.count == 2


def test_a_cancelled_call_leaves_its_image_to_no_garbage_collection(pipeline, steps):
    token, image = CancelToken(), np.array(IMAGE)
    alive = weakref.ref(image)
    steps.during(2, token.cancel)
    gc.disable()
    try:
        with pytest.raises(CancelledError):
            pipeline.generate(ask("?", image), cancel=token, timeout=600)
        del image
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({"timeout": bad}, "give seconds above 0") for bad in (0, -1, "5", True, float("nan"))),
        ({"cancel": threading.Event()}, "give an mmexport.CancelToken"),
    ],
)
def test_a_bad_timeout_or_token_is_refused(pipeline, keywords, message):
    with pytest.raises(MMExportError, match=message):
        pipeline.generate(QUESTION, **keywords)


@pytest.mark.parametrize(
    ("heading", "images"), [("Timeouts and cancelling", [CAT]), ("asyncio", [CAT, ROCKET, CAT])]
)
def test_the_manuals_programs_print_the_source_models_answers(
    folder, checkpoint, tmp_path, monkeypatch, capsys, heading, images
):
    section = (ROOT / "docs" / "python.md").read_text().partition(f"## {heading}\n")[2]
    monkeypatch.chdir(tmp_path)
    for name, path in {"smolvlm": folder, "cat.png": CAT, "a.png": CAT, "b.jpg": ROCKET}.items():
        (tmp_path / name).symlink_to(path)
    source = checkpoint("idefics3")
    answers = [
        source_model.answer(source, ask("What is this?", photo(each)), 64) for each in images
    ]
    capsys.readouterr()
    exec(section.split("```")[1].removeprefix("python"), {})
    texts = [source_model.text_of(source, each.token_ids) for each in answers]
    assert capsys.readouterr().out == "\n".join(texts) + "\n" * (len(images) == 1)
