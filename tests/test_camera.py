"""examples/camera.py, and the commands in its guide."""

import math
import re
import shlex
import shutil
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import camera as benchmark
from examples import camera
from mmexport import Pipeline
from tests import ROOT
from tests.helpers import source_model
from tests.helpers.media_files import numbered_frames, write_video
from tests.helpers.steps import Steps
from tests.helpers.support import CAT, ROCKET, ask, mmexport_here, photo

CAT_FRAME, ROCKET_FRAME = (np.asarray(photo(path, (192, 128))) for path in (CAT, ROCKET))
PLAIN = {"target": "cpu", "prefix_cache": 0, "tower_cache": 0, "draft_tokens": 0}


@pytest.fixture
def pipeline(bundle):
    with Pipeline(bundle("idefics3").folder, **PLAIN) as loaded:
        yield loaded


@pytest.fixture
def source(checkpoint):
    return checkpoint("idefics3")


class Scene:
    """A camera's frames, in OpenCV's order: a first one, and then a group at each `move`."""

    def __init__(self, first, *groups):
        self._groups = [[first], *groups]
        self._wanted, self._shown = threading.Semaphore(0), threading.Semaphore(0)

    def frames(self):
        for number, group in enumerate(self._groups):
            assert not number or self._wanted.acquire(timeout=60)
            yield from (np.ascontiguousarray(rgb[..., ::-1]) for rgb in group)
            if number:
                self._shown.release()

    def move(self):
        self._wanted.release()
        assert self._shown.acquire(timeout=60)


def watched(pipeline, scene, prompt="What is this?", **settings):
    with closing(camera.Camera(scene.frames(), 0.15)) as frames:
        answers = camera.watch(pipeline, frames, prompt, **{"max_new_tokens": 4} | settings)
        return [(frame.number, result.token_ids) for frame, result in answers]


def test_a_new_scene_frees_the_pipeline_within_one_step(pipeline, source, monkeypatch):
    """It comes during each tile, each chunk of the prompt and each decode step but the last."""
    prompt, steps = "~" * 480, Steps(monkeypatch)
    question = ask(prompt, photo(ROCKET, (192, 128)))
    expected = source_model.answer(source, question, 4)
    tiles = source_model.inputs_for(source, question)["pixel_values"].shape[1]
    chunks, decodes = math.ceil(len(expected.prompt_ids) / 512), len(expected.token_ids) - 1
    assert (tiles, chunks, decodes) == (7, 2, 3)
    for step in range(1, whole := tiles + chunks + decodes):
        scene = Scene(CAT_FRAME, [ROCKET_FRAME])
        steps.during(step, scene.move)
        assert watched(pipeline, scene, prompt) == [(1, expected.token_ids)]
        assert steps.count == step + whole


def test_the_model_sees_red_as_red(pipeline, source):
    with closing(camera.Camera(Scene(CAT_FRAME).frames(), 0.15)) as frames:
        ((_, result),) = camera.watch(pipeline, frames, "Colour?", max_new_tokens=1, logprobs=0)
    (ours,) = result.logprobs
    right, swapped = (
        torch.tensor(source_model.answer(source, ask("Colour?", rgb), 1).logits[0]).log_softmax(0)
        for rgb in (CAT_FRAME, CAT_FRAME[..., ::-1].copy())
    )
    assert ours.logprob == pytest.approx(right[ours.token_id].item(), abs=1e-4)
    assert ours.logprob != pytest.approx(swapped[ours.token_id].item(), abs=1e-3)


