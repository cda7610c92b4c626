"""Decoding some of a video's frames, and as few of the others as its format allows."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from av.video.frame import PictureType

from mmexport.runtime.media.io.sources import MOST_FRAMES, Opened, decoded_frames, video_packets

# Their packets say when each picture is shown. Others, such as AVI, leave that to the decoder.
_TIMED_FORMATS = ("mov", "matroska")
_PLACEHOLDER_COUNT = 1 << 30  # or more, in an AVI or IVF that was written to a pipe


class FrameIndex:
    """From the packets alone, since many containers state no count or a wrong one."""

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


def limited_packets(stream: Any) -> Iterator[Any]:
    """Yields a video's packets, and refuses it as soon as they are known to be too many."""
    # Only an MP4's header lists every frame. Others may state a wrong count.
    listed = stated_count(stream) if stream.container.format.name.startswith("mov") else 0
    for count, packet in enumerate(video_packets(stream), 1):
        if max(count, listed) > MOST_FRAMES:
            raise ValueError(f"it has over {MOST_FRAMES:,} frames, which is the most: cut it")
        yield packet
