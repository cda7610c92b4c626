"""`mmexport build BUNDLE`: other targets, limits or stages, with no torch and no checkpoint."""

import shutil
from dataclasses import replace
from pathlib import Path

from mmexport.export.finalize import finalize
from mmexport.export.options import BuildOptions, Progress, check_max_kl
from mmexport.export.plan.budget import check_budget
from mmexport.export.plan.limits import note_large_images, with_limits
from mmexport.export.plan.stages import plan_stages
from mmexport.export.plan.targets import (
    BuildTargets,
    check_cuda,
    check_devices,
    check_engine_schemes,
    check_precision,
    check_schemes,
    named_targets,
    unbuildable_reason,
)
from mmexport.export.workspace import (
    check_destination,
    check_disk,
    copy_users_files,
    link,
    make_writable,
    staged,
)
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.folder import TOKENIZER_FILE, Bundle, is_bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Scheme, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.runners.tolerances import Check


def rebuild(
    source: Path, destination: Path | None, options: BuildOptions, progress: Progress
) -> tuple[Bundle, list[Check]]:
    """Rebuild a bundle, in place if `destination` is None. A failure changes neither folder."""
    source = source.resolve()
    destination = (destination or source).resolve()
    if source in destination.parents or destination in source.parents:
        raise MMExportError(f"{source} and {destination} lie one in the other: choose another -o")
    Bundle.require(source)
    check_destination(destination)
    in_place = source == destination
    with staged(destination, progress, uses_kept=False) as workspace:
        # Opened under the lock, as another build may have changed it.
        earlier = Bundle.open(source, allow_edited=True)
        manifest = _changed(earlier.manifest, options, in_place)
        options = replace(options, devices=manifest.devices)
        note_large_images(manifest, progress)
        wanted = _targets(manifest, options, progress)
        check_devices(wanted, manifest.devices, options.engines)
        check_cuda(manifest, {each.name: each.scheme for each in manifest.components}, wanted)
        plans = plan_stages(manifest, wanted, options, progress)
        check_budget(manifest, plans, wanted, options.memory_budget)
        _carry_over(earlier, manifest, workspace.bundle, in_place)
        if not is_bundle(destination):  # an existing bundle keeps its own user files
            copy_users_files(source, workspace.bundle, shutil.copy2)
            make_writable(workspace.bundle)
        checks = finalize(Bundle(workspace.bundle, manifest), plans, earlier, options, progress)
    return Bundle.open(destination), checks


def _changed(manifest: Manifest, options: BuildOptions, in_place: bool) -> Manifest:
    if options.precision not in (None, manifest.precision):
        raise MMExportError(
            f"this bundle is {manifest.precision}, and another --dtype needs its checkpoint"
        )
    if options.quantization.quantizes or options.quantization.calibration:
        raise MMExportError("quantising and calibrating need the checkpoint, and this is a bundle")
    for each in manifest.components:
        named = options.quantization.tower if each is manifest.tower else None
        if Scheme.NONE == (named or options.quantization.decoder) != each.scheme:
            raise MMExportError(f"the {each.name} is {each.scheme}: its floats need the checkpoint")
    limits, quality = options.limits, manifest.quality
    if options.only_tower and manifest.decoders:
        if in_place:
            raise MMExportError("--only tower would drop this bundle's decoder: give another -o")
        quality = quality.of_tower() if quality and manifest.tower.export.quantization else None
        manifest = manifest.model_copy(update={"decoders": (), "drafter": None, "quality": quality})
    else:
        limits = replace(limits, max_batch=limits.max_batch or manifest.limits.max_batch)
    limits = replace(limits, max_context=limits.max_context or manifest.limits.max_context)
    check_max_kl(options.quantization.max_kl, quality is not None and quality.kl is not None)
    manifest = with_limits(manifest, limits)
    return manifest.model_copy(update={"devices": tuple(options.devices or manifest.devices)})


def _targets(manifest: Manifest, options: BuildOptions, progress: Progress) -> BuildTargets:
    """The targets to rebuild: those named, or else the bundle's own."""
    # A component whose stage count is given, with no target named, also takes its own targets.
    named = named_targets(options, only_tower=not manifest.decoders)
    check_precision(named.all, manifest.precision)
    schemes = {each.name: each.scheme for each in manifest.components}
    check_schemes(schemes, [each.name for each in manifest.components if each.is_imported], named)
    is_bare = not (options.targets or options.tower_backend or options.decoder_backend)
    tower, decoder = named.tower, named.decoder
    if is_bare or (options.tower_stages and not tower):
        tower = [*dict.fromkeys([*tower, *_own_targets(manifest.tower, options, progress)])]
    if manifest.decoders and (is_bare or (options.stages and not decoder)):
        decoder = _own_targets(manifest.decoder, options, progress)
    check_engine_schemes(schemes, wanted := BuildTargets(tower, decoder), options)
    return wanted


def _own_targets(component: Component, options: BuildOptions, progress: Progress) -> list[Target]:
    reasons = [
        f"the {component.name}'s {target} engines cannot be built here: {reason}"
        for target in component.built_targets
        if options.engines and (reason := unbuildable_reason(target, options.device))
    ]
    if len(reasons) == len(component.targets):
        raise MMExportError(f"{reasons[0]}; or give another --target, or --no-engines")
    for reason in reasons:
        progress(f"note: {reason}")
    return component.built_targets


def _carry_over(earlier: Bundle, manifest: Manifest, folder: Path, in_place: bool) -> None:
    """Link or copy the tokenizer and each remaining component's weights, graph and probe."""
    kept = [name for component in manifest.components for name in component.exported_files]
    kept += [TOKENIZER_FILE] if manifest.decoders else []
    if not in_place:
        check_disk(folder, sum(earlier.file(name).stat().st_size for name in kept), 0)
    # Two bundles cannot share a weights file: the onnx package refuses hard-linked files.
    carry = link if in_place else shutil.copyfile
    for name in kept:
        carry(earlier.file(name), folder / name)
