"""Turns the limits that a user asks for into preprocessing settings and optimisation profiles."""

import math
from collections.abc import Callable

from mmexport.export.options import LimitOptions
from mmexport.runtime.bundle.components import Component, Profile, Range
from mmexport.runtime.bundle.contract import DECODE, ENCODE, PREFILL, ROUTING_MARGIN
from mmexport.runtime.bundle.manifest import Limits, Manifest
from mmexport.runtime.bundle.preprocessing import ImageSpec, MediaSpecs, Patches, Square, Tiles
from mmexport.runtime.enums import Lowering, Scheme, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.processors import audio, patches, tiles

MIN_CONTEXT = 16  # room for the probes
USUAL_CONTEXT = 8192
ROOM_FOR_TEXT = 2048
USUAL_TOWER_BATCH = 2

PREFILL_CHUNK = 512
USUAL_IMAGE_TOKENS = 1024
AUDIO_WINDOWS = 4  # encoded at once
# Whole multiples of this keep every slot of the cache on TensorRT's 256-byte alignment.
CACHE_ROW_MULTIPLE = 64
# How much of the cache a stage reads, where that is less than all of it.
LEAST_WINDOW, USUAL_WINDOW = 128, 1024
# TensorRT's kernel for one query row keeps every score in shared memory, and fails near 24,500.
LONGEST_ONE_ROW_WINDOW = 16384
FEW_ROWS = 7  # of a routed layer, which then reads only the chosen experts. The probe has 8 too.


def with_limits(manifest: Manifest, wanted: LimitOptions) -> Manifest:
    """By default images are prepared as they are now, and the context fits the largest."""
    media = manifest.media
    if wanted.max_image_tokens is not None:
        media = _capped_media(manifest.ceilings.media, wanted.max_image_tokens)
    batch = wanted.max_batch or (1 if manifest.decoders else USUAL_TOWER_BATCH)
    if batch > 1 and manifest.gives_states:
        raise MMExportError("--max-batch does not apply: this model decodes no text")
    limits = _settle(wanted, batch, media, manifest.ceilings.context)
    manifest = manifest.model_copy(update={"limits": limits, "media": media})
    # Without a decoder, the batch is the tower's.
    profiles = tower_profiles(media, limits, 1 if manifest.decoders else batch)
    manifest = manifest.with_component(manifest.tower, profiles=profiles)
    for decoder in manifest.decoders:
        profiles = decoder_profiles(limits, decodes="logits" in decoder.ports)
        manifest = manifest.with_component(decoder, profiles=profiles)
    return manifest


def with_images_within(manifest: Manifest, tokens: int) -> Manifest:
    """Or as near to that as its kind of image allows."""
    image = manifest.media.image
    if image is None or isinstance(image, Square):
        return manifest
    least = image.tokens_per_tile if isinstance(image, Tiles) else 1
    return manifest.model_copy(update={"media": _capped_media(manifest.media, max(tokens, least))})


def note_large_images(manifest: Manifest, progress: Callable[[str], None]) -> None:
    limits = manifest.limits
    if limits.max_image_tokens and limits.max_image_tokens >= limits.max_context:
        progress(
            f"note: an image may take {limits.max_image_tokens:,} tokens and the context holds "
            f"{limits.max_context:,}, so large ones are refused; --max-image-tokens shrinks them"
        )


def _settle(wanted: LimitOptions, batch: int, media: MediaSpecs, model_context: int) -> Limits:
    image_tokens = _image_tokens(media.image) if media.image else None
    roomy = max(USUAL_CONTEXT, round_up((image_tokens or 0) + ROOM_FOR_TEXT, ROOM_FOR_TEXT))
    context = wanted.max_context or min(roomy, model_context)
    if not MIN_CONTEXT <= context <= model_context:
        raise MMExportError(
            f"--max-context is {context:,}: this model takes {MIN_CONTEXT} to {model_context:,}"
        )
    return Limits(max_context=context, max_batch=batch, max_image_tokens=image_tokens)


