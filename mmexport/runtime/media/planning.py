"""Matching a conversation's media to a model's ways of preparing them."""

from collections.abc import Sequence

from PIL import Image

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.audio import WindowedAudio
from mmexport.runtime.media.audio_reading import Recording
from mmexport.runtime.media.embeddings import Embedded, Precomputed
from mmexport.runtime.media.patches import PatchedImage
from mmexport.runtime.media.planned import PlannedMedia
from mmexport.runtime.media.specs import ImageSpec, Kind, MediaSpecs, Square, Tiles
from mmexport.runtime.media.square import SquareImage
from mmexport.runtime.media.tiles import TiledImage, tiles_text
from mmexport.runtime.media.video import PatchedVideo
from mmexport.runtime.media.video_reading import Video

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
