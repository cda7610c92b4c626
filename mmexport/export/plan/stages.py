"""Plans each component's lowering and stages, so that the builder fits this machine's RAM."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from mmexport.export.options import BuildOptions, Progress
from mmexport.export.plan.targets import (
    BuildTargets,
    builder_version,
    largest_tensor,
    lowering_for,
    unbuildable_reason,
)
from mmexport.runtime.backends.cuda import Gpu, find_gpu
from mmexport.runtime.bundle.components import Component, Stage
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.memory_estimate import attention_scores
from mmexport.runtime.enums import Lowering, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import even_runs, size_text

BUILDER_RAM_PER_WEIGHT = 3.1
BUILDER_BASE_RAM, GPU_BUILDER_BASE_RAM = 10**9, 3 * 10**9
# A share of total RAM, not of free RAM, so that a machine always cuts a model the same way.
USABLE_SHARE = 0.75
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _container_limits() -> Iterator[int]:
    for path in map(Path, _CONTAINER_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            yield int(text)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *_container_limits()])


def largest_buildable_weights(gpu: Gpu | None = None) -> float:
    """The most bytes of weights that this machine can build into one engine."""
    # `gpu` is where TensorRT builds. It also holds the weights, and the kernels being timed.
    room = USABLE_SHARE * total_memory()
    if gpu is None:
        return (room - BUILDER_BASE_RAM) / BUILDER_RAM_PER_WEIGHT
    in_ram = (room - GPU_BUILDER_BASE_RAM) / (BUILDER_RAM_PER_WEIGHT + gpu.is_integrated)
    return min(in_ram, USABLE_SHARE * gpu.memory / 2)


@dataclass(frozen=True)
class StagePlan:
    lowering: Lowering
    stages: tuple[range, ...]  # each stage's layers
    is_wanted: bool = False  # False if only carried over from an earlier build
    builds_engines: bool = False

    @classmethod
    def from_stages(cls, component: Component, target: Target) -> "StagePlan":
        stages = component.targets[target]
        return cls(stages[0].lowering, tuple(stage.layers for stage in stages))


StagePlans = dict[tuple[str, Target], StagePlan]  # by component name and target


def plan_stages(
    manifest: Manifest, wanted: BuildTargets, options: BuildOptions, progress: Progress
) -> StagePlans:
    """Plan each component for each target. Existing targets not in `wanted` keep their stages."""
    if options.lowering and not any(target.has_engines for target in wanted.all):
        raise MMExportError("--lowering applies only to the tensorrt and tensorrt-rtx targets")
    tower_count = options.tower_stages or (None if manifest.decoders else options.stages)
    plans: StagePlans = {}
    # Decoders share a KV cache, so they must be cut at the same layers.
    for group, targets, count in (
        ([manifest.tower], wanted.tower, tower_count),
        (manifest.decoders, wanted.decoder, options.stages),
    ):
        for leader in group[:1]:
            planned = {target: StagePlan.from_stages(leader, target) for target in leader.targets}
            for target in targets:
                spread = manifest.devices[: 1 if leader is manifest.tower else None]
                planned[target] = _stage_plan(leader, target, count, spread, options, progress)
            plans |= {(c.name, target): planned[target] for c in group for target in planned}
    if drafter := manifest.drafter:  # one layer, in the decoder's KV cache and so lowered alike
        for (name, target), plan in list(plans.items()):
            if name == manifest.decoder.name:
                plans[drafter.name, target] = replace(plan, stages=(range(1),))
    return plans


def _stage_plan(
    component: Component,
    target: Target,
    count: int | None,
    devices: Sequence[int],
    options: BuildOptions,
    progress: Progress,
) -> StagePlan:
    earlier = component.targets.get(target, ())
    builds = target.has_engines and options.engines and not unbuildable_reason(target, devices[0])
    lowering = Lowering.NATIVE
    if builds:
        lowering = lowering_for(target, options.lowering or _chosen_lowering(earlier, target))
        _check_tensor_size(component, target)
    elif target.has_engines:
        lowering = options.lowering or (earlier[0].lowering if earlier else lowering)
    layer_bytes = component.dimensions.layer_bytes
    if count is None:
        count = max(len(earlier), 1)
        if target != Target.CPU:
            others = [len(each) for other, each in component.targets.items() if other != Target.CPU]
            count = max(count, min(len(devices), len(layer_bytes)), *([] if earlier else others))
        if builds:
            gpu = find_gpu(devices[0]) if target == Target.TENSORRT else None
            count = _count_that_fits(component, count, gpu, progress)
    elif count > len(layer_bytes):
        raise MMExportError(
            f"{count} stages were asked for, and the {component.name} has {len(layer_bytes)} layers"
        )
    return StagePlan(lowering, tuple(even_runs(layer_bytes, count)), True, builds)


def _chosen_lowering(earlier: Sequence[Stage], target: Target) -> Lowering | None:
    """The earlier primitive lowering, unless another builder version may have forced it."""
    if not earlier or earlier[0].lowering != Lowering.PRIMITIVE:
        return None
    engine = earlier[0].engine
    return (
        None if engine and engine.builder_version != builder_version(target) else Lowering.PRIMITIVE
    )


def _check_tensor_size(component: Component, target: Target) -> None:
    if (scores := attention_scores(component)) > (limit := largest_tensor(target)):
        flags = "--max-context" if component.cache_ports else "--max-image-tokens or --max-batch"
        raise MMExportError(
            f"the {component.name}'s attention has up to {scores:,} scores, and TensorRT before "
            f"10.10 allows {limit:,} values in a tensor: lower {flags}"
        )


def _count_that_fits(component: Component, least: int, gpu: Gpu | None, progress: Progress) -> int:
    sizes, room = component.dimensions, largest_buildable_weights(gpu)
    for count in range(least, len(sizes.layer_bytes) + 1):
        largest = max(map(sizes.bytes_of, even_runs(sizes.layer_bytes, count)))
        if largest <= max(room, *sizes.layer_bytes):
            break
    if count > least:
        on_gpu = (
            f", and {size_text(gpu.memory)} on the GPU" if gpu and not gpu.is_integrated else ""
        )
        progress(
            f"the {component.name} is cut into {count} stages of up to {size_text(largest)}, "
            f"for the builder to fit in {size_text(total_memory())} of RAM{on_gpu}"
        )
    if largest > room:
        progress(f"note: one layer of the {component.name} may be too large to build in this RAM")
    return count
