"""Turns the limits that a user asks for into preprocessing settings and optimisation profiles."""

from collections.abc import Callable

from mmexport.export.options import LimitOptions
from mmexport.runtime.bundle.adapters import RANK_AXES
from mmexport.runtime.bundle.components import Component, Profile, Range
from mmexport.runtime.bundle.contract import (
    DECODE,
    ENCODE,
    FORM,
    FORM_SIZES,
    MOST_DRAFT_TOKENS,
    PREFILL,
    ROUTING_MARGIN,
    SCORED_ROWS,
    VERIFY,
)
from mmexport.runtime.bundle.manifest import Limits, Manifest
from mmexport.runtime.bundle.preprocessing import MediaSpecs
from mmexport.runtime.enums import Lowering, Scheme, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.processors.patches import USUAL_IMAGE_TOKENS
from mmexport.runtime.media.processors.registry import Processors
from mmexport.runtime.utils import round_up

MIN_CONTEXT = 16  # room for the probes
USUAL_CONTEXT = 8192
ROOM_FOR_TEXT = 2048
USUAL_TOWER_BATCH = 2
USUAL_ADAPTER_RANK = 64

PREFILL_CHUNK = 512
# A KV cache length that is a multiple of this keeps every slot on TensorRT's 256-byte alignment.
CACHE_ROW_MULTIPLE = 64
# The window is the number of KV cache positions that a stage reads, which may be fewer than all.
LEAST_WINDOW, USUAL_WINDOW = 128, 1024
# TensorRT's one-query kernel keeps every score in shared memory, and fails near 24,500 positions.
LONGEST_ONE_ROW_WINDOW = 16384
# Up to this many tokens read only their chosen experts. The probe also has a chunk of 8.
FEW_ROWS = 7
# The most tokens in a pass that verifies drafts. Beyond this, a GPU waits on arithmetic too.
MOST_VERIFIED = 32


def with_limits(manifest: Manifest, wanted: LimitOptions) -> Manifest:
    """Apply limits to a manifest. By default images are unchanged, and the context fits them."""
    media = manifest.media
    if wanted.max_image_tokens is not None:
        media = Processors(manifest.ceilings.media).capped(wanted.max_image_tokens)
    batch = wanted.max_batch or (1 if manifest.decoders else USUAL_TOWER_BATCH)
    if batch > 1 and manifest.gives_states:
        raise MMExportError("--max-batch does not apply: this model decodes no text")
    limits = _settle(wanted, batch, media, manifest.ceilings.context)
    if any(SCORED_ROWS in decoder.ports for decoder in manifest.decoders):
        limits = limits.model_copy(update={"max_draft_tokens": MOST_DRAFT_TOKENS})
    limits = limits.model_copy(update=_adapter_limits(manifest, wanted))
    manifest = manifest.model_copy(update={"limits": limits, "media": media})
    # Without a decoder, the batch is the tower's.
    profile = Processors(media).profile(limits.max_context, 1 if manifest.decoders else batch)
    manifest = manifest.with_component(manifest.tower, profiles={ENCODE: profile})
    for decoder in manifest.components[1:]:
        profiles = decoder_profiles(limits, decodes="logits" in decoder.ports)
        if decoder.state_ports:
            profiles = {use: p | {FORM: _fixed(FORM_SIZES[use])} for use, p in profiles.items()}
        manifest = manifest.with_component(decoder, profiles=profiles)
    return _with_ranks(manifest)


def _adapter_limits(manifest: Manifest, wanted: LimitOptions) -> dict[str, int]:
    if manifest.adapters is None:
        if wanted.max_adapters or wanted.max_adapter_rank:
            raise MMExportError(
                "this bundle takes no adapters: build its checkpoint with --max-adapters"
            )
        return {}
    before = manifest.limits
    return {
        "max_adapters": wanted.max_adapters or before.max_adapters,
        "max_adapter_rank": wanted.max_adapter_rank
        or before.max_adapter_rank
        or USUAL_ADAPTER_RANK,
    }


def _with_ranks(manifest: Manifest) -> Manifest:
    """Give every profile room for all adapters on each of the modules that a matmul joins."""
    count, rank = manifest.limits.max_adapters, manifest.limits.max_adapter_rank
    for component in manifest.components if manifest.adapters else ():
        assert manifest.adapters is not None
        matmuls = sorted(
            manifest.adapters.matmuls.get(component.name, ()), key=lambda m: len(m.modules)
        )
        parts = {RANK_AXES + matmul.kind: count * len(matmul.modules) for matmul in matmuls}
        ranks = {axis: Range.up_to(1, n * 16, n * rank) for axis, n in parts.items()}
        profiles = {name: profile | ranks for name, profile in component.profiles.items()}
        manifest = manifest.with_component(component, profiles=profiles)
    return manifest


def with_images_within(manifest: Manifest, tokens: int) -> Manifest:
    """Cap images at `tokens`, or as near to that as their processor allows."""
    processors = Processors(manifest.media)
    if processors.image is None:
        return manifest
    media = processors.capped(max(tokens, processors.image.min_tokens))
    return manifest.model_copy(update={"media": media})


def note_large_images(manifest: Manifest, progress: Callable[[str], None]) -> None:
    limits = manifest.limits
    if limits.max_image_tokens and limits.max_image_tokens >= limits.max_context:
        progress(
            f"note: an image may take {limits.max_image_tokens:,} tokens and the context holds "
            f"{limits.max_context:,}, so large ones are refused; --max-image-tokens shrinks them"
        )


