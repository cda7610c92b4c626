"""When a video's frames are shown."""

from collections.abc import Sequence
from typing import Any

import av
import numpy as np

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.media.video_decoding import FrameIndex

_LONGEST_STEP = 10  # seconds. Where stamps may jump, FFmpeg's own player closes a longer one too.
_DRIFT = 0.25  # seconds from a steady rate, within which frames go by number, as in transformers


class Timing:
    def __init__(self, stream: Any, index: FrameIndex) -> None:
        # AVI's average counts its empty ticks as frames.
        average = None if stream.container.format.name == "avi" else stream.average_rate
        self.rate = float(average or stream.guessed_rate or 0)  # the mean, or 0 if unknown
        self._shown: Array | None = None
        if not index.is_timed or index.count < 2:
            return
        seconds, intervals = _seconds(stream, index.times), index.count - 1
        if abs(seconds[-1] * self.rate - intervals) >= 1:
            self.rate = float(intervals / seconds[-1])
        steady = np.arange(index.count) / self.rate
        if np.abs(seconds - steady).max() > max(_DRIFT, 1 / self.rate):
            self._shown = np.searchsorted(seconds, steady + 1e-6, "right") - 1

    def shown_at(self, steps: Sequence[int]) -> Sequence[int]:
        """The frames that are on screen after so many steps of the mean rate."""
        return steps if self._shown is None else self._shown[list(steps)].tolist()


def _seconds(stream: Any, times: Array) -> Array:
    steps = np.diff(times) * float(stream.time_base)
    if stream.container.format.flags & av.format.Flags.ts_discont.value:  # as in joined MPEG-TS
        steps[steps > _LONGEST_STEP] = np.median(steps)
    return np.append(0, np.cumsum(steps))
