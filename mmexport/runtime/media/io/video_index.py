"""Indexes a video's packets, to decode chosen frames and as few others as the format allows."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from av.video.frame import PictureType

from mmexport.runtime.media.io.sources import MOST_FRAMES, Opened, decoded_frames, video_packets

# Formats whose packets carry presentation times. Others, such as AVI, leave those to the decoder.
_TIMED_FORMATS = ("mov", "matroska")
_PLACEHOLDER_COUNT = 1 << 30  # an AVI or IVF written to a pipe states at least this many frames


class FrameIndex:
    """A video's frame count, timestamps and keyframes, read from its packets without decoding.

    The header will not do, since many containers state no count or a wrong one.
    """

    def __init__(self, stream: Any) -> None:
        self.stated = stated_count(stream)
        stamps: list[int | None] = []
        keyframes: list[int] = []
        self.packets = 0
        for packet in limited_packets(stream):
            self.packets += 1
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if not packet.is_discard:
                stamps.append(packet.pts)
        if keyframes and None not in (*stamps, *keyframes):
            first = min(keyframes)  # earlier frames refer to a part that was cut off
            stamps = [each for each in stamps if each is not None and each >= first]
        self.count = len(stamps)
        # Timestamps repeat in concatenated files.
        self.times = np.unique(np.array([each for each in stamps if each is not None], np.int64))
        self.is_timed = len(self.times) == self.count
        is_trusted = self.is_timed and stream.container.format.name.startswith(_TIMED_FORMATS)
        self._keyframes = keyframes if is_trusted and keyframes == sorted(keyframes) else []

    def frames(self, opened: Callable[[], Opened], indices: Sequence[int]) -> Iterator[Any]:
        """Decodes the frames at non-decreasing `indices`, skipping the others where possible."""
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
        """Yields the frames at `times`, stopping at one that is missing or lacks its I-frame."""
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
        """Yields the packets from each wanted frame's keyframe to the frame. None marks a gap."""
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
    """Picks frames by index. The last one stands in for any that a cut or damaged clip lacks."""
    at, frame, numbered = -1, None, enumerate(frames)
    for index in indices:
        while at < index and (following := next(numbered, None)):
            at, frame = following
        if frame is None:
            raise ValueError("it has no frames")
        yield frame


def stated_count(stream: Any) -> int:
    """The number of frames that the header states, or 0 if it states none."""
    count = int(stream.frames) if stream.frames < _PLACEHOLDER_COUNT else 0
    if stream.container.format.name == "avi" and stream.guessed_rate:  # AVI counts ticks
        return round(count * min(float(stream.time_base * stream.guessed_rate), 1))
    return count


def limited_packets(stream: Any) -> Iterator[Any]:
    """Yields a video's packets, and raises as soon as they are known to be too many."""
    # Only an MP4's header lists every frame. Others may state a wrong count.
    listed = stated_count(stream) if stream.container.format.name.startswith("mov") else 0
    for count, packet in enumerate(video_packets(stream), 1):
        if max(count, listed) > MOST_FRAMES:
            raise ValueError(f"it has over {MOST_FRAMES:,} frames, which is the most: cut it")
        yield packet
