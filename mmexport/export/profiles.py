"""The optimisation profiles that follow from a bundle's limits, and how an engine divides them."""

import math

from mmexport.runtime.choices import Lowering, Scheme, Target
from mmexport.runtime.components import Component, Profile, Range
from mmexport.runtime.decode_step import DECODE
from mmexport.runtime.manifest import Limits
from mmexport.runtime.media import audio, patches, tiles
from mmexport.runtime.media.specs import MediaSpecs, Patches, Square, Tiles
from mmexport.runtime.prefill import PREFILL
from mmexport.runtime.probes import MARGIN
from mmexport.runtime.tower import PROFILE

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
        return {PROFILE: {"items": _span(1, most, most)}}
    if isinstance(image, Square):
        least, whole = ({"bands": n} | image.axes_of(n) for n in (1, image.side))
        return {PROFILE: {"items": items} | {a: _span(least[a], n, n) for a, n in whole.items()}}
    if isinstance(image, Patches):
        frames = media.video.frames if media.video else image
        most = min(max(patches.max_tokens(image), patches.max_tokens(frames)), context)
        return {PROFILE: {"items": items} | _patch_profile(image, most)}
    assert media.audio is not None
    most = min(AUDIO_WINDOWS, math.ceil(context / audio.window_tokens(media.audio)))
    return {PROFILE: {"items": _span(1, 1, max(most, batch))}}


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
    return MARGIN in component.ports and lowering == Lowering.NATIVE and is_fused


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
