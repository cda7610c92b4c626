"""Holding a video to the limit on frames. Counting that many would take seconds."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from statistics import fmean
from typing import Any

import av

from mmexport.runtime.media.container import Opened, video_packets
from mmexport.runtime.media.limits import MOST_COUNTED_FRAMES, MOST_FRAMES

_PLACEHOLDER_COUNT = 1 << 30  # or more, in an AVI or IVF that was written to a pipe
_FEW = 20_000  # packets, which take a tenth of a second to count
_PLACES = 128
_STRETCH_IN_WINDOWS = 32  # one window of each stretch is counted
_PACKETS_AT_A_PLACE = 600
_FAR = 1 << 48  # ticks: past any file's end
Mark = tuple[int, int]  # a packet's time stamp, and its place in bytes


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
