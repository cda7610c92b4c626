"""Holding a video to the limit on frames. Counting that many would take seconds."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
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


def stated_count(stream: Any) -> int:
    return int(stream.frames) if stream.frames < _PLACEHOLDER_COUNT else 0


def limited_packets(stream: Any, opened: Callable[[], Opened]) -> Iterator[Any]:
    """All of them, unless the header, an estimate or their count says that they are too many."""
    stated = stated_count(stream)
    _check(stated)
    packets = video_packets(stream)
    yield from islice(packets, judged_after := max(stated, _FEW))
    if (following := next(packets, None)) is None:
        return
    with opened() as other:
        estimate = _estimate(other)
    _check(estimate or 0)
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
            last = list(islice(_stamps_from(stream, _FAR), _FEW))
            stated = (stream.container.duration or 0) / av.time_base / stream.time_base
            end = max(last, default=start + stated)  # FLV ends in an empty keyframe
            if len(last) < _FEW and end > start:
                return _estimate_between(stream, start, end)
    return None


def _estimate_between(stream: Any, start: int, end: float) -> int:
    stretch, frames = (end - start) / _PLACES, 0.0
    for place in range(_PLACES):
        rate = _rate_at(stream, start + (place + 0.5) * stretch, stretch / _STRETCH_IN_WINDOWS)
        frames += min(rate * stretch, MOST_FRAMES / 4)  # no one burst decides
        if frames > 1.1 * MOST_FRAMES:
            return round(frames)
    steady = 1 + (end - start) * stream.time_base * (stream.guessed_rate or 0)
    return round(float(steady) if abs(frames - steady) < steady / 100 else frames)


def _rate_at(stream: Any, start: float, width: float) -> float:
    """Frames in a tick: in the window, or on the way there if its end is too many packets off."""
    stamps, beyond = [], 0
    for stamp in islice(_stamps_from(stream, start), _PACKETS_AT_A_PLACE):
        stamps.append(stamp)
        beyond += stamp >= start + width
        if beyond > 16:  # frames are stored out of order, but by no more
            break
    if not beyond and len(set(stamps)) == _PACKETS_AT_A_PLACE:
        return (len(stamps) - 1) / (max(stamps) - min(stamps))
    return sum(start <= stamp < start + width for stamp in stamps) / width


def _stamps_from(stream: Any, tick: float) -> Iterator[int]:
    stream.container.seek(round(tick), stream=stream)
    stamps = (each.pts or each.dts for each in stream.container.demux(stream) if each.size)
    return (stamp for stamp in stamps if stamp is not None)


def _check(frames: int) -> None:
    if frames > MOST_FRAMES:
        raise ValueError(f"it has over {MOST_FRAMES:,} frames, which is the most: cut it")
