"""Decoding some of a video's frames, and as few of the others as its format allows."""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import dropwhile, islice
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from mmexport.runtime.media.container import decoded_frames
from mmexport.runtime.media.limits import MOST_FRAMES

# Their packets say when each picture is shown. Others, such as AVI, leave that to the decoder.
_TIMED_FORMATS = ("mov", "matroska")
_PLACES, _PACKETS_AT_A_PLACE = 32, 500
_PLACEHOLDER_COUNT = 1 << 30  # or more, in an AVI or IVF that was written to a pipe
Opened = AbstractContextManager[Any]  # gives the stream


class FrameIndex:
    """From the packets alone, since many containers state no count or a wrong one."""

    def __init__(self, stream: Any, opened: Callable[[], Opened]) -> None:
        self.stated = stream.frames if stream.frames < _PLACEHOLDER_COUNT else 0
        _check_count(self.stated)
        seconds = (stream.container.duration or 0) / av.time_base
        may_be_long = not seconds or seconds * (stream.guessed_rate or 0) > MOST_FRAMES
        if not self.stated and may_be_long:
            with opened() as other:  # counting so many would take seconds
                _check_count_by_samples(other)
        stamps: list[int | None] = []
        keyframes: list[int] = []
        self.packets = 0
        for packet in islice(_packets(stream), MOST_FRAMES + 1):
            self.packets += 1
            keyframes += [packet.pts] * packet.is_keyframe
            stamps += [packet.pts] * (not packet.is_discard)
        _check_count(len(stamps))
        if keyframes and None not in (
            *stamps,
            *keyframes,
        ):  # those shown earlier refer to what was cut off
            first = min(keyframes)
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
        for packet in _packets(stream):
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


def _packets(stream: Any) -> Iterator[Any]:
    packets = dropwhile(lambda each: not each.is_keyframe, stream.container.demux(stream))
    return (packet for packet in packets if packet.size)


def _check_count_by_samples(stream: Any) -> None:
    """Strides through the file, and takes each stretch at the lower of the rates at its ends."""
    reached = stream.start_time or 0
    frames, earlier_rate = 1.0, math.inf
    with suppress(av.FFmpegError):  # what cannot seek is counted
        for _ in range(2 * _PLACES):
            packets = islice(_packets(stream), _PACKETS_AT_A_PLACE)
            times = sorted({packet.pts for packet in packets if packet.pts is not None})
            if not times or not (rate := _frames_a_tick(stream, times)):
                return
            frames += max(times[-1] - reached, 0) * min(rate, earlier_rate)
            _check_count(round(frames))
            if len(times) < _PACKETS_AT_A_PLACE:
                return
            reached, earlier_rate = max(reached, times[-1]), rate
            stream.container.seek(reached + math.ceil(MOST_FRAMES / _PLACES / rate), stream=stream)


def _frames_a_tick(stream: Any, times: Sequence[int]) -> float:
    """The nominal rate if the stamps, which are rounded, agree with it."""
    steps = len(times) - 1 - len(times) // 16  # reordered frames leave gaps among the last
    span = times[steps] - times[0]
    nominal = float((stream.guessed_rate or 0) * stream.time_base)
    return nominal if abs(span * nominal - steps) <= nominal else steps / span


def _pick(frames: Iterator[Any], indices: Sequence[int]) -> Iterator[Any]:
    """A cut or damaged clip has a few more packets than pictures: its last then stands in."""
    at, frame, numbered = -1, None, enumerate(frames)
    for index in indices:
        while at < index and (following := next(numbered, None)):
            at, frame = following
        if frame is None:
            raise ValueError("it has no frames")
        yield frame


def _check_count(frames: int) -> None:
    if frames > MOST_FRAMES:
        raise ValueError(f"it has over {MOST_FRAMES:,} frames, which is the most: cut it")
