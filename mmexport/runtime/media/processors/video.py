"""Chooses a video's frames and their size. Each step of a few frames is one tower item."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.components import Profile
from mmexport.runtime.bundle.preprocessing import Grid, VideoSpec
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.io.video import FrameList, Video
from mmexport.runtime.media.processors.base import (
    PlannedMedia,
    Precomputed,
    Processor,
    Span,
    TowerInputs,
)
from mmexport.runtime.media.processors.image_ops import resize
from mmexport.runtime.media.processors.patches import PatchProcessor, patch_inputs, token_grid
from mmexport.runtime.utils import Array

# To fit the context, a step shrinks to this many tokens. Beyond that, fewer frames are taken.
LEGIBLE_TOKENS = 128
# If the user chose the frames, a step shrinks down to this. Beyond that, the prompt is refused.
LEAST_TOKENS = 16


class VideoProcessor(Processor[VideoSpec]):
    shorter_prompt = "lower --max-frames"

    def __init__(self, spec: VideoSpec) -> None:
        super().__init__(spec)
        self._frames = PatchProcessor(spec.frames)

    def plan(self, item: Video, budget: int) -> PlannedMedia:
        return PatchedVideo(self.spec, item, budget)

    def spans(self, item: PlannedMedia) -> list[Span]:
        if (rate := self.spec.positions_per_second) is None:
            return [Span(item.grid)]
        return [Span(item.grid, float(np.float32(rate) * np.float32(item.seconds_per_step)))]

    def capped(self, tokens: int) -> VideoSpec:
        """The spec with a limit on the tokens of each step."""
        return self.spec.model_copy(update={"frames": self._frames.capped(tokens)})

    def profile(self, context: int, batch: int) -> Profile:
        return self._frames.profile(context, batch)

    def describe(self, media: Sequence[PlannedMedia]) -> dict[str, Array]:
        if not any(item.kind == "video" for item in media):
            return {}
        return {"seconds_per_step": np.array([item.seconds_per_step for item in media], np.float32)}

    def restore(self, saved: Embedded) -> Precomputed:
        item = self._frames.restore(saved)
        item.frames = self.spec.frames_in(item.grid[0])
        return item

    def output_grid(self, item: PlannedMedia) -> Grid:
        return self._frames.output_grid(item)


class PatchedVideo(PlannedMedia):
    kind = "video"

    def __init__(self, spec: VideoSpec, video: Video, budget: int) -> None:
        """Chooses frames and a size that fit `budget` tokens, if possible."""
        self._spec, self._video = spec, video
        self._indices = frame_indices(spec, video, _most_frames(spec, video, budget))
        frames, per_step = len(self._indices) * spec.repeats, spec.frames.frames_per_patch
        steps = math.ceil(frames / per_step)
        self._first_size = _first_size(spec, video.size, frames)
        rows, columns = token_grid(spec.frames, *self._first_size)
        if steps * rows * columns > budget:
            smaller = PatchProcessor(spec.frames).capped(max(budget // steps, LEAST_TOKENS))
            rows, columns = token_grid(smaller, *self._first_size)
        self.grid = (steps, rows, columns)
        self.resized_size = (columns * spec.frames.token_edge, rows * spec.frames.token_edge)
        self.frames = spec.frames_in(steps)
        self.seconds_per_step = per_step / (frames / video.count * video.rate)

    def content(self) -> Iterator[bytes]:
        yield repr((self._indices, self._first_size)).encode()
        yield from self._video.content(self._indices)

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        spec = self._spec
        resized = map(self._resize, self._video.frames(self._indices))
        frames = (frame for frame in resized for _ in range(spec.repeats))
        while step := list(islice(frames, spec.frames.frames_per_patch)):
            yield patch_inputs(spec.frames, step)

    def _resize(self, frame: Image.Image) -> Image.Image:
        pixels = self._spec.frames.pixels
        if self._spec.first_shrink is not None:
            frame = resize(frame, self._first_size, pixels)
        return resize(frame, self.resized_size, pixels)


def frame_indices(spec: VideoSpec, video: Video, most: int) -> list[int]:
    total, is_list = video.count, isinstance(video, FrameList)
    fps = None if is_list else video.choice.fps or spec.fps
    if spec.spacing == "ends":
        at_rate = range(0, total, max(round(video.rate / fps), 1) if fps else 1)
        if len(at_rate) <= most:
            return list(at_rate)
        return [round(index * (total - 1) / max(most - 1, 1)) for index in range(most)]
    count = min(total, most)
    if fps:
        wanted = int(min(max(total / video.rate * fps, spec.min_frames), count))
        count = wanted - wanted % spec.frames.frames_per_patch or wanted
    # Rounded through fp32, as in the source processor.
    starts = (np.arange(count) * (total / count)).astype(np.float32)
    return [int(start) for start in starts]


def _first_size(spec: VideoSpec, size: tuple[int, int], frames: int) -> tuple[int, int]:
    if spec.first_shrink is None:
        return size
    area = min(spec.first_shrink.frame_pixels, spec.first_shrink.video_pixels // frames)
    shrink = max(math.sqrt(size[0] * size[1] / max(area, 1)), 1)
    return max(int(size[0] / shrink), 1), max(int(size[1] / shrink), 1)


def _most_frames(spec: VideoSpec, video: Video, budget: int) -> int:
    if video.choice.max_frames:
        return video.choice.max_frames
    if isinstance(video, FrameList):
        return spec.usual_frames
    if video.choice.fps:
        return spec.max_frames
    step_tokens = min(math.prod(token_grid(spec.frames, *video.size)), LEGIBLE_TOKENS)
    fitting = spec.frames_in(budget // step_tokens)
    return min(spec.usual_frames, max(fitting, spec.min_frames))
