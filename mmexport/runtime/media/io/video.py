"""Reads a video, from a file or a list of frames, converting only the frames that are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property, partial
from itertools import islice
from typing import Any

import av
import numpy as np
from PIL import Image
from pydantic import ConfigDict, PositiveFloat, PositiveInt

from mmexport.runtime.bundle.contract import Record
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.color import picture_of
from mmexport.runtime.media.io.image import (
    UnreadImage,
    load_image,
    open_images,
    pixels_of,
    square_size,
    squared,
)
from mmexport.runtime.media.io.sources import (
    FRAME_LIMIT,
    LONGEST_STEP,
    MOST_FRAME_PIXELS,
    MOST_PARTS,
    MediaSource,
    file_of,
    label_of,
    locate,
    open_stream,
    unreadable,
)
from mmexport.runtime.media.io.tiff import is_tiff
from mmexport.runtime.media.io.truncation import check_whole
from mmexport.runtime.media.io.video_index import FrameIndex
from mmexport.runtime.utils import Array

LIST_FPS = 2.0

# Frames within this many seconds of a steady rate are chosen by index, as in transformers.
_DRIFT = 0.25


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

    def stored_frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """The same, in pixels that may not be square, for a model that stretches every frame."""
        return self.frames(indices)

    def content(self, indices: Sequence[int]) -> Iterator[bytes]:
        """Yields bytes that identify the chosen frames, for a cache key."""
        for frame in self.frames(indices):
            yield from pixels_of(frame)


class VideoFile(Video):
    def __init__(
        self, source: MediaSource, label: str, choice: FrameChoice, allow_partial: bool
    ) -> None:
        self._source, self._label, self.choice = source, label, choice
        self._opened = partial(open_stream, source, "video", label)
        with self._opened() as stream:
            if not allow_partial:
                check_whole(source, stream)
            self._index = FrameIndex(stream, allow_partial)
            self._aspect = float(stream.sample_aspect_ratio or 1)
            self._timing = Timing(stream, self._index)
        self.count, self.rate = self._index.count, self._timing.rate or LIST_FPS
        first = next(self._index.frames(self._opened, [0]))
        self._is_mirrored = _is_mirrored(first)
        self.size = self._upright(first, self._aspect).size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return (self._upright(frame, self._aspect) for frame in self._decoded(indices))

    def stored_frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return (self._upright(frame, 1) for frame in self._decoded(indices))

    def _decoded(self, indices: Sequence[int]) -> Iterator[Any]:
        return self._index.frames(self._opened, self._timing.shown_at(indices))

    def _upright(self, frame: Any, aspect: float) -> Image.Image:
        try:
            width, height = square_size((frame.width, frame.height), aspect)
            if width * height > MOST_FRAME_PIXELS:
                raise ValueError(f"it is shown at {width} x {height}, and {FRAME_LIMIT}")
            image = squared(_picture_of(frame), aspect)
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
    # PyAV frees the name of a colour profile twice if it lists one, which ends the process.
    graph: Any = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=Fraction(1)),
        graph.add("sidedata", mode="delete", type="ICC_PROFILE"),
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    with suppress(KeyError, ValueError):  # no matrix, or side data that PyAV does not know
        matrix = np.frombuffer(graph.vpull().side_data["DISPLAYMATRIX"], np.int32).reshape(3, 3)
        return bool(np.linalg.det(matrix[:2, :2]) < 0)
    return False


def _picture_of(frame: Any) -> Image.Image:
    image = picture_of(frame)
    return image if image.mode == "RGB" else load_image(image, "a frame")


class FrameList(Video):
    """A video given as frames that are already sampled, at a rate of `choice.fps`."""

    def __init__(self, images: Iterable[UnreadImage], label: str, choice: FrameChoice) -> None:
        self.images, self.choice = list(islice(images, MOST_PARTS + 1)), choice
        self.count, self.rate = len(self.images), choice.fps or LIST_FPS
        if not self.count:
            raise MMExportError(f"cannot read {label}: it has no frames")
        for image in self.images:
            if image.pixels > MOST_FRAME_PIXELS:
                raise MMExportError(f"{image.label} has {image.pixels:,} pixels, and {FRAME_LIMIT}")

    @cached_property
    def size(self) -> tuple[int, int]:  # type: ignore[override]
        """Found on first use, so that no frame is decoded before the limits are checked."""
        return self.images[0].read().size

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        return (self.images[index].read() for index in indices)


def load_video(source: object, where: str, choice: FrameChoice, allow_partial: bool) -> Video:
    if isinstance(source, Video):
        return source
    label = label_of(source, "video", where)
    try:
        if isinstance(source, np.ndarray):
            is_grey = source.ndim > 0 and source.shape[-1] > 4  # a width, and not channels
            if source.ndim != (3 if is_grey else 4):
                raise ValueError(f"the array is {source.shape}, not (frames, height, width, 3)")
        if isinstance(source, list | tuple | np.ndarray):
            if len(source) > MOST_PARTS:
                raise ValueError(f"it lists {len(source):,} frames, and the most is {MOST_PARTS:,}")
            frames = (
                image
                for index, frame in enumerate(source)
                for image in open_images(frame, f"frame {index} of {label}", allow_partial)
            )
            return FrameList(frames, label, choice)
        with file_of(located := locate(source, "list of frames or array")) as file:
            if is_tiff(file):  # FFmpeg reads only its first page
                return FrameList(open_images(located, label, allow_partial), label, choice)
        return VideoFile(located, label, choice, allow_partial)
    except (av.FFmpegError, OSError, ValueError) as error:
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
        steps[steps > LONGEST_STEP] = np.median(steps)
    return np.append(0, np.cumsum(steps))
