"""Matching a conversation's media to a model's ways of preparing them."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.preprocessing import (
    KINDS,
    ImageSpec,
    Kind,
    MediaSpecs,
    Patches,
    Square,
    Tiles,
)
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.audio import Recording
from mmexport.runtime.media.io.embeddings import (
    Embedded,
)
from mmexport.runtime.media.io.video import Video
from mmexport.runtime.media.processors.audio import WindowedAudio
from mmexport.runtime.media.processors.base import PlannedMedia, TowerInputs
from mmexport.runtime.media.processors.patches import PatchedImage
from mmexport.runtime.media.processors.square import SquareImage
from mmexport.runtime.media.processors.tiles import TiledImage, tiles_text
from mmexport.runtime.media.processors.video import PatchedVideo
from mmexport.runtime.utils import Array

Media = Image.Image | Video | Recording | Embedded

# Of the context, what videos leave free for text and the answer.
TEXT_SHARE = 1 / 8
# What each video gets however large the images beside it. The prompt may then be refused.
LEAST_VIDEO_SHARE = 1 / 16


def kind_of(item: Media) -> Kind:
    if isinstance(item, Embedded):
        return item.kind
    if isinstance(item, Video):
        return "video"
    return "audio" if isinstance(item, Recording) else "image"


def check_kinds(specs: MediaSpecs, items: Sequence[Media]) -> None:
    kinds = [kind_of(item) for item in items]
    for kind in kinds:
        if kind not in specs.kinds:
            *others, last = "text", *specs.kinds
            raise MMExportError(
                f"this model takes no {kind}, only {', '.join(others)} and {last} input"
            )
    if specs.max_images is not None and (images := kinds.count("image")) > specs.max_images:
        raise MMExportError(
            f"the conversation has {images} images, and this model takes only "
            f"{specs.max_images}: ask about each in a conversation of its own"
        )


def plan_image(spec: ImageSpec, image: Image.Image) -> PlannedMedia:
    if isinstance(spec, Tiles):
        return TiledImage(spec, image)
    return SquareImage(spec, image) if isinstance(spec, Square) else PatchedImage(spec, image)


def plan_media(
    specs: MediaSpecs, items: Sequence[Media], width: int, max_context: int
) -> list[PlannedMedia]:
    """`width` is that of the decoder's rows."""
    check_kinds(specs, items)
    planned: dict[int, PlannedMedia] = {}
    for index, item in enumerate(items):
        if isinstance(item, Embedded):
            planned[index] = Precomputed(specs, width, item)
        elif specs.audio and isinstance(item, Recording):
            planned[index] = WindowedAudio(specs.audio, item, max_context)
        elif specs.image and isinstance(item, Image.Image):
            planned[index] = plan_image(specs.image, item)
    # Videos can be made to fit, so they share what the others leave.
    room = int(max_context * (1 - TEXT_SHARE)) - sum(each.tokens for each in planned.values())
    videos = len(items) - len(planned)
    for index, item in enumerate(items):
        if specs.video and isinstance(item, Video):
            budget = max(room // videos, int(max_context * LEAST_VIDEO_SHARE))
            planned[index] = PatchedVideo(specs.video, item, budget)
    return [planned[index] for index in range(len(items))]


def prompt_text(specs: MediaSpecs, item: PlannedMedia, placeholder: str) -> str:
    """What stands for an item in a prompt, with one token for each of its rows."""
    if isinstance(specs.image, Tiles):
        return tiles_text(specs.image, item.tile_grid, placeholder)
    if isinstance(specs.image, Square) and specs.image.markers:
        return (placeholder * (item.tokens - 2)).join(specs.image.markers)
    return placeholder * item.tokens


def describe(specs: MediaSpecs, media: Sequence[PlannedMedia]) -> dict[str, Array]:
    """All that a prompt needs to know of the media besides their rows."""
    arrays: dict[str, Array] = {
        "media_kinds": np.array([KINDS.index(item.kind) for item in media], np.int64),
        "media_tokens": np.array([item.tokens for item in media], np.int64),
    }
    if isinstance(specs.image, Patches):  # in patches, as transformers and vLLM count
        merge = specs.image.merge_size
        arrays["grid_thw"] = np.array([item.grid for item in media], np.int64) * [1, merge, merge]
    if isinstance(specs.image, Tiles):
        arrays["tile_grid"] = np.array([item.tile_grid for item in media], np.int64)
    if any(item.kind == "video" for item in media):
        arrays["seconds_per_step"] = np.array([item.seconds_per_step for item in media], np.float32)
    return arrays


class Precomputed(PlannedMedia):
    def __init__(self, specs: MediaSpecs, width: int, item: Embedded) -> None:
        self.kind, self.rows, self.seconds_per_step = item.kind, item.rows, item.seconds_per_step
        self.grid = (1, 1, len(item.rows))
        if specs.image is not None:
            self._lay_out(specs.image, item)
        if specs.video is not None:
            self.frames = specs.video.frames_in(self.grid[0])
        if item.rows.shape != (self.tokens, width):
            raise MMExportError(
                f"{item.label} has shape {item.rows.shape}, and this model expects "
                f"{(self.tokens, width)} for that {item.kind}: encode it with this bundle"
            )

    def content(self) -> Iterator[bytes]:
        yield b"rows"
        yield self.rows.tobytes()

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        return iter(())

    def _lay_out(self, spec: ImageSpec, item: Embedded) -> None:
        if isinstance(spec, Square):
            self.grid = (1, 1, spec.tokens)
            self.resized_size = spec.size
        elif isinstance(spec, Tiles):
            rows, columns = _required(item, "tile_grid", item.tile_grid, least=0)
            self.tile_grid = (rows, columns) if rows * columns else (0, 0)
            self.grid = (rows * columns + 1, 1, spec.tokens_per_tile)
            self.resized_size = (max(columns, 1) * spec.tile_size, max(rows, 1) * spec.tile_size)
        else:
            steps, rows, columns = _required(item, "grid_thw", item.grid_thw, least=1)
            self.grid = (steps, rows // spec.merge_size, columns // spec.merge_size)
            self.resized_size = (columns * spec.patch_size, rows * spec.patch_size)


def _required(
    item: Embedded, name: str, grid: tuple[int, ...] | None, least: int
) -> tuple[int, ...]:
    if grid is None or min(grid) < least:
        raise MMExportError(
            f"{item.label} has no usable {name}, which this model needs: encode it with this bundle"
        )
    return grid
