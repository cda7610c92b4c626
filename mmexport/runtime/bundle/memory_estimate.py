"""The memory that a component needs at the bundle's limits, estimated or read from its engines."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from mmexport.runtime.bundle.components import (
    Component,
    Port,
    Profile,
    largest_shape,
    largest_sizes,
)
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Lowering, Precision, Target
from mmexport.runtime.utils import size_text

ENGINE_OVER_WEIGHTS = 1.06
# Tensors of a layer's width that are alive beside its widest one, fitted to TensorRT-RTX's figures.
_LIVE_WIDTHS = 9
_DELTA_TERMS = 24
_BASE_ACTIVATIONS = 28 * 10**6
# The CUDA provider fuses less, and its arena grows by powers of two: 1.6 to 2.9 times was seen.
_CUDA_ARENA = 3

Needs = dict[str, int]  # bytes by purpose


def total_of(parts: Iterable[Needs]) -> Needs:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return {purpose: size for purpose, size in total.items() if size}


def needs_of(manifest: Manifest, component: Component, target: Target) -> Needs:
    """A lowered component's memory needs, using its engines' own figures if it has any."""
    stages = component.targets[target]
    layers = [stage.layers for stage in stages]
    needs = estimated_needs(manifest, component, target, stages[0].lowering, layers)
    if engines := [stage.engine for stage in stages if stage.engine]:
        needs["weights"] = sum(manifest.file_sizes[engine.file] for engine in engines)
        if reported := [size for engine in engines for size in engine.activation_bytes.values()]:
            needs["activations"] = max(reported)  # the stages share one activation buffer
    return needs


def estimated_needs(
    manifest: Manifest,
    component: Component,
    target: Target,
    lowering: Lowering,
    stages: Sequence[range],
) -> Needs:
    sizes, itemsize = component.dimensions, np.dtype(manifest.precision.dtype).itemsize
    profile = next(iter(component.profiles.values()))  # the largest
    ports = [port for port in component.ports.values() if not port.is_in_slot]
    buffers = sum(_nbytes(port, largest_shape(component, port)) for port in ports)
    buffers += (len(stages) - 1) * _rows(component, profile) * sizes.width * itemsize
    slot_sizes = largest_sizes(profile) | {"batch": manifest.limits.max_batch}
    cache = sum(_nbytes(port, port.shape_at(slot_sizes)) for port in component.cache_ports)
    state = sum(_nbytes(port, port.shape_at({"batch": 1})) for port in component.state_ports)
    if lowering == Lowering.PRIMITIVE:
        buffers += state * max(manifest.limits.max_batch, 2)
        new_rows = largest_sizes(profile) | {"context": largest_sizes(profile).get("sequence", 0)}
        buffers += sum(_nbytes(port, port.shape_at(new_rows)) for port in component.cache_ports)
    fuses = manifest.precision != Precision.FP32 or not target.has_engines
    weights = sum(map(sizes.bytes_of, stages))
    activations = _BASE_ACTIVATIONS + itemsize * _live_values(component, profile, fuses)
    activations += _delta_net_bytes(component, profile) if target.has_engines else 0
    return {
        "weights": round(weights * (ENGINE_OVER_WEIGHTS if target.has_engines else 1)),
        "KV cache": 0 if component in manifest.decoders[1:] else cache,  # the decoders share one
        "states": state * (2 * manifest.limits.max_batch + 1),  # copies for drafts, one for prefill
        "buffers": buffers,
        "activations": activations * (_CUDA_ARENA if target == Target.CUDA else 1),
    }


def _nbytes(port: Port, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * np.dtype(port.dtype).itemsize


def _item_rows(component: Component, profile: Profile) -> int:
    """The most tokens of one item or sequence, which attend to each other."""
    rows = component.dimensions.rows
    return profile[rows].max if isinstance(rows, str) else rows


def _rows(component: Component, profile: Profile) -> int:
    return (profile.get("items") or profile["batch"]).max * _item_rows(component, profile)


def attention_scores(component: Component) -> int:
    """The most attention scores that one layer holds at once, if attention is not fused."""
    return max(
        _rows(component, profile)
        * component.dimensions.heads
        * (_item_rows(component, profile) + largest_sizes(profile).get("context", 0))
        for profile in component.profiles.values()
    )


def _delta_net_bytes(component: Component, profile: Profile) -> int:
    """An engine's prefill holds many fp32 terms, each with a row for every token of every head."""
    states = (port.shape for port in component.state_ports if len(port.shape) == 4)
    widths = [int(heads) * max(*map(int, dims), 64) for _, heads, *dims in states]
    return _DELTA_TERMS * 4 * _rows(component, profile) * max(widths, default=0)


def _live_values(component: Component, profile: Profile, fuses: bool) -> int:
    sizes, rows = component.dimensions, _rows(component, profile)
    values = rows * (sizes.widest + _LIVE_WIDTHS * sizes.width)
    keys = _item_rows(component, profile)
    if "context" in profile:  # a copy of one layer's keys and values
        keys = profile["context"].max
        heads = int(component.cache_ports[0].shape[1]) if fuses else sizes.heads
        batch = max(each["batch"].max for each in component.profiles.values())
        values += batch * 2 * heads * keys * sizes.head_dim
    return values if fuses else values + 2 * rows * sizes.heads * keys


def needs_text(needs: Needs) -> str:
    parts = ", ".join(f"{purpose} {size_text(size)}" for purpose, size in needs.items())
    return f"{size_text(sum(needs.values()))} ({parts})"
