"""Chooses a build's targets and precision, and checks that this machine can build them."""

import importlib
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from mmexport.export.options import BuildOptions
from mmexport.runtime.backends import availability, cuda
from mmexport.runtime.backends.compatibility import (
    check_buildable,
    cuda_unbuildable_reason,
    gpu_kind,
    lacks_bf16,
)
from mmexport.runtime.backends.selection import ENGINE_TARGETS, wants_tensorrt_tower
from mmexport.runtime.backends.tensorrt import MODULES
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Lowering, Precision, Scheme, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import version_numbers

OLDEST_TENSORRT = (10, 3)
# The first versions whose TRT_Attention accepts KV cache lengths in the form that we pass.
_FIRST_NATIVE = {Target.TENSORRT: (11, 1), Target.TENSORRT_RTX: (1, 5)}


@dataclass(frozen=True)
class BuildTargets:
    tower: Sequence[Target]
    decoder: Sequence[Target]

    @property
    def all(self) -> list[Target]:
        return list(dict.fromkeys([*self.tower, *self.decoder]))

    def of(self, component: str) -> Sequence[Target]:
        return self.tower if component == "tower" else self.decoder


def named_targets(options: BuildOptions, only_tower: bool) -> BuildTargets:
    """The targets that the options name. Fails early if their engines cannot be built here."""
    # A component's own backend overrides --target.
    if only_tower and options.decoder_backend:
        raise MMExportError("--decoder-backend does not apply: this bundle holds only a tower")
    common = list(dict.fromkeys(options.targets))
    tower = [options.tower_backend] if options.tower_backend else common
    decoder = [options.decoder_backend] if options.decoder_backend else common
    if wants_tensorrt_tower(options.tower_backend) and not any(t.has_engines for t in tower):
        tower = [_tensorrt_target(options), *tower]
    wanted = BuildTargets(tower, [] if only_tower else decoder)
    for target in wanted.all if options.engines else ():
        if reason := unbuildable_reason(target, options.device):
            raise MMExportError(f"{target} engines cannot be built here: {reason}")
    return wanted


def with_defaults(named: BuildTargets, options: BuildOptions) -> BuildTargets:
    if named.tower and (named.decoder or options.only_tower):
        return named
    default = [_default_target(options.device) if options.engines else Target.TENSORRT]
    return BuildTargets(
        named.tower or default, [] if options.only_tower else named.decoder or default
    )


def unbuildable_reason(target: Target, device: int = 0) -> str | None:
    if not target.has_engines:
        return None
    if reason := availability.missing_library_reason(target):
        return reason
    if target == Target.TENSORRT_RTX:  # it builds without a GPU
        return None
    if version_numbers(version := builder_version(target)) < OLDEST_TENSORRT:
        return f"TensorRT {version} is installed, and 10.3 or later is needed"
    return availability.unusable_reason(target, device)


def builder_version(target: Target) -> str:
    return str(importlib.import_module(MODULES[target]).__version__)


def lowering_for(target: Target, wanted: Lowering | None) -> Lowering:
    """The lowering to use with the installed builder: native where supported, by default."""
    version, first = builder_version(target), _FIRST_NATIVE[target]
    if version_numbers(version) >= first:
        return wanted or Lowering.NATIVE
    if wanted == Lowering.NATIVE:
        raise MMExportError(
            f"--lowering native needs {target} {first[0]}.{first[1]} or later, and {version} is "
            "installed: leave the option out"
        )
    return Lowering.PRIMITIVE


def largest_tensor(target: Target) -> float:
    """The most elements that the installed builder allows in a tensor."""
    is_old = target == Target.TENSORRT and version_numbers(builder_version(target)) < (10, 10)
    return 2**31 - 1 if is_old else math.inf


def settle_precision(
    targets: Sequence[Target], wanted: Precision | None, stored: Precision, device: int = 0
) -> Precision:
    if wanted is not None:
        return wanted
    if Target.CPU in targets:
        return Precision.FP32
    gpu = cuda.find_gpu(device)
    # Orin has bf16 instructions, but NVIDIA lists no bf16 for it in TensorRT 10.3.
    lacks_bf16 = gpu is not None and (gpu.capability < cuda.AMPERE or gpu.capability == cuda.ORIN)
    lacks_bf16 |= Target.CUDA in targets and _cuda_lacks_bf16(device)
    return Precision.FP16 if stored == Precision.BF16 and lacks_bf16 else stored


