"""`mmexport inspect`: a bundle described from its manifest, without loading it."""

import math
from collections.abc import Iterator

import numpy as np

from mmexport.runtime.bundle import Bundle
from mmexport.runtime.cache import cache_sizes
from mmexport.runtime.choices import Target
from mmexport.runtime.manifest import Component, Manifest, Port, Stage
from mmexport.runtime.runner import largest_shape


def size_text(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"


def _nbytes(port: Port, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * np.dtype(port.dtype).itemsize


def cache_bytes(manifest: Manifest) -> int:
    sizes = cache_sizes(manifest)
    return sum(_nbytes(port, port.shape_at(sizes)) for port in manifest.decoder.cache_ports)


def _buffer_bytes(component: Component) -> int:
    cached = {port.name for port in component.cache_ports}
    ports = [port for port in component.ports.values() if (port.updates or port.name) not in cached]
    return sum(_nbytes(port, largest_shape(component, port)) for port in ports)


def memory_needed(bundle: Bundle, target: Target) -> dict[str, int]:
    """Bytes by purpose, at the bundle's limits. Only an engine's activations are known."""
    components = bundle.manifest.components
    engines = [e for _, stage in bundle.manifest.stages if (e := stage.targets[target].engine)]
    if engines:
        weights = sum(bundle.file(engine.file).stat().st_size for engine in engines)
    else:
        weights = sum(bundle.file(component.weights).stat().st_size for component in components)
    needed = {
        "weights": weights,
        "KV cache": cache_bytes(bundle.manifest),
        "buffers": sum(map(_buffer_bytes, components)),
    }
    if engines:
        needed["activations"] = sum(max(e.activation_bytes.values(), default=0) for e in engines)
    return needed


def describe(bundle: Bundle, with_shapes: bool = True) -> str:
    manifest = bundle.manifest
    limits = [f"{name.replace('_', '-')} {value}" for name, value in manifest.limits if value]
    lora = f", with adapter {manifest.source.lora}" if manifest.source.lora else ""
    takes = ", ".join(["text", *manifest.media.kinds])
    gives = "text" if manifest.writes_text else "hidden states"
    targets = [f"{t} (no engines)" if manifest.lacks_engines(t) else t for t in manifest.targets]
    revision = f" at {manifest.source.revision}" if manifest.source.revision else ""
    on_disk = sum(path.stat().st_size for path in bundle.folder.iterdir())
    lines = [
        f"bundle   {bundle.folder} ({size_text(on_disk)}, format {manifest.format_version})",
        f"source   {manifest.source.model}{revision}{lora}",
        f"model    {manifest.family}, {manifest.precision}; takes {takes}; gives {gives}",
        f"targets  {', '.join(targets)}",
        f"limits   {', '.join(limits)}",
    ]
    for component in manifest.components:
        lines += ["", component.name, f"  weights  {_file_text(bundle, component.weights)}"]
        if with_shapes:
            lines += _profile_lines(component)
        for stage in component.stages:
            if with_shapes:
                lines += _port_lines(stage)
            lines += _artifact_lines(bundle, stage)
    lines += ["", "memory needed to run, at the limits"]
    for target in manifest.targets:
        needed = memory_needed(bundle, target)
        parts = ", ".join(f"{purpose} {size_text(size)}" for purpose, size in needed.items())
        rest = "" if "activations" in needed else ", plus activations"
        lines.append(f"  {target}: {size_text(sum(needed.values()))} ({parts}){rest}")
    return "\n".join(lines)


def _file_text(bundle: Bundle, name: str) -> str:
    return f"{name} ({size_text(bundle.file(name).stat().st_size)})"


def _profile_lines(component: Component) -> Iterator[str]:
    for name, profile in component.profiles.items():
        axes = (
            f"{axis} {bounds.min}" + (f"-{bounds.max}" if bounds.max > bounds.min else "")
            for axis, bounds in profile.items()
        )
        yield f"  profile  {name}: {', '.join(axes)}"


def _port_lines(stage: Stage) -> Iterator[str]:
    for side, ports in (("input ", stage.inputs), ("output", stage.outputs)):
        by_stem: dict[str, list[Port]] = {}
        for port in ports:  # a cache has one port for each layer
            by_stem.setdefault(port.name.partition(".")[0], []).append(port)
        for first, *others in by_stem.values():
            name = f"{first.name} to {others[-1].name}" if others else first.name
            yield f"  {side}   {name}: {first.dtype} [{', '.join(map(str, first.shape))}]"


def _artifact_lines(bundle: Bundle, stage: Stage) -> Iterator[str]:
    for target, artifacts in stage.targets.items():
        yield f"  graph    {_file_text(bundle, artifacts.graph)}"
        if engine := artifacts.engine:
            activations = ", ".join(
                f"{profile} {size_text(size)}" for profile, size in engine.activation_bytes.items()
            )
            unfused = "" if engine.fused_attention else "; attention is not fused, which is slower"
            yield (
                f"  engine   {_file_text(bundle, engine.file)}, by {target} "
                f"{engine.builder_version}; activations: {activations}{unfused}"
            )
