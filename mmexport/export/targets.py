"""Adds a target to a bundle from its portable graphs alone: no torch and no checkpoint."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from mmexport.export.engines import build_engine
from mmexport.export.lowering import lower
from mmexport.runtime.backends import cuda
from mmexport.runtime.backends.selection import (
    first_usable,
    missing_library_reason,
    unusable_reason,
)
from mmexport.runtime.backends.tensorrt import MODULES
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Precision, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Artifacts, Component, Stage

AMPERE = 80

Progress = Callable[[str], None]


def choose_targets(
    wanted: Sequence[Target], precision: Precision | None, engines: bool = True
) -> list[Target]:
    """Refuses now what would fail at the end of a long build."""
    targets = list(dict.fromkeys(wanted))
    if not targets:
        targets = [first_usable(_default_candidates()) if engines else Target.TENSORRT]
    if Target.CPU in targets and precision == Precision.BF16:
        raise MMExportError(
            "the cpu target cannot run bf16, as ONNX Runtime has no bf16 matmul there: "
            "use --dtype fp32 or another --target"
        )
    for target in targets if engines else ():
        reason = missing_library_reason(target) if target.has_engines else None
        if reason is None and target == Target.TENSORRT:  # only TensorRT-RTX builds without one
            reason = cuda.missing_gpu_reason()
        if reason is not None:
            raise MMExportError(f"{target} engines cannot be built here: {reason}")
    return targets


def _default_candidates() -> list[Target]:
    """TensorRT-RTX is left out for a GPU that it does not list, unless it is asked for."""
    rtx = Target.TENSORRT_RTX
    if unusable_reason(rtx) is None:
        listed = importlib.import_module(MODULES[rtx]).ComputeCapability
        if hasattr(listed, f"SM{cuda.compute_capability()}"):
            return list(Target)
    return [target for target in Target if target != rtx]


def default_precision(targets: Sequence[Target], stored: Precision) -> Precision:
    if Target.CPU in targets:
        return Precision.FP32
    lacks_bf16 = (cuda.compute_capability() or AMPERE) < AMPERE
    return Precision.FP16 if stored == Precision.BF16 and lacks_bf16 else stored


def add_target(bundle: Bundle, target: Target, progress: Progress, engines: bool = True) -> Bundle:
    manifest = bundle.manifest
    for component, stage in bundle.manifest.stages:
        graph, engine = _lower_stage(bundle, component, stage, target), None
        if engines and target.has_engines:
            progress(f"building the {target} engine for {stage.name}")
            engine = build_engine(graph, target, manifest.precision, component, stage)
        artifacts = Artifacts(graph=graph.name, engine=engine)
        manifest = manifest.with_stage(stage, targets=stage.targets | {target: artifacts})
    return Bundle(bundle.folder, manifest)


def _lower_stage(bundle: Bundle, component: Component, stage: Stage, target: Target) -> Path:
    precision = bundle.manifest.precision
    context = next(iter(component.profiles.values())).get("context")
    model = ir.load(bundle.file(stage.portable_graph))
    lower(model, target, precision, context.max if context else None)
    graph = bundle.folder / f"{stage.name}.{target}.onnx"
    ir.save(model, graph)
    return graph