def check_precision(targets: Sequence[Target], precision: Precision | None) -> None:
    if Target.CPU in targets and precision == Precision.BF16:
        raise MMExportError(
            "the cpu target cannot run bf16, as ONNX Runtime has no bf16 matmul there: "
            "use --dtype fp32 or another --target"
        )


def check_devices(wanted: BuildTargets, devices: Sequence[int], engines: bool) -> None:
    """Refuse GPUs of different kinds for engines that will be built and run here."""
    for target in wanted.all:
        is_run = target != Target.CPU and (engines or not target.has_engines)
        if not is_run or availability.unusable_reason(target, devices[0]):
            continue
        kinds = dict.fromkeys(gpu_kind(target, cuda.find_gpu(device)) for device in devices)
        if target.has_engines and len(kinds) > 1:
            raise MMExportError(
                f"one set of {target} engines cannot serve {' and '.join(kinds)}: give --devices "
                "of one kind"
            )


def check_schemes(
    schemes: Mapping[str, Scheme], imported: Container[str], wanted: BuildTargets
) -> None:
    """Refuse float formats on targets without their kernels. A 0.1 bundle may keep fp8 on cuda."""
    for name, scheme in schemes.items():
        other = "--quantize none" if name in imported else "--quantize int8 or int4"
        remedy = f"use {other}, or --target tensorrt or tensorrt-rtx"
        if scheme == Scheme.FP8 and Target.CUDA in wanted.of(name):
            raise MMExportError(
                f"the {name} is fp8, which the cuda target would restore in every run and so run "
                f"slower than fp16: {remedy}"
            )
        # The CPU holds FP4 weights in 8 bits, which is worth it only if there are no others.
        lacking = [Target.CUDA] if name in imported else [Target.CUDA, Target.CPU]
        for target in lacking if scheme == Scheme.NVFP4 else ():
            if target in wanted.of(name):
                raise MMExportError(
                    f"the {name} is nvfp4, and the {target} target has no FP4 kernel: {remedy} "
                    "for a GPU of SM100 or later"
                )


def check_engine_schemes(
    schemes: Mapping[str, Scheme], wanted: BuildTargets, options: BuildOptions
) -> None:
    for name, scheme in schemes.items() if options.engines else ():
        if any(
            t.has_engines and not availability.unusable_reason(t, options.device)
            for t in wanted.of(name)
        ):
            check_buildable(scheme, cuda.find_gpu(options.device))


def check_cuda(manifest: Manifest, schemes: Mapping[str, Scheme], wanted: BuildTargets) -> None:
    """Refuse components that cuda cannot run well, on this machine too if it will load them."""
    if Target.CUDA not in wanted.all:
        return
    precision, version = manifest.precision, _cuda_version(manifest.devices[0])
    gpu = cuda.find_gpu(manifest.devices[0]) if version else None
    for component in manifest.components:
        if Target.CUDA not in wanted.of(component.name):
            continue
        scheme = schemes[component.name]
        if reason := cuda_unbuildable_reason(component, scheme, precision, gpu, version):
            raise MMExportError(f"the {component.name} cannot be built for cuda, because {reason}")


def _cuda_version(device: int) -> str | None:
    """ONNX Runtime's version, or None if the cuda target cannot run here."""
    if availability.unusable_reason(Target.CUDA, device):
        return None
    return str(importlib.import_module("onnxruntime").__version__)


def _cuda_lacks_bf16(device: int) -> bool:
    return (version := _cuda_version(device)) is not None and lacks_bf16(version)


def _tensorrt_target(options: BuildOptions) -> Target:
    reasons = {t: options.engines and unbuildable_reason(t, options.device) for t in ENGINE_TARGETS}
    if buildable := [target for target, reason in reasons.items() if not reason]:
        return buildable[0]
    why = "; ".join(f"{target}: {reason}" for target, reason in reasons.items())
    raise MMExportError(f"VIT_TRT=1 puts the tower on TensorRT, which cannot build here ({why})")


def _default_target(device: int) -> Target:
    buildable = [target for target in Target if not unbuildable_reason(target, device)]
    return availability.first_usable(buildable, partial(availability.cannot_run, device=device))[0]