def test_frames_that_come_during_an_answer_give_way_to_the_newest(pipeline, monkeypatch):
    scene = Scene(CAT_FRAME, [CAT_FRAME // 2 * 2] * 30)  # the same scene, with noise
    Steps(monkeypatch).during(2, scene.move)
    assert [number for number, _ in watched(pipeline, scene)] == [0, 30]


def test_constant_motion_cancels_only_every_other_request(pipeline, monkeypatch, capsys):
    scene, steps = Scene(CAT_FRAME, *[[ROCKET_FRAME], [CAT_FRAME]] * 2), Steps(monkeypatch)
    moves, generate = iter([scene.move] * 4), pipeline.generate

    def moving(*arguments, **keywords):
        steps.during(1, next(moves, lambda: None))
        return generate(*arguments, **keywords)

    monkeypatch.setattr(pipeline, "generate", moving)
    assert [number for number, _ in watched(pipeline, scene)] == [1, 3, 4]
    assert re.findall(r"frame (\d): cancelled", capsys.readouterr().err) == ["0", "2"]


def test_a_frame_that_times_out_is_dropped(pipeline, monkeypatch, capsys):
    Steps(monkeypatch).hold(1)
    assert watched(pipeline, Scene(CAT_FRAME), timeout=0.05) == []
    assert "frame 0: the request took over its timeout" in capsys.readouterr().err


def test_a_file_plays_at_its_own_speed(tmp_path, monkeypatch):
    """On a clock that only sleeping moves."""
    path, sleeps = write_video(tmp_path / "a.mkv", numbered_frames(4), times=[0, 1, 2, 9]), []
    clock = type("Clock", (), {"sleep": sleeps.append, "monotonic": lambda: sum(sleeps)})
    monkeypatch.setattr(camera, "time", clock)
    shown = [(sum(sleeps), int(frame.max())) for frame in camera.read_frames(str(path))]
    assert shown == [(pytest.approx(at), level) for level, at in enumerate([0, 0.1, 0.2, 0.9])]


def test_a_file_that_states_no_length_is_not_taken_for_a_camera(tmp_path, monkeypatch):
    frames, sleeps = [np.zeros((32, 32, 3), np.uint8)] * 4, []
    path = write_video(tmp_path / "a.h264", frames, codec="libx264", pixel_format="yuv420p")
    clock = type("Clock", (), {"sleep": sleeps.append, "monotonic": lambda: sum(sleeps)})
    monkeypatch.setattr(camera, "time", clock)
    assert len(list(camera.read_frames(str(path)))) == 4
    assert all(sleeps[1:])


@pytest.mark.parametrize("name", ["absent.mp4", "notes.mp4"])
def test_a_source_without_frames_is_an_error(bundle, tmp_path, name):
    (tmp_path / "notes.mp4").write_text("no video")
    with pytest.raises(SystemExit, match=f"error: OpenCV reads no frame from .*{name}"):
        camera.main([str(bundle("idefics3").folder), "--source", str(tmp_path / name)])


@pytest.mark.slow
def test_the_guides_commands_answer_in_the_right_colours(source, tmp_path, monkeypatch, capsys):
    """A video file stands in for each camera."""
    guide = (ROOT / "docs" / "guides" / "camera.md").read_text().replace("\\\n", "")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source, "HuggingFaceTB/SmolVLM-256M-Instruct")
    (build,) = re.findall(r"^mmexport (.*)", guide, re.MULTILINE)
    # The tiny model's tile has 9 tokens.
    mmexport_here(*shlex.split(build.replace("tokens 64", "tokens 9")), "--target", "cpu")
    clip = write_video(Path("clip.mkv"), [ROCKET_FRAME, CAT_FRAME])
    monkeypatch.setattr(camera, "read_frames", lambda _, read=camera.read_frames: read(str(clip)))
    commands = re.findall(r"^python \S*camera.py (.*)", guide, re.MULTILINE)
    assert commands
    for command in map(shlex.split, commands):
        capsys.readouterr()
        camera.main([*command, "--max-new-tokens", "12", "--timeout", "600"])
        prompt = dict(zip(command[1::2], command[2::2], strict=True)).get("--prompt", camera.PROMPT)
        right, swapped = (
            Pipeline(command[0]).generate(ask(prompt, each), max_new_tokens=12).text.strip()
            for each in (CAT_FRAME, CAT_FRAME[..., ::-1].copy())
        )
        assert right != swapped
        last = capsys.readouterr().out.splitlines()[-1]
        assert re.fullmatch(rf"frame 1, [\d.]+ s ago: {re.escape(repr(right))}", last)


def test_the_memory_benchmark_sends_every_frame(bundle):
    answered, memory = benchmark.measure(bundle("idefics3").folder, 10)
    assert (7 <= answered <= 10, len(memory)) == (True, 10)