def _image_tokens(image: ImageSpec) -> int:
    if isinstance(image, Tiles):
        return tiles.max_tiles(image) * image.tokens_per_tile
    if isinstance(image, Square):
        return image.tokens
    return max(image.max_pixels // image.token_edge**2, 1)


def _capped_media(media: MediaSpecs, tokens: int) -> MediaSpecs:
    if media.image is None:
        raise MMExportError("--max-image-tokens does not apply: this model takes no images")
    video = media.video
    if video is not None:
        video = video.model_copy(update={"frames": patches.limited_to(video.frames, tokens)})
    return media.model_copy(update={"image": _capped(media.image, tokens), "video": video})


def _capped(image: ImageSpec, tokens: int) -> ImageSpec:
    """Expressed in the source processor's own settings, so that the two can be compared."""
    if tokens >= _image_tokens(image):
        return image
    if isinstance(image, Patches):
        return patches.limited_to(image, tokens)
    if isinstance(image, Square):
        raise MMExportError(
            f"--max-image-tokens is {tokens}, and every image of this model takes "
            f"{_image_tokens(image)}"
        )
    if tokens < image.tokens_per_tile:
        raise MMExportError(
            f"--max-image-tokens is {tokens}, and one tile takes {image.tokens_per_tile}"
        )
    across = math.isqrt(tokens // image.tokens_per_tile - 1)  # one tile is the overview
    update = {"longest_edge": across * image.tile_size} if across > 1 else {"split": False}
    return image.model_copy(update=update)


def round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _span(low: int, usual: int, high: int) -> Range:
    return Range(min=min(low, high), opt=min(usual, high), max=high)


def _fixed(size: int) -> Range:
    return _span(size, size, size)


def tower_profiles(media: MediaSpecs, limits: Limits, batch: int) -> dict[str, Profile]:
    """An item with more tokens than the context never reaches the tower."""
    image, context, items = media.image, limits.max_context, _span(1, batch, batch)
    if isinstance(image, Tiles):
        most = max(min(tiles.max_tiles(image), math.ceil(context / image.tokens_per_tile)), batch)
        return {ENCODE: {"items": _span(1, most, most)}}
    if isinstance(image, Square):
        least, whole = ({"bands": n} | image.axes_of(n) for n in (1, image.side))
        return {ENCODE: {"items": items} | {a: _span(least[a], n, n) for a, n in whole.items()}}
    if isinstance(image, Patches):
        frames = media.video.frames if media.video else image
        most = min(max(patches.max_tokens(image), patches.max_tokens(frames)), context)
        return {ENCODE: {"items": items} | _patch_profile(image, most)}
    assert media.audio is not None
    most = min(AUDIO_WINDOWS, math.ceil(context / audio.window_tokens(media.audio)))
    return {ENCODE: {"items": _span(1, 1, max(most, batch))}}


def _patch_profile(spec: Patches, most_tokens: int) -> Profile:
    tokens, per_token = _span(1, USUAL_IMAGE_TOKENS, most_tokens), spec.merge_size**2
    patch_count = _span(per_token, tokens.opt * per_token, tokens.max * per_token)
    profile = {"patches": patch_count, "tokens": tokens}
    if spec.window is not None:
        usual = math.ceil(tokens.opt / spec.window**2)
        profile["windows"] = _span(1, usual, patches.max_windows(most_tokens, spec.window))
    return profile


def decoder_profiles(limits: Limits, decodes: bool = True) -> dict[str, Profile]:
    """With both, batch may reach 2: where a profile pins it to 1, TensorRT stores weights twice."""
    context = limits.max_context
    rows = round_up(context, CACHE_ROW_MULTIPLE)
    cache = {"context": _fixed(rows), "window": _span(LEAST_WINDOW, USUAL_WINDOW, rows)}
    prefill = {
        "batch": _span(1, 1, 2 if decodes else 1),
        "sequence": _span(1, PREFILL_CHUNK, min(PREFILL_CHUNK, context)),
        "media": _span(1, limits.max_image_tokens or USUAL_IMAGE_TOKENS, context),
        **cache,
    }
    decode = {
        "batch": _span(1, limits.max_batch, max(limits.max_batch, 2)),
        "sequence": _fixed(1),
        "media": _fixed(1),
        **cache,
    }
    return {PREFILL: prefill, DECODE: decode} if decodes else {PREFILL: prefill}


def gathers_experts(component: Component, target: Target, lowering: Lowering) -> bool:
    """Whether few rows get a form of their own. TensorRT fuses no gather of quantised weights."""
    is_fused = target == Target.TENSORRT_RTX or component.scheme == Scheme.NONE
    return ROUTING_MARGIN in component.ports and lowering == Lowering.NATIVE and is_fused


def stage_profiles(component: Component, target: Target, lowering: Lowering) -> dict[str, Profile]:
    """Those of a GPU's decoder. A run takes the last that fits it, as that is the narrowest."""
    if target == Target.CPU or PREFILL not in component.profiles:
        return {}
    profiles = dict(component.profiles)
    if not target.has_engines:
        return profiles
    if gathers_experts(component, target, lowering):
        prefill, rows = profiles[PREFILL], profiles[PREFILL]["sequence"]
        profiles[PREFILL] = prefill | {"sequence": _span(FEW_ROWS + 1, rows.opt, rows.max)}
        profiles[f"{PREFILL}/few"] = prefill | {"sequence": _span(1, FEW_ROWS, FEW_ROWS)}
    if DECODE in profiles:
        profiles |= _decode_parts(profiles[DECODE], target, lowering)
    return profiles


def _decode_parts(decode: Profile, target: Target, lowering: Lowering) -> dict[str, Profile]:
    parts, window, batch = {}, decode["window"], decode["batch"]
    if lowering == Lowering.NATIVE and window.max > LONGEST_ONE_ROW_WINDOW:
        # A profile that allows two rows gets the tiled kernel, which has no limit.
        parts[DECODE] = decode | {"sequence": _span(1, 1, 2)}
        decode = decode | {"window": _span(window.min, window.opt, LONGEST_ONE_ROW_WINDOW)}
        parts[f"{DECODE}/short"] = decode
    if target == Target.TENSORRT and batch.max > 2:  # which times its kernels at the usual size
        parts[f"{DECODE}/alone"] = decode | {"batch": _span(1, 1, 2)}
    if lowering == Lowering.NATIVE and USUAL_WINDOW < window.max <= LONGEST_ONE_ROW_WINDOW:
        # Any other window is copied before it is read.
        parts[f"{DECODE}/whole"] = decode | {"window": _fixed(window.max)}
    return parts
