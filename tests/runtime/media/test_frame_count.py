"""A video with too many frames is refused without counting them. The limit is scaled down."""

from functools import partial

import numpy as np
import pytest

from mmexport import MMExportError
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.media.io import video_index
from mmexport.runtime.media.io.sources import open_stream
from tests.helpers.media_files import numbered_frames, write_long_video, write_video
from tests.helpers.support import ask

MOST, FEW = 20_000, 1000
FILES = {
    "a.mkv": {},
    "live.webm": {"codec": "libvpx", "piped": True},
    "a.ts": {},
    "a.flv": {},
    "fragments.mp4": {"options": {"movflags": "frag_keyframe"}},  # states the first one's count
    "rare keyframes.mkv": {"keyframe_every": 900},
}


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(video_index, "MOST_FRAMES", MOST)
    monkeypatch.setattr(video_index, "MOST_COUNTED_FRAMES", 2 * FEW)
    monkeypatch.setattr(video_index, "_FEW", FEW)


def count_of(path):
    return read_messages(ask("", {"video": path}))[0].media[0].count


def counted_before_refusal(path, message="over 20,000 frames"):
    opened, counted = partial(open_stream, path, "video", "it"), []
    with pytest.raises(MMExportError, match=message), opened() as stream:
        counted.extend(video_index.limited_packets(stream, opened))
    return len(counted)


def in_phases(count):
    """Times of frames whose rate changes every 200 of them, as a screen recording's does."""
    steps = np.random.default_rng(0).choice([1 / 60, 1 / 30, 1 / 8], count // 200)
    return np.cumsum(np.repeat(steps, 200))


def test_a_steady_rate_is_judged_to_the_frame(tmp_path):
    full, over = (
        write_long_video(tmp_path / f"{count}.mkv", np.arange(count) / 30)
        for count in (MOST, MOST + 1)
    )
    assert count_of(full) == MOST
    assert counted_before_refusal(over) == FEW


@pytest.mark.parametrize("name", FILES)
def test_a_varying_rate_is_judged_by_samples(tmp_path, name):
    write = partial(write_long_video, tmp_path / name, **{"keyframe_every": 30} | FILES[name])
    assert count_of(write(in_phases(16_000))) == 16_000
    assert counted_before_refusal(write(in_phases(24_000))) == FEW


def test_a_burst_that_a_sample_happens_to_hit_is_not_taken_for_the_rule(tmp_path):
    seconds = [0, *(5000 + np.arange(3000) / 30), 1_280_000]
    assert count_of(write_long_video(tmp_path / "a.mkv", seconds)) == 3002


def test_bursts_that_outlast_a_sample_are_not_taken_for_the_pauses_after_them(tmp_path):
    seconds = np.add.outer(np.arange(5) * 1000, np.arange(900) / 30).ravel()
    assert count_of(write_long_video(tmp_path / "a.mkv", seconds, keyframe_every=900)) == 4500


def test_counting_stops_where_the_samples_missed_the_frames(tmp_path):
    path = write_long_video(tmp_path / "a.mkv", [*(np.arange(2 * MOST) / 30), 1_280_000])
    assert counted_before_refusal(path) == 2 * MOST


def test_a_stated_count_is_refused_at_once(tmp_path):
    path = write_long_video(tmp_path / "a.mp4", np.arange(MOST + 1) / 30)
    assert counted_before_refusal(path) == 0


@pytest.mark.parametrize(("name", "codec"), [("raw.h264", "libx264"), ("piped.avi", "mpeg4")])
def test_what_cannot_be_sampled_has_a_lower_limit(tmp_path, name, codec):
    write = partial(write_long_video, tmp_path / name, codec=codec, keyframe_every=1, piped=True)
    assert count_of(write(np.arange(2 * FEW) / 30)) == 2 * FEW
    assert counted_before_refusal(write(np.arange(3 * FEW) / 30), "over 2,000.*MP4") == 2 * FEW


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.ivf", "libvpx")])
def test_a_piped_videos_placeholder_is_no_frame_count(tmp_path, name, codec):
    path = write_video(tmp_path / name, numbered_frames(9), 10, codec, "yuv420p", piped=True)
    assert count_of(path) == 9