def _settle(wanted: LimitOptions, batch: int, media: MediaSpecs, model_context: int) -> Limits:
    image_tokens = image.max_tokens if (image := Processors(media).image) else None
    roomy = max(USUAL_CONTEXT, round_up((image_tokens or 0) + ROOM_FOR_TEXT, ROOM_FOR_TEXT))
    context = wanted.max_context or min(roomy, model_context)
    if not MIN_CONTEXT <= context <= model_context:
        raise MMExportError(
            f"--max-context is {context:,}: this model takes {MIN_CONTEXT} to {model_context:,}"
        )
    return Limits(max_context=context, max_batch=batch, max_image_tokens=image_tokens)


def _fixed(size: int) -> Range:
    return Range.up_to(size, size, size)


def decoder_profiles(limits: Limits, decodes: bool = True) -> dict[str, Profile]:
    """A decoder's prefill profile and, if it `decodes`, those for drafts and for one token."""
    # With both, each allows a batch of 2: if one pins it to 1, TensorRT stores the weights twice.
    context = limits.max_context
    rows = round_up(context, CACHE_ROW_MULTIPLE)
    cache = {"context": _fixed(rows), "window": Range.up_to(LEAST_WINDOW, USUAL_WINDOW, rows)}
    prefill = {
        "batch": Range.up_to(1, 1, 2 if decodes else 1),
        "sequence": Range.up_to(1, PREFILL_CHUNK, min(PREFILL_CHUNK, context)),
        "media": Range.up_to(1, limits.max_image_tokens or USUAL_IMAGE_TOKENS, context),
        **cache,
    }
    decode = {
        # Even, since the CPU pads an int4 decoder's batches to pairs.
        "batch": Range.up_to(1, limits.max_batch, round_up(limits.max_batch, 2)),
        "sequence": _fixed(1),
        "media": _fixed(1),
        **cache,
    }
    if not decodes:
        return {PREFILL: prefill}
    if not limits.max_draft_tokens:
        return {PREFILL: prefill, DECODE: decode}
    width, batch = limits.max_draft_tokens + 1, min(decode["batch"].max, MOST_VERIFIED // 2)
    verify = decode | {
        "batch": Range.up_to(1, 1, batch),
        "sequence": Range.up_to(2, width, width),
        "scored": Range.up_to(1, width, min(batch * width, MOST_VERIFIED)),
    }
    return {
        PREFILL: prefill | {"scored": prefill["batch"]},
        VERIFY: verify,
        DECODE: decode | {"scored": decode["batch"]},
    }


def gathers_experts(component: Component, target: Target, lowering: Lowering) -> bool:
    """Whether runs of a few tokens compute only their chosen experts."""
    # Unlike TensorRT-RTX, TensorRT does not fuse a gather of quantised weights.
    is_fused = target == Target.TENSORRT_RTX or component.scheme == Scheme.NONE
    return ROUTING_MARGIN in component.ports and lowering == Lowering.NATIVE and is_fused


def stage_profiles(component: Component, target: Target, lowering: Lowering) -> dict[str, Profile]:
    """The profiles of a decoder's GPU stages. A run takes the last that fits, the narrowest."""
    if target == Target.CPU or PREFILL not in component.profiles:
        return {}
    profiles = dict(component.profiles)
    if not target.has_engines:
        return profiles
    if gathers_experts(component, target, lowering):
        prefill, rows = profiles[PREFILL], profiles[PREFILL]["sequence"]
        profiles[PREFILL] = prefill | {"sequence": Range.up_to(FEW_ROWS + 1, rows.opt, rows.max)}
        profiles[f"{PREFILL}/few"] = prefill | {"sequence": Range.up_to(1, FEW_ROWS, FEW_ROWS)}
        if verify := profiles.get(VERIFY):
            profiles[VERIFY] = verify | {"sequence": Range.up_to(2, FEW_ROWS, FEW_ROWS)}
    if DECODE in profiles:
        profiles |= _decode_parts(profiles[DECODE], target, lowering)
    return profiles


def _decode_parts(decode: Profile, target: Target, lowering: Lowering) -> dict[str, Profile]:
    parts, window, batch = {}, decode["window"], decode["batch"]
    if lowering == Lowering.NATIVE and window.max > LONGEST_ONE_ROW_WINDOW:
        # A profile that allows two tokens gets the tiled kernel, which has no limit.
        parts[DECODE] = decode | {"sequence": Range.up_to(1, 1, 2)}
        decode = decode | {"window": Range.up_to(window.min, window.opt, LONGEST_ONE_ROW_WINDOW)}
        parts[f"{DECODE}/short"] = decode
    if target == Target.TENSORRT and batch.max > 2:  # it tunes kernels for one batch size
        axes = decode.keys() & {"batch", "scored"}
        parts[f"{DECODE}/alone"] = decode | dict.fromkeys(axes, Range.up_to(1, 1, 2))
    if lowering == Lowering.NATIVE and USUAL_WINDOW < window.max <= LONGEST_ONE_ROW_WINDOW:
        # A window of less than the whole KV cache is copied before it is read.
        parts[f"{DECODE}/whole"] = decode | {"window": _fixed(window.max)}
    return parts
