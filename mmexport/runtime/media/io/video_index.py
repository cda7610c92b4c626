"""Decoding some of a video's frames, and as few of the others as its format allows."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from statistics import fmean
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from mmexport.runtime.media.io.sources import (
    MOST_COUNTED_FRAMES,
    MOST_FRAMES,
    Opened,
    decoded_frames,
    video_packets,
)

# Their packets say when each picture is shown. Others, such as AVI, leave that to the decoder.
_TIMED_FORMATS = ("mov", "matroska")

_PLACEHOLDER_COUNT = 1 << 30  # or more, in an AVI or IVF that was written to a pipe
_FEW = 20_000  # packets, which take a tenth of a second to count
_PLACES = 128
_STRETCH_IN_WINDOWS = 32  # one window of each stretch is counted
_PACKETS_AT_A_PLACE = 600
_FAR = 1 << 48  # ticks: past any file's end
Mark = tuple[int, int]  # a packet's time stamp, and its place in bytes


class FrameIndex:
    """From the packets alone, since many containers state no count or a wrong one."""

    def __init__(self, stream: Any, opened: Callable[[], Opened]) -> None:
        self.stated = stated_count(stream)
        stamps: list[int | None] = []
        keyframes: list[int] = []
        self.packets = 0
        for packet in limited_packets(stream, opened):
            self.packets += 1
            keyframes += [packet.pts] * packet.is_keyframe
            stamps += [packet.pts] * (not packet.is_discard)
        if keyframes and None not in (*stamps, *keyframes):
            first = min(keyframes)  # those shown earlier refer to what was cut off
            stamps = [each for each in stamps if each is not None and each >= first]
        self.count = len(stamps)
        # They repeat in files that were joined.
        self.times = np.unique(np.array([each for each in stamps if each is not None], np.int64))
        self.is_timed = len(self.times) == self.count
        is_trusted = self.is_timed and stream.container.format.name.startswith(_TIMED_FORMATS)
        self._keyframes = keyframes if is_trusted and keyframes == sorted(keyframes) else []

    def frames(self, opened: Callable[[], Opened], indices: Sequence[int]) -> Iterator[Any]:
        """`indices` never decrease."""
        times, done = self.times[list(indices)].tolist() if self._keyframes else [], 0
        if times:
            with opened() as stream:
                stream.thread_type = "AUTO"
                for frame in self._by_skipping(stream, times):
                    yield frame
                    done += 1
        if done < len(indices):
            with opened() as stream:
                stream.thread_type = "AUTO"
                yield from _pick(decoded_frames(stream), indices[done:])

    def _by_skipping(self, stream: Any, times: Sequence[int]) -> Iterator[Any]:
        """Ends early at a frame that does not come, or whose keyframe was no whole picture."""
        wanted, whole = deque(times), set()
        for frame in decoded_frames(stream, self._needed(stream, times)):
            if frame.pict_type == PictureType.I:
                whole.add(frame.pts)
            while wanted and frame.pts == wanted[0]:
                if self._keyframe_of(wanted.popleft()) not in whole:
                    return
                yield frame

    def _keyframe_of(self, time: int) -> int:
        return self._keyframes[bisect_right(self._keyframes, time) - 1]

    def _needed(self, stream: Any, times: Sequence[int]) -> Iterator[Any]:
        """The packets from each frame's keyframe up to its own. None stands for a gap."""
        by_keyframe = defaultdict(set)
        for time in times:
            by_keyframe[self._keyframe_of(time)].add(time)
        pending, has_gap = set[int](), True
        for packet in video_packets(stream):
            pending |= by_keyframe.pop(packet.pts, set())
            if pending:
                # A picture that no other refers to need not be decoded at all.
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in pending else "NONREF"
                pending.discard(packet.pts)
                yield packet
                has_gap = False
            elif not by_keyframe:
                break
            elif not has_gap:
                yield None
                has_gap = True
        yield None


def _pick(frames: Iterator[Any], indices: Sequence[int]) -> Iterator[Any]:
    """A cut or damaged clip has a few more packets than pictures: its last then stands in."""
    at, frame, numbered = -1, None, enumerate(frames)
    for index in indices:
        while at < index and (following := next(numbered, None)):
            at, frame = following
        if frame is None:
            raise ValueError("it has no frames")
        yield frame


