"""From the limits that a user asks for to preprocessing settings and optimisation profiles."""

import math
from dataclasses import dataclass

from mmexport.runtime import decoder, tower
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import ImageSpec, Limits, Profile, Range, Tiles
from mmexport.runtime.media import patches, tiles

MIN_CONTEXT = 16  # room for the probes
USUAL_CONTEXT = 8192
ROOM_FOR_TEXT = 2048
PREFILL_CHUNK = 512
USUAL_IMAGE_TOKENS = 1024
# Whole multiples of this keep every slot of the cache on TensorRT's 256-byte alignment.
CACHE_ROW_MULTIPLE = 64


@dataclass(frozen=True)
class WantedLimits:
    max_context: int | None = None
    max_batch: int = 1
    max_image_tokens: int | None = None


def settle(wanted: WantedLimits, image: ImageSpec, model_context: int) -> tuple[Limits, ImageSpec]:
    """By default images are prepared as the source does it, and the context fits the largest."""
    if wanted.max_image_tokens is not None:
        image = _capped(image, wanted.max_image_tokens)
    image_tokens = _image_tokens(image)
    roomy = max(USUAL_CONTEXT, _round_up(image_tokens + ROOM_FOR_TEXT, ROOM_FOR_TEXT))
    context = wanted.max_context or min(roomy, model_context)
    if not MIN_CONTEXT <= context <= model_context:
        raise MMExportError(
            f"--max-context is {context:,}: this model takes {MIN_CONTEXT} to {model_context:,}"
        )
    limits = Limits(max_context=context, max_batch=wanted.max_batch, max_image_tokens=image_tokens)
    return limits, image


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _image_tokens(image: ImageSpec) -> int:
    if isinstance(image, Tiles):
        return tiles.max_tiles(image) * image.tokens_per_tile
    return max(image.max_pixels // patches.token_edge(image) ** 2, 1)


def _capped(image: ImageSpec, tokens: int) -> ImageSpec:
    """Expressed in the source processor's own settings, so that the two can be compared."""
    if tokens >= _image_tokens(image):
        return image
    if not isinstance(image, Tiles):
        area = tokens * patches.token_edge(image) ** 2
        # A small image is rounded up from the minimum, which needs room below the maximum.
        least = min(image.min_pixels, area // 2)
        return image.model_copy(update={"max_pixels": area, "min_pixels": least})
    if tokens < image.tokens_per_tile:
        raise MMExportError(
            f"--max-image-tokens is {tokens}, and one tile takes {image.tokens_per_tile}"
        )
    across = math.isqrt(tokens // image.tokens_per_tile - 1)  # one tile is the overview
    update = {"longest_edge": across * image.tile_size} if across > 1 else {"split": False}
    return image.model_copy(update=update)


def _span(low: int, usual: int, high: int) -> Range:
    return Range(min=low, opt=min(usual, high), max=high)


def _fixed(size: int) -> Range:
    return _span(size, size, size)


def tower_profiles(image: ImageSpec, limits: Limits) -> dict[str, Profile]:
    """An image with more tokens than the context never reaches the tower."""
    if isinstance(image, Tiles):
        most = min(tiles.max_tiles(image), math.ceil(limits.max_context / image.tokens_per_tile))
        return {tower.PROFILE: {"items": _span(1, most, most)}}
    tokens = _span(1, USUAL_IMAGE_TOKENS, min(patches.max_tokens(image), limits.max_context))
    per_token = image.merge_size**2
    patch_count = _span(per_token, tokens.opt * per_token, tokens.max * per_token)
    return {tower.PROFILE: {"items": _fixed(1), "patches": patch_count, "tokens": tokens}}


def decoder_profiles(limits: Limits) -> dict[str, Profile]:
    """Batch may always reach 2: where a profile pins it to 1, TensorRT stores weights twice."""
    context = limits.max_context
    cache_rows = _fixed(_round_up(context, CACHE_ROW_MULTIPLE))
    return {
        decoder.PREFILL: {
            "batch": _span(1, 1, 2),
            "sequence": _span(1, PREFILL_CHUNK, min(PREFILL_CHUNK, context)),
            "media": _span(1, limits.max_image_tokens, context),
            "context": cache_rows,
        },
        decoder.DECODE: {
            "batch": _span(1, limits.max_batch, max(limits.max_batch, 2)),
            "sequence": _fixed(1),
            "media": _fixed(1),
            "context": cache_rows,
        },
    }
