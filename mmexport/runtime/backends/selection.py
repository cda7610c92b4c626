"""Selects a backend for the tower and for the decoder, and a GPU for each of their stages."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from mmexport.runtime.backends import tensorrt
from mmexport.runtime.backends.availability import cannot_run, first_usable
from mmexport.runtime.backends.base import HOST, Backend
from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.utils import env_flag, even_runs

ENGINE_TARGETS = [target for target in Target if target.has_engines]

logger = logging.getLogger("mmexport")


@dataclass(frozen=True)
class SelectedBackends:
    tower: Target | None  # None for a component that this process will not run
    decoder: Target | None
    devices: tuple[int, ...]


def wants_tensorrt_tower(named: str | None) -> bool:
    """Whether VIT_TRT is set. Raises if `named`, the tower's backend, contradicts it."""
    if not env_flag("VIT_TRT"):
        return False
    if named is not None and named not in ENGINE_TARGETS:
        raise MMExportError(
            f"VIT_TRT=1 puts the tower on TensorRT, and its backend was set to {named}: "
            "drop one of the two"
        )
    return True


def select_backends(
    bundle: Bundle, options: LoadOptions, decoder: bool = True, tower: bool = True
) -> SelectedBackends:
    """Choose each component's target, and log the choice and why faster ones were skipped."""
    manifest, passed_over = bundle.manifest, dict[str, None]()
    devices = options.devices or manifest.devices
    for_tower = _choose_tower(bundle, options, devices[0], passed_over) if tower else None
    for_decoder = None
    if decoder:
        wanted = _named(options.decoder_backend or options.target)
        for_decoder = _choose(bundle, manifest.decoder, wanted, devices[0], passed_over)
    on_gpus = assign_devices(manifest, for_tower, for_decoder, devices)
    if options.devices is not None:
        _check_all_used(devices, sum(map(len, on_gpus)), decoder)
    places = [
        _place_text(target, assigned)
        for target, assigned in zip((for_tower, for_decoder), on_gpus, strict=True)
        if target
    ]
    where = f"on {places[0]}"
    if len(set(places)) > 1:
        where = "the tower on {} and the decoder on {}".format(*places)
    level = logging.WARNING if passed_over else logging.INFO
    logger.log(level, "running %s", "; ".join([where, *passed_over]))
    return SelectedBackends(for_tower, for_decoder, devices)


def _named(name: str | None) -> list[Target] | None:
    if name is not None and name not in list(Target):
        raise MMExportError(f"there is no backend {name!r}: choose among {', '.join(Target)}")
    return None if name is None else [Target(name)]


def _choose_tower(
    bundle: Bundle, options: LoadOptions, device: int, passed_over: dict[str, None]
) -> Target:
    tower, wanted = bundle.manifest.tower, _named(options.tower_backend or options.target)
    if not wants_tensorrt_tower(options.tower_backend):
        return _choose(bundle, tower, wanted, device, passed_over)
    wanted = wanted if wanted and wanted[0].has_engines else ENGINE_TARGETS
    try:
        return _choose(bundle, tower, wanted, device, passed_over)
    except MMExportError as error:
        raise MMExportError(f"VIT_TRT=1 puts the tower on TensorRT, but {error}") from error


def _choose(
    bundle: Bundle,
    component: Component,
    wanted: list[Target] | None,
    device: int,
    passed_over: dict[str, None],
) -> Target:
    built = component.built_targets
    candidates = [target for target in built if wanted is None or target in wanted]
    if wanted and not candidates:
        raise MMExportError(
            f"this bundle's {component.name} was built for {', '.join(built)}, not "
            f"{' or '.join(wanted)}: add that with {bundle.rebuild_command(wanted[0], component)}"
        )

    def obstacle(target: Target) -> str | None:
        if component.lacks_engines(target):
            return f"{target} has no engines yet: build them with {bundle.rebuild_command(target)}"
        return cannot_run(target, device)

    target, reasons = first_usable(candidates, obstacle)
    passed_over |= dict.fromkeys(reasons)
    return target


def _check_all_used(devices: Sequence[int], stages: int, is_whole: bool) -> None:
    if not stages:
        raise MMExportError("devices were given, and nothing runs on a GPU: choose a GPU's backend")
    if is_whole and stages < len(devices):
        raise MMExportError(
            f"{len(devices)} devices were given, and the stages to place on them are {stages}: "
            "give fewer, or rebuild with more --stages"
        )


def _place_text(target: Target, devices: Sequence[int]) -> str:
    if set(devices) <= {0}:
        return str(target)
    return f"{target} (GPU {', '.join(map(str, devices))})"


class Backends:
    """Opens each target once on each GPU. Backends on one GPU share a stream."""

    def __init__(self) -> None:
        self._memories: dict[int, CudaMemory] = {}
        self._opened: dict[tuple[Target, int], Backend] = {}

    def on(self, target: Target, device: int = 0) -> Backend:
        if (target, device) not in self._opened:
            self._opened[target, device] = self._open(target, device)
        return self._opened[target, device]

    def _open(self, target: Target, device: int) -> Backend:
        if target != Target.CPU and device not in self._memories:
            self._memories[device] = CudaMemory(device)
        if target.has_engines:
            return tensorrt.TensorRTBackend(target, self._memories[device])
        from mmexport.runtime.backends.ort import OrtBackend  # onnxruntime may not be installed

        return OrtBackend(target, HOST if target == Target.CPU else self._memories[device])


@dataclass(frozen=True)
class Placement:
    """Each component's backends: one per stage, or one for all. Decoders share theirs."""

    tower: Sequence[Backend]
    decoder: Sequence[Backend]

    @classmethod
    def on(cls, backend: Backend) -> "Placement":
        return cls([backend], [backend])


def _stage_bytes(components: Sequence[Component], target: Target | None) -> list[int]:
    if target is None or target == Target.CPU:
        return []
    return [
        sum(component.dimensions.bytes_of(stage.layers) for component in components)
        for stage in components[0].targets[target]
    ]


def assign_devices(
    manifest: Manifest, tower: Target | None, decoder: Target | None, devices: Sequence[int]
) -> tuple[list[int], list[int]]:
    """The GPUs of the tower's and the decoder's stages, in order and balanced by weight size."""
    tower_bytes = _stage_bytes([manifest.tower], tower)
    weights = tower_bytes + _stage_bytes(manifest.decoders, decoder)
    if not weights:
        return [], []
    weights[-1] += sum(_stage_bytes([manifest.drafter], decoder)) if manifest.drafter else 0
    runs = even_runs(weights, min(len(devices), len(weights)))
    assigned = [device for device, run in zip(devices, runs, strict=False) for _ in run]
    return assigned[: len(tower_bytes)], assigned[len(tower_bytes) :]


def place(
    manifest: Manifest, tower: Target | None, decoder: Target | None, devices: Sequence[int]
) -> Placement:
    """Open a backend for every stage, on the GPU that `assign_devices` gives it."""
    backends = Backends()

    def opened(target: Target | None, assigned: list[int]) -> list[Backend]:
        return [backends.on(target, device) for device in assigned or [0]] if target else []

    for_tower, for_decoder = assign_devices(manifest, tower, decoder, devices)
    return Placement(opened(tower, for_tower), opened(decoder, for_decoder))