def stated_count(stream: Any) -> int:
    count = int(stream.frames) if stream.frames < _PLACEHOLDER_COUNT else 0
    if stream.container.format.name == "avi" and stream.guessed_rate:  # it counts ticks
        return round(count * min(float(stream.time_base * stream.guessed_rate), 1))
    return count


def limited_packets(stream: Any, opened: Callable[[], Opened]) -> Iterator[Any]:
    """All of them, unless the header, an estimate or their count says that they are too many."""
    stated = stated_count(stream)
    listed = stated if stream.container.format.name.startswith("mov") else 0  # frame by frame
    _check(listed)
    packets = video_packets(stream)
    yield from islice(packets, judged_after := max(listed, _FEW))
    if (following := next(packets, None)) is None:
        return
    with opened() as other:
        estimate = _estimate(other)
    _check(stated if estimate is None else estimate)
    # An estimate that was a little low stands, since a refusal after it would come late.
    most = stated + MOST_COUNTED_FRAMES if estimate is None else 2 * MOST_FRAMES
    rest = chain([following], packets)
    yield from islice(rest, most - judged_after)
    if next(rest, None) is not None:
        _check(most)
        raise ValueError(
            f"it has over {most:,} frames, which is the most for a file that states no count "
            "and cannot be sampled by seeking: cut it, or copy its video into an MP4"
        )


def _estimate(stream: Any) -> int | None:
    """From windows of time that are spread evenly over the file. None if it cannot seek."""
    if (start := stream.start_time) is not None:
        with suppress(av.FFmpegError):
            last = [stamp for stamp, _ in islice(_marks_from(stream, _FAR), _FEW)]
            stated = (stream.container.duration or 0) / av.time_base / stream.time_base
            end = max(last, default=start + stated)  # FLV ends in an empty keyframe
            if len(last) < _FEW and end > start:
                return _estimate_between(stream, start, end)
    return None


def _estimate_between(stream: Any, start: int, end: float) -> int:
    stretch, frames = (end - start) / _PLACES, 0.0
    width, bytes_a_frame = stretch / _STRETCH_IN_WINDOWS, []
    for place in range(_PLACES):
        opening = start + (place + 0.5) * stretch
        marks = _marks_through(stream, opening, width)
        stamps = {stamp for stamp, _ in marks}
        rate = sum(opening <= stamp < opening + width for stamp, _ in marks) / width
        if len(stamps) == _PACKETS_AT_A_PLACE and max(stamps) < opening + width:
            rate = (len(stamps) - 1) / (max(stamps) - min(stamps))
            if max(stamps) < opening:  # keyframes are rare, and this may be an earlier burst's rate
                bytes_a_frame.append((marks[-1][1] - marks[0][1]) / (len(marks) - 1))
        frames += min(rate * stretch, MOST_FRAMES / 4)  # no one burst decides
        if frames > 1.1 * MOST_FRAMES:
            break
    else:
        steady = float(1 + (end - start) * stream.time_base * (stream.guessed_rate or 0))
        frames = steady if abs(frames - steady) < steady / 100 else frames
    if any(bytes_a_frame):
        frames = min(frames, stream.container.size / fmean(bytes_a_frame))
    return round(frames)


def _marks_through(stream: Any, opening: float, width: float) -> list[Mark]:
    """From a keyframe before the window until past it, unless that is too many packets."""
    marks, beyond = [], 0
    for mark in islice(_marks_from(stream, opening - width / 2), _PACKETS_AT_A_PLACE):
        marks.append(mark)
        beyond += mark[0] >= opening + width
        if beyond > 16:  # frames are stored out of order, but by no more
            break
    return marks


def _marks_from(stream: Any, tick: float) -> Iterator[Mark]:
    stream.container.seek(round(tick), stream=stream)
    for packet in stream.container.demux(stream):
        if packet.size and (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            yield stamp, packet.pos or 0


def _check(frames: int) -> None:
    if frames > MOST_FRAMES:
        raise ValueError(f"it has over {MOST_FRAMES:,} frames, which is the most: cut it")
