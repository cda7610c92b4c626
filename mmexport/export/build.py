"""`mmexport build`: from a checkpoint to a checked bundle."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mmexport.export.finalize import finalize
from mmexport.export.lowering.tensorrt_weights import FP8_BLOCKS
from mmexport.export.options import BuildOptions, Progress, QuantizationOptions, check_max_kl
from mmexport.export.plan.budget import check_budget
from mmexport.export.plan.limits import note_large_images
from mmexport.export.plan.stages import StagePlans, plan_stages
from mmexport.export.plan.targets import (
    BuildTargets,
    check_cuda,
    check_devices,
    check_engine_schemes,
    check_precision,
    check_schemes,
    named_targets,
    settle_precision,
    with_defaults,
)
from mmexport.export.portable.calibrate import Calibration
from mmexport.export.portable.exporter import Exporter
from mmexport.export.portable.imported import Import, imports_of
from mmexport.export.portable.source_model import plan_manifest, read_source
from mmexport.export.workspace import check_destination, check_disk, staged
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.folder import TOKENIZER_FILE, Bundle
from mmexport.runtime.bundle.manifest import Manifest, Source
from mmexport.runtime.bundle.memory_estimate import ENGINE_OVER_WEIGHTS
from mmexport.runtime.enums import Precision, Scheme
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.control_tokens import with_control_tokens
from mmexport.runtime.runners.tolerances import Check


def build(
    source: Source, destination: Path, options: BuildOptions, progress: Progress
) -> tuple[Bundle, list[Check]]:
    """Build and check a bundle. Any failure, even of a probe, leaves `destination` unchanged."""
    destination = destination.resolve()  # "." would vanish when its folder is replaced
    check_destination(destination)
    wanted = with_defaults(named_targets(options, options.only_tower), options)
    check_precision(wanted.all, options.precision)
    quantization = options.quantization
    quantization.check()
    progress(f"reading {source.model}")
    model, devices = read_source(source), tuple(options.devices or [0])
    if not options.only_tower:
        model.text.check_places_media()
    check_devices(wanted, devices, options.engines)
    components = (
        {"tower": model.definition.tower} if options.only_tower else model.definition.components
    )
    imports = imports_of(components, model.checkpoint, quantization)
    if "tower" in imports:  # it must not follow the decoder's scheme
        quantization = replace(quantization, tower=Scheme.NONE)
    stored = model.checkpoint.precision
    precision = settle_precision(wanted.all, options.precision, stored, devices[0])
    manifest = plan_manifest(
        model, precision, options.limits, options.only_tower, quantization, imports
    )
    manifest = manifest.model_copy(update={"devices": devices})
    schemes = {each.name: quantization.scheme_of(each.name) for each in manifest.components}
    _check_applicable(quantization, manifest, schemes)
    schemes |= {name: each.scheme for name, each in imports.items()}
    check_schemes(schemes, imports, wanted)
    _check_fp8_blocks(imports, wanted)
    check_engine_schemes(schemes, wanted, options)
    check_cuda(manifest, schemes, wanted)
    note_large_images(manifest, progress)
    plans = plan_stages(manifest, wanted, options, progress)
    check_budget(manifest, plans, wanted, options.memory_budget)

    with staged(destination, progress) as workspace:
        earlier = None
        with suppress(MMExportError):
            earlier = Bundle.open(destination)
        if manifest.decoders:
            tokenizer = with_control_tokens(model.text.tokenizer, manifest)
            tokenizer.save(str(workspace.bundle / TOKENIZER_FILE), pretty=False)
        calibration = None
        if quantization.quantizes or quantization.calibration:
            calibration = Calibration(model, manifest, quantization, workspace, progress)
        exporter = Exporter(model, manifest, workspace, earlier, calibration, imports)
        scratch = calibration.disk_bytes if calibration and exporter.missing else 0
        _check_disk(destination, exporter.missing, plans, scratch)
        manifest = exporter.export(progress)
        is_unmeasured = (
            quantization.quantizes and manifest.is_quantized and manifest.quality is None
        )
        assess = calibration.assess if calibration and is_unmeasured else None
        del model, exporter, imports  # the engine builder needs the memory
        bundle = Bundle(workspace.bundle, manifest)
        checks = finalize(bundle, plans, earlier, options, progress, assess)
    return Bundle.open(destination), checks


def _check_applicable(
    wanted: QuantizationOptions, manifest: Manifest, schemes: dict[str, Scheme]
) -> None:
    quantizes = set(schemes.values()) != {Scheme.NONE}
    if wanted.calibration and not quantizes and manifest.precision != Precision.FP16:
        raise MMExportError("--calibration has no effect without --quantize or --dtype fp16")
    check_max_kl(wanted.max_kl, quantizes and bool(manifest.decoders) and manifest.writes_text)


def _check_fp8_blocks(imports: Mapping[str, Import], wanted: BuildTargets) -> None:
    for name, each in imports.items():
        if each.has_fp8_blocks and any(target.has_engines for target in wanted.of(name)):
            raise MMExportError(f"the {name} {FP8_BLOCKS}")


def _check_disk(
    destination: Path, components: list[Component], plans: StagePlans, scratch: int
) -> None:
    sizes = {component.name: component.dimensions.weights_bytes for component in components}
    in_engines = sum(sizes.get(name, 0) for (name, _), r in plans.items() if r.builds_engines)
    check_disk(destination, sum(sizes.values()) + scratch, round(ENGINE_OVER_WEIGHTS * in_engines))
