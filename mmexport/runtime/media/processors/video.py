"""Plans a video for a tower of patches or of tiles. Each step in time is one tower item."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.components import Profile, Range
from mmexport.runtime.bundle.preprocessing import Grid, Patches, TiledVideoSpec, VideoSpec
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.io.video import Video
from mmexport.runtime.media.processors import video_layout
from mmexport.runtime.media.processors.base import (
    PlannedMedia,
    Precomputed,
    Processor,
    Span,
    TowerInputs,
)
from mmexport.runtime.media.processors.frame_choice import frame_indices
from mmexport.runtime.media.processors.image_ops import Size, resize
from mmexport.runtime.media.processors.patches import PatchProcessor, patch_inputs, token_grid
from mmexport.runtime.media.processors.tiles import scaled, tile_inputs
from mmexport.runtime.media.processors.video_layout import STEP_TEXT_TOKENS
from mmexport.runtime.utils import Array, round_up

# To fit the context, a step shrinks to this many tokens. Beyond that, fewer frames are taken.
LEGIBLE_TOKENS = 128
# If the user chose the frames, a step shrinks down to this. Beyond that, the prompt is refused.
LEAST_TOKENS = 16


class VideoProcessor(Processor[VideoSpec]):
    shorter_prompt = "lower --max-frames"

    def __init__(self, spec: VideoSpec) -> None:
        super().__init__(spec)
        self._frames = PatchProcessor(spec.frames)
        self.wrapper = (spec.layout and spec.layout.replaces) or ()

    def plan(self, item: Video, budget: int) -> PlannedMedia:
        return PatchedVideo(self.spec, item, budget)

    def prompt_text(self, item: PlannedMedia, placeholder: str) -> str:
        if self.spec.layout is None:
            return super().prompt_text(item, placeholder)
        return video_layout.video_text(self.spec.layout, item, placeholder)

    def layout_texts(self) -> Iterable[str]:
        return video_layout.texts_of(self.spec.layout) if self.spec.layout else ()

    def spans(self, item: PlannedMedia) -> list[Span]:
        if self.spec.layout:
            return _span_for_each_step(item)
        if (rate := self.spec.positions_per_second) is None:
            return [Span(item.grid)]
        return [Span(item.grid, float(np.float32(rate) * np.float32(item.seconds_per_step)))]

    def capped(self, tokens: int) -> VideoSpec:
        """The spec with a limit on the tokens of each step."""
        return self.spec.model_copy(update={"frames": self._frames.capped(tokens)})

    def profile(self, context: int, batch: int) -> Profile:
        return self._frames.profile(context, batch)

    def describe(self, media: Sequence[PlannedMedia]) -> dict[str, Array]:
        if self.spec.layout:
            return video_layout.describe_times(media)
        if not any(item.kind == "video" for item in media):
            return {}
        return {"seconds_per_step": np.array([item.seconds_per_step for item in media], np.float32)}

    def restore(self, saved: Embedded) -> Precomputed:
        item = self._frames.restore(saved)
        item.frames = self.spec.frames_in(item.grid[0])
        if self.spec.layout:
            video_layout.restore_times(self.spec.layout, saved, item)
        return item

    def output_grid(self, item: PlannedMedia) -> Grid:
        return self._frames.output_grid(item)


class PatchedVideo(PlannedMedia):
    kind = "video"

    def __init__(self, spec: VideoSpec, video: Video, budget: int) -> None:
        """Chooses frames and a size that fit `budget` tokens, if possible."""
        self._spec, self._video = spec, video
        per_step, text = spec.frames.frames_per_patch, STEP_TEXT_TOKENS if spec.layout else 0
        step_tokens = min(math.prod(token_grid(spec.frames, *video.size)), LEGIBLE_TOKENS) + text
        # The source's own choice stands if it fits, as it may where a long clip's frames shrink.
        usual = [spec.usual_frames] if spec.clip else []
        for fitting in (*usual, spec.frames_in(budget // step_tokens)):
            self._indices = frame_indices(spec, video, fitting, per_step)
            frames = len(self._indices) * spec.repeats
            steps = math.ceil(frames / per_step)
            self._first_size = _first_size(spec, video.size, frames)
            rows, columns = _step_grid(spec, spec.frames, self._first_size, frames)
            if steps * (rows * columns + text) <= budget:
                break
        if steps * (rows * columns + text) > budget:
            smaller = PatchProcessor(spec.frames).capped(max(budget // steps - text, LEAST_TOKENS))
            rows, columns = _step_grid(spec, smaller, self._first_size, frames)
        self.grid = (steps, rows, columns)
        self.resized_size = (columns * spec.frames.token_edge, rows * spec.frames.token_edge)
        self.frames = spec.frames_in(steps)
        self.seconds_per_step = per_step / (frames / video.count * video.rate)
        shown = np.repeat(self._indices, spec.repeats) / video.rate
        by_step = np.pad(shown, (0, -frames % per_step), "edge").reshape(steps, per_step)
        self.step_seconds = ((by_step[:, 0] + by_step[:, -1]) / 2).tolist()
        self.duration = video.count / video.rate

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


def _step_grid(spec: VideoSpec, patches: Patches, size: Size, frames: int) -> tuple[int, int]:
    """A step's token rows and columns, within the limits on a frame and those on the clip."""
    if (clip := spec.clip) is None:
        return token_grid(patches, *size)
    most, padded = clip.max_pixels, round_up(frames, patches.frames_per_patch)
    if clip.frame_pixels:
        most = frames * max(min(clip.frame_pixels, most // frames), int(clip.min_pixels * 1.05))
    limits = {
        "min_pixels": min(clip.min_pixels, padded * patches.min_pixels),
        "max_pixels": min(most, padded * patches.max_pixels),
    }
    return token_grid(patches.model_copy(update=limits), *size, padded)


def _first_size(spec: VideoSpec, size: Size, frames: int) -> Size:
    if spec.first_shrink is None:
        return size
    area = min(spec.first_shrink.frame_pixels, spec.first_shrink.video_pixels // frames)
    shrink = max(math.sqrt(size[0] * size[1] / max(area, 1)), 1)
    return max(int(size[0] / shrink), 1), max(int(size[1] / shrink), 1)


def _span_for_each_step(item: PlannedMedia) -> list[Span]:
    return [Span((1, *item.grid[1:]))] * item.grid[0]


class TiledVideoProcessor(Processor[TiledVideoSpec]):
    shorter_prompt = VideoProcessor.shorter_prompt
    rows_as = "image"

    def plan(self, item: Video, budget: int) -> PlannedMedia:
        return TiledVideo(self.spec, item, budget)

    def prompt_text(self, item: PlannedMedia, placeholder: str) -> str:
        return video_layout.video_text(self.spec.layout, item, placeholder)

    def layout_texts(self) -> Iterable[str]:
        return video_layout.texts_of(self.spec.layout)

    def spans(self, item: PlannedMedia) -> list[Span]:
        return _span_for_each_step(item)

    def capped(self, tokens: int) -> TiledVideoSpec:
        return self.spec  # no image takes fewer tokens than a frame

    def profile(self, context: int, batch: int) -> Profile:
        return {"items": Range.up_to(1, batch, batch)}

    def describe(self, media: Sequence[PlannedMedia]) -> dict[str, Array]:
        return video_layout.describe_times(media)

    def restore(self, saved: Embedded) -> Precomputed:
        tokens, size = self.spec.tokens_per_tile, (self.spec.tile_size,) * 2
        item = Precomputed(saved, (math.ceil(len(saved.rows) / tokens), 1, tokens), size)
        item.frames = item.grid[0]
        video_layout.restore_times(self.spec.layout, saved, item)
        return item

    def output_grid(self, item: PlannedMedia) -> Grid:
        return item.frames, 1, 1


class TiledVideo(PlannedMedia):
    kind = "video"

    def __init__(self, spec: TiledVideoSpec, video: Video, budget: int) -> None:
        self._spec, self._video = spec, video
        fitting = budget // (spec.tokens_per_tile + STEP_TEXT_TOKENS)
        self._indices = frame_indices(spec, video, fitting)
        self.frames, self.resized_size = len(self._indices), (spec.tile_size, spec.tile_size)
        self.grid = (self.frames, 1, spec.tokens_per_tile)
        self.step_seconds = [index / video.rate for index in self._indices]
        self.duration = video.count / video.rate

    def content(self) -> Iterator[bytes]:
        yield repr(self._indices).encode()
        yield from self._video.content(self._indices)

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        tiles = ((self._resize(frame), 0, 0) for frame in self._video.stored_frames(self._indices))
        while batch := list(islice(tiles, most)):
            yield tile_inputs(batch, self._spec.tile_size, self._spec.pixels)

    def _resize(self, frame: Image.Image) -> Image.Image:
        if edge := self._spec.longest_edge:
            frame = resize(frame, scaled(frame.size, edge), self._spec.pixels)
        return resize(frame, self.resized_size, self._spec.pixels)
