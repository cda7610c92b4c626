"""Reads a video, from a file or a list of frames, converting only the frames that are asked for."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import av
import numpy as np
from PIL import Image
from pydantic import ConfigDict, PositiveFloat, PositiveInt

from mmexport.runtime.bundle.contract import Record
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.image import load_image, pixels_of
from mmexport.runtime.media.io.sources import (
    MAX_DAMAGED_SHARE,
    MediaSource,
    label_of,
    locate,
    open_stream,
    unreadable,
)
from mmexport.runtime.media.io.video_index import FrameIndex
from mmexport.runtime.utils import Array

LIST_FPS = 2.0

# In formats whose timestamps may jump, a gap of more seconds than this is closed, as in ffplay.
_LONGEST_STEP = 10
# Frames within this many seconds of a steady rate are chosen by index, as in transformers.
_DRIFT = 0.25
logger = logging.getLogger("mmexport")


class FrameChoice(Record):
    """A user's options for sampling a video's frames."""

    model_config = ConfigDict(allow_inf_nan=False)

    fps: PositiveFloat | None = None
    max_frames: PositiveInt | None = None


class Video(ABC):
    choice: FrameChoice
    count: int
    rate: float  # frames per second
    size: tuple[int, int]  # width, height, upright

    @abstractmethod
    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Yields the frames at `indices`, which must not decrease.

        An index counts ticks at `rate`, so a video with a variable rate may repeat a frame.
        """

    def content(self, indices: Sequence[int]) -> Iterator[bytes]:
        """Yields bytes that identify the chosen frames, for a cache key."""
        for frame in self.frames(indices):
            yield from pixels_of(frame)


class VideoFile(Video):
    def __init__(self, source: MediaSource, label: str, choice: FrameChoice) -> None:
        self._source, self._label, self.choice = source, label, choice
        self._opened = partial(open_stream, source, "video", label)
        with self._opened() as stream:
            self._index = FrameIndex(stream)
            if self._index.packets < self._index.stated * (1 - MAX_DAMAGED_SHARE):
                counts = self._index.packets, self._index.stated
                logger.warning("%s may be cut short: it holds %d of its %d frames", label, *counts)
            self._timing = Timing(stream, self._index)
        self.count, self.rate = self._index.count, self._timing.rate or LIST_FPS
        first = next(self._index.frames(self._opened, [0]))
        self._is_mirrored = _is_mirrored(first)
        self.size = self._upright(first).size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return map(self._upright, self._index.frames(self._opened, self._timing.shown_at(indices)))

    def _upright(self, frame: Any) -> Image.Image:
        try:
            image = _picture_of(frame)
        except (av.FFmpegError, ValueError) as error:
            raise unreadable(self._label, error) from error
        if self._is_mirrored:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image

    def content(self, indices: Sequence[int]) -> Iterator[bytes]:
        if isinstance(self._source, bytes):
            yield self._source
            return
        try:
            with self._source.open("rb") as file:
                yield from iter(lambda: file.read(1 << 20), b"")
        except OSError as error:
            raise unreadable(self._label, error) from error


def _is_mirrored(frame: Any) -> bool:
    """Whether the display matrix flips the frame, which PyAV's `rotation` does not tell."""
    with suppress(KeyError, ValueError):  # no matrix, or side data that PyAV does not know
        matrix = np.frombuffer(frame.side_data["DISPLAYMATRIX"], np.int32).reshape(3, 3)
        return bool(np.linalg.det(matrix[:2, :2]) < 0)
    return False


def _picture_of(frame: Any) -> Image.Image:
    if frame.format.has_palette or any(each.is_alpha for each in frame.format.components):
        return load_image(Image.fromarray(frame.to_ndarray(format="rgba")), "a frame")
    image: Image.Image = frame.to_image()
    return image


class FrameList(Video):
    """A video given as frames that are already sampled, at a rate of `choice.fps`."""

    def __init__(self, frames: Sequence[object], label: str, choice: FrameChoice) -> None:
        if not frames:
            raise MMExportError(f"cannot read {label}: it has no frames")
        self._frames, self._label, self.choice = frames, label, choice
        self.count, self.rate = len(frames), choice.fps or LIST_FPS
        self.size = next(self.frames([0])).size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        for index in indices:
            yield load_image(self._frames[index], f"frame {index} of {self._label}")


def load_video(source: object, where: str, choice: FrameChoice) -> Video:
    if isinstance(source, Video):
        return source
    label = label_of(source, "video", where)
    try:
        if isinstance(source, np.ndarray) and source.ndim != 4:
            raise ValueError(f"the array is {source.shape}, not (frames, height, width, 3)")
        if isinstance(source, list | tuple | np.ndarray):
            return FrameList(list(source), label, choice)
        return VideoFile(locate(source, "list of frames or array"), label, choice)
    except (OSError, ValueError) as error:
        raise unreadable(label, error) from error


class Timing:
    """A video's mean frame rate, and which frame is on screen at each tick of that rate."""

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
        """The index of the frame on screen at each of `steps`, which are ticks of the mean rate."""
        return steps if self._shown is None else self._shown[list(steps)].tolist()


def _seconds(stream: Any, times: Array) -> Array:
    steps = np.diff(times) * float(stream.time_base)
    if stream.container.format.flags & av.format.Flags.ts_discont.value:  # as in joined MPEG-TS
        steps[steps > _LONGEST_STEP] = np.median(steps)
    return np.append(0, np.cumsum(steps))
