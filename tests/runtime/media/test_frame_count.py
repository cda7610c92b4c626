"""A video with too many frames is refused before any is decoded. The limit is scaled down."""

from functools import partial

import numpy as np
import pytest

from mmexport import MMExportError
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.media.io import video_index
from mmexport.runtime.media.io.sources import open_stream
from tests.helpers.media_files import numbered_frames, write_long_video, write_video
from tests.helpers.support import ask

MOST = 2000
FILES = {
    "a.mkv": {},
    "live.webm": {"codec": "libvpx", "piped": True},
    "a.ts": {},
    "a.flv": {},
    "fragments.mp4": {"options": {"movflags": "frag_keyframe"}},  # states the first one's count
    "raw.h264": {"codec": "libx264", "keyframe_every": 1, "piped": True},
    "piped.avi": {"codec": "mpeg4", "keyframe_every": 1, "piped": True},
    "rare keyframes.mkv": {"keyframe_every": 900},
}


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(video_index, "MOST_FRAMES", MOST)


def count_of(path):
    return read_messages(ask("", {"video": path}))[0].media[0].count


def counted_before_refusal(path):
    counted = []
    with (
        pytest.raises(MMExportError, match="over 2,000 frames"),
        open_stream(path, "video", "it") as stream,
    ):
        counted.extend(video_index.limited_packets(stream))
    return len(counted)


@pytest.mark.parametrize("name", FILES)
def test_counting_stops_at_the_limit(tmp_path, name):
    write = partial(write_long_video, tmp_path / name, **{"keyframe_every": 30} | FILES[name])
    assert count_of(write(np.arange(MOST) / 30)) == MOST
    assert counted_before_refusal(write(np.arange(2 * MOST) / 30)) == MOST


def test_long_pauses_do_not_count_as_frames(tmp_path):
    seconds = [0, *(5000 + np.arange(300) / 30), 1_280_000]
    assert count_of(write_long_video(tmp_path / "a.mkv", seconds)) == 302


def test_a_stated_count_is_refused_at_once(tmp_path):
    path = write_long_video(tmp_path / "a.mp4", np.arange(MOST + 1) / 30)
    assert counted_before_refusal(path) == 0


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.ivf", "libvpx")])
def test_a_piped_videos_placeholder_is_no_frame_count(tmp_path, name, codec):
    path = write_video(tmp_path / name, numbered_frames(9), 10, codec, "yuv420p", piped=True)
    assert count_of(path) == 9
