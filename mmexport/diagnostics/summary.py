"""`mmexport inspect`: a bundle described from its manifest, without loading it."""

from collections.abc import Iterator

from mmexport.runtime.backends.compatibility import unfused_note
from mmexport.runtime.bundle.components import Component, Port, Stage
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.memory_estimate import needs_of, needs_text, total_of
from mmexport.runtime.enums import Lowering, Target
from mmexport.runtime.utils import size_text


def describe(bundle: Bundle, with_shapes: bool = True) -> str:
    manifest = bundle.manifest
    limits = [f"{name.replace('_', '-')} {value}" for name, value in manifest.limits if value]
    lora = "".join(f", with adapter {name}" for name in manifest.source.loras)
    takes = ", ".join(["text", *manifest.media.kinds])
    gives = "text" if manifest.writes_text else "hidden states"
    gives = gives if manifest.decoders else "the tower's rows"
    targets = [_target_text(manifest, target) for target in manifest.targets]
    revision = f" at {manifest.source.revision}" if manifest.source.revision else ""
    on_disk = sum(path.stat().st_size for path in bundle.folder.iterdir())
    lines = [
        f"bundle   {bundle.folder} ({size_text(on_disk)}, format {manifest.format_version})",
        f"source   {manifest.source.model}{revision}{lora}",
        f"model    {manifest.family}, {manifest.precision}; takes {takes}; gives {gives}",
        f"targets  {', '.join(targets)}",
        f"limits   {', '.join(limits)}",
    ]
    if manifest.devices != (0,):
        lines.append(f"devices  {', '.join(map(str, manifest.devices))}")
    for component in manifest.components:
        lines += ["", component.name, f"  weights  {_file_text(bundle, component.weights)}"]
        lines += _calibration_lines(component, with_peaks=with_shapes)
        if with_shapes:
            lines += [*_profile_lines(component), *_port_lines(component)]
        for target, stages in component.targets.items():
            for stage in stages:
                lines += _stage_lines(bundle, target, stage, is_part=len(stages) > 1)
    if manifest.quality:
        lines += ["", *manifest.quality.lines()]
    lines += ["", "memory needed to run, at the limits"]
    for target in manifest.targets:
        components = [each for each in manifest.components if target in each.targets]
        needs = total_of(needs_of(manifest, component, target) for component in components)
        is_built = target.has_engines and not any(c.lacks_engines(target) for c in components)
        lines.append(f"  {target}: {'' if is_built else 'about '}{needs_text(needs)}")
    return "\n".join(lines)


def _target_text(manifest: Manifest, target: Target) -> str:
    components = [each for each in manifest.components if target in each.targets]
    notes = [f"{components[0].name} only"] if len(components) < len(manifest.components) else []
    if lacking := [each.name for each in components if each.lacks_engines(target)]:
        whose = "" if len(lacking) == len(components) else f" for the {lacking[0]}"
        notes.append(f"no engines{whose}")
    return f"{target} ({', '.join(notes)})" if notes else str(target)


def _file_text(bundle: Bundle, name: str) -> str:
    return f"{name} ({size_text(bundle.whole_file(name).stat().st_size)})"


def _calibration_lines(component: Component, with_peaks: bool) -> Iterator[str]:
    export = component.export
    if quantization := export.quantization:
        share = component.dimensions.weights_bytes / (4 * quantization.parameters)
        yield f"  scheme   {quantization}; {share:.0%} of fp32"
        errors = (f"{name} {error:.1%}" for name, error in quantization.worst.items())
        if quantization.worst:
            yield f"  worst    {', '.join(errors)}"
    if export.peaks and (with_peaks or export.is_widened):
        highest = sorted(export.peaks.items(), key=lambda each: -each[1])[:3]
        remedy = "; too near fp16's 65,504, so its state is fp32 and those matmuls are rescaled"
        peaks = ", ".join(f"{step} {peak:,.0f}" for step, peak in highest)
        yield f"  peaks    {peaks}{remedy if export.is_widened else ''}"


def _profile_lines(component: Component) -> Iterator[str]:
    for name, profile in component.profiles.items():
        axes = (
            f"{axis} {bounds.min}" + (f"-{bounds.max}" if bounds.max > bounds.min else "")
            for axis, bounds in profile.items()
        )
        yield f"  profile  {name}: {', '.join(axes)}"


def _port_lines(component: Component) -> Iterator[str]:
    for side, ports in (("input ", component.inputs), ("output", component.outputs)):
        by_stem: dict[str, list[Port]] = {}
        for port in ports:  # the KV cache has ports for each layer
            by_stem.setdefault(port.name.partition(".")[0], []).append(port)
        for first, *others in by_stem.values():
            name = f"{first.name} to {others[-1].name}" if others else first.name
            yield f"  {side}   {name}: {first.dtype} [{', '.join(map(str, first.shape))}]"


def _stage_lines(bundle: Bundle, target: Target, stage: Stage, is_part: bool) -> Iterator[str]:
    layers = f", layers {stage.layers[0]}-{stage.layers[-1]}" if is_part else ""
    ops = ", primitive ops" if stage.lowering == Lowering.PRIMITIVE else ""
    yield f"  graph    {_file_text(bundle, stage.graph)}{layers}{ops}"
    if stage.kernel_graph:
        yield f"  graph    {_file_text(bundle, stage.kernel_graph)}, for our own kernels"
    if stage.own_weights:
        yield f"  weights  {_file_text(bundle, stage.own_weights)}"
    if engine := stage.engine:
        activations = ", ".join(
            f"{profile} {size_text(size)}" for profile, size in engine.activation_bytes.items()
        )
        unfused = {
            True: "",
            False: f"; {unfused_note(bundle.manifest.precision)}",
            None: "; the builder did not say whether attention is fused",
        }[engine.fused_attention]
        yield (
            f"  engine   {_file_text(bundle, engine.file)}, by {target} {engine.builder_version} "
            f"for {engine.gpu}; activations: {activations}{unfused}"
        )
