"""Chooses a processor for each media spec, and plans a conversation's media with them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mmexport.runtime.bundle.components import Profile, Range
from mmexport.runtime.bundle.preprocessing import KINDS, Kind, MediaSpecs
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.audio import Recording
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.io.image import Picture
from mmexport.runtime.media.io.pdf import PdfPage
from mmexport.runtime.media.io.video import Video
from mmexport.runtime.media.processors.audio import AudioProcessor, ChunkProcessor, WindowProcessor
from mmexport.runtime.media.processors.base import (
    ImageProcessor,
    PlannedMedia,
    Precomputed,
    Processor,
    TowerProcessor,
)
from mmexport.runtime.media.processors.patches import PatchProcessor
from mmexport.runtime.media.processors.square import SquareProcessor
from mmexport.runtime.media.processors.tiles import EdgeTileProcessor, GridTileProcessor
from mmexport.runtime.media.processors.video import TiledVideoProcessor, VideoProcessor
from mmexport.runtime.utils import Array

Media = Picture | Video | Recording | Embedded

# Keyed by a spec's `kind`.
IMAGE_PROCESSORS: dict[str, type[ImageProcessor[Any]]] = {
    "tiles": EdgeTileProcessor,
    "grid": GridTileProcessor,
    "patches": PatchProcessor,
    "square": SquareProcessor,
}
VIDEO_PROCESSORS: dict[str, Callable[[Any], VideoProcessor | TiledVideoProcessor]] = {
    "patches": VideoProcessor,
    "tiles": TiledVideoProcessor,
}
AUDIO_PROCESSORS: dict[str, type[AudioProcessor[Any]]] = {
    "windows": WindowProcessor,
    "chunks": ChunkProcessor,
}

# The share of the context that videos leave free for text and the answer.
TEXT_SHARE = 1 / 8
# Each video's least share, however large the other media. The prompt may then be refused.
LEAST_VIDEO_SHARE = 1 / 16


class Processors:
    """A model's processors: one for each kind of media that it takes."""

    def __init__(self, specs: MediaSpecs) -> None:
        self._specs = specs
        self.image = IMAGE_PROCESSORS[specs.image.kind](specs.image) if specs.image else None
        self.video = VIDEO_PROCESSORS[specs.video.kind](specs.video) if specs.video else None
        self.audio = AUDIO_PROCESSORS[specs.audio.kind](specs.audio) if specs.audio else None
        self.by_kind: dict[Kind, Processor[Any]] = {k: getattr(self, k) for k in specs.kinds}

    @property
    def tower(self) -> TowerProcessor[Any]:
        processor = self.image or self.audio
        assert processor is not None
        return processor

    def plan(self, items: Sequence[Media], width: int, context: int) -> list[PlannedMedia]:
        """Settles every item's sizes. `width` is the embedding width, `context` is in tokens."""
        check_kinds(self._specs, items)
        planned: dict[int, PlannedMedia] = {}
        for index, item in enumerate(items):
            if isinstance(item, Embedded):
                planned[index] = self._restore(item, width)
            elif isinstance(item, PdfPage):
                planned[index] = self.by_kind["image"].plan(self.sized(item), context)
            elif not isinstance(item, Video):
                planned[index] = self.by_kind[kind_of(item)].plan(item, context)
        # Videos can shrink to fit, so they share the tokens that the other media leave.
        room = int(context * (1 - TEXT_SHARE)) - sum(each.tokens for each in planned.values())
        videos = [index for index in range(len(items)) if index not in planned]
        for index in videos:
            budget = max(room // len(videos), int(context * LEAST_VIDEO_SHARE))
            planned[index] = self.by_kind["video"].plan(items[index], budget)
        return [planned[index] for index in range(len(items))]

    def sized(self, page: PdfPage) -> PdfPage:
        """A page at the resolution that the model can use."""
        assert self.image is not None
        return page.scaled(self.image.page_scale(*page.points))

    def profile(self, context: int, batch: int) -> Profile:
        """The tower's shape ranges, covering all kinds of media."""
        profiles = [each.profile(context, batch) for each in self.by_kind.values()]
        return {axis: Range.covering([p[axis] for p in profiles]) for axis in profiles[0]}

    def capped(self, tokens: int) -> MediaSpecs:
        """The specs with `--max-image-tokens` applied."""
        if (image := self.image) is None:
            raise MMExportError("--max-image-tokens does not apply: this model takes no images")
        return self._specs.model_copy(
            update={
                "image": image.capped(tokens) if tokens < image.max_tokens else image.spec,
                "video": self.video.capped(tokens) if self.video else None,
            }
        )

    def describe(self, media: Sequence[PlannedMedia]) -> dict[str, Array]:
        """The tensors to save beside embeddings, so that a prompt can be built from the file."""
        arrays: dict[str, Array] = {
            "media_kinds": np.array([KINDS.index(item.kind) for item in media], np.int64),
            "media_tokens": np.array([item.tokens for item in media], np.int64),
        }
        for processor in self.by_kind.values():
            arrays |= processor.describe(media)
        return arrays

    def _restore(self, saved: Embedded, width: int) -> Precomputed:
        item = self.by_kind[saved.kind].restore(saved)
        if saved.rows.shape != (item.tokens, width):
            raise MMExportError(
                f"{saved.label} has shape {saved.rows.shape}, and this model expects "
                f"{(item.tokens, width)} for that {saved.kind}: encode it with this bundle"
            )
        return item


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
            f"{specs.max_images}: ask about each in a conversation of its own. Each page of a "
            "PDF or TIFF is an image"
        )
