"""Plans how Triton serves a bundle, and generates the config.pbtxt files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmexport.export.triton.container import requirements_for
from mmexport.runtime.adapters.loaded import Adapters
from mmexport.runtime.backends.selection import assign_devices
from mmexport.runtime.bundle.components import Component, Port
from mmexport.runtime.bundle.contract import ENCODE
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.control_tokens import tokenizer_of
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.serving.triton.protocol import Contents, TritonPort, ports_of

_NATIVE = (Target.TENSORRT, Target.CUDA, Target.CPU)

ONNX_BATCH = 4  # an ONNX graph has no profile to bound its batch
_TYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "int32": "INT32",
    "bool": "BOOL",
}
_CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 would round fp32 matmuls to 10 bits
    "sdpa_kernel": "19",  # flash, memory-efficient or unfused: cuDNN plans anew for each size
}


@dataclass(frozen=True)
class TritonOptions:
    load: LoadOptions = field(default_factory=LoadOptions)
    instances: int | None = None
    native_tower: bool = False


@dataclass(frozen=True)
class Deployment:
    contents: Contents
    instances: int
    parameters: dict[str, str]
    first_device: int
    adapters: Mapping[str, Path]


def plan_deployment(bundle: Bundle, options: TritonOptions) -> Deployment:
    """Plan a bundle's deployment. A backend that is not named is chosen at load, as in `run`."""
    manifest, load = bundle.manifest, options.load
    towers = _candidates(bundle, manifest.tower, load.tower_backend or load.target)
    decoders = _candidates(bundle, manifest.decoder, load.decoder_backend or load.target)
    if load.adapters:  # refused now, and not only once the server loads them
        Adapters.read(manifest, load.adapters, tokenizer_of(bundle))
    native = _native_target(bundle, towers) if options.native_tower else None
    groups = _device_groups(bundle, options, None if native else towers[0], decoders[0])
    builders = {
        target: engine.builder_version
        for component, targets in ((manifest.tower, towers), (manifest.decoder, decoders))
        for target in targets
        if (engine := component.targets[target][0].engine)
    }
    in_python = {*decoders, *([] if native else towers)}
    parameters = {
        name: str(v)
        for name, v in load.model_dump(exclude={"devices", "adapters"}, exclude_none=True).items()
    }
    if groups:
        parameters["devices"] = " ".join(",".join(map(str, group)) for group in groups)
    return Deployment(
        Contents(
            native_tower=native,
            uses_gpu=bool({*in_python, native} - {Target.CPU, None}),
            requirements=requirements_for(
                in_python, {t: v for t, v in builders.items() if t in in_python}
            ),
            tensorrt=builders.get(Target.TENSORRT),
        ),
        options.instances or len(groups) or 1,
        parameters,
        (load.devices or manifest.devices)[0],
        load.adapters,
    )


def _candidates(bundle: Bundle, component: Component, named: str | None) -> list[Target]:
    """The targets that can serve a component, fastest first."""
    built = [target for target in component.built_targets if not component.lacks_engines(target)]
    if candidates := [target for target in built if named in (None, target)]:
        return candidates
    target = Target(named) if named else component.built_targets[0]
    raise MMExportError(
        f"this bundle's {component.name} is not ready for {target}: "
        f"build that with {bundle.rebuild_command(target)}"
    )


def _native_target(bundle: Bundle, candidates: Sequence[Target]) -> Target:
    tower = bundle.manifest.tower
    if bundle.manifest.adapters:
        raise MMExportError("--native-tower cannot apply adapters: build without --max-adapters")
    if (target := next((each for each in candidates if each in _NATIVE), None)) is None:
        raise MMExportError(
            "--native-tower needs a tower for tensorrt, cuda or cpu, since Triton cannot load "
            f"TensorRT-RTX's engines: add one with {bundle.rebuild_command(Target.CUDA, tower)}"
        )
    if (stages := len(tower.targets[target])) > 1:
        raise MMExportError(
            f"--native-tower needs the tower in one piece, and it has {stages} stages: run "
            f"{bundle.rebuild_command(target, tower)} --tower-stages 1"
        )
    return target


def _device_groups(
    bundle: Bundle, options: TritonOptions, tower: Target | None, decoder: Target
) -> list[list[int]]:
    """The groups of GPUs that instances take in turn, by default each as large as the bundle's."""
    manifest = bundle.manifest
    if (devices := options.load.devices) is None:
        return []
    if not (stages := sum(map(len, assign_devices(manifest, tower, decoder, [0])))):
        if tower is None:  # the devices are for the native tower
            return []
        raise MMExportError("devices were given, and nothing runs on a GPU: choose a GPU's backend")
    span = min(len(manifest.devices), len(devices), stages)
    if options.instances:
        span = max(len(devices) // options.instances, 1)
    count = len(devices) // span
    if len(devices) % span or (options.instances or count) % count:
        wanted = f"{options.instances} instances" if options.instances else f"groups of {span}"
        raise MMExportError(f"{len(devices)} devices cannot be shared evenly by {wanted}")
    if span > stages:
        raise MMExportError(
            f"each instance would have {span} devices, and the stages to place on them are "
            f"{stages}: raise --instances, or rebuild with more --stages"
        )
    return [list(devices[start : start + span]) for start in range(0, len(devices), span)]


class _Enum(str):
    """A protobuf enum value, which is written without quotes."""


def python_config(
    manifest: Manifest, instances: int, parameters: Mapping[str, str], streams: bool = True
) -> str:
    """The Python model's config.pbtxt. It has no name, so that Triton uses the folder's."""
    inputs, outputs = ports_of(manifest)
    return _text(
        backend="python",
        max_batch_size=0,
        model_transaction_policy={"decoupled": manifest.writes_text and streams},
        input=[_port(port) | {"optional": True} for port in inputs],
        output=[_port(port) for port in outputs],
        # The model picks its own devices, of which one instance may have several.
        instance_group=[{"count": instances, "kind": _Enum("KIND_MODEL")}],
        parameters=_parameters(parameters),
    )


def tower_config(manifest: Manifest, target: Target, device: int) -> str:
    """A native tower's config.pbtxt."""
    # Triton batches only requests of one shape, and only if every tensor's first axis is `items`.
    (stage,) = manifest.tower.targets[target]
    most = manifest.tower.profiles[ENCODE]["items"].max
    most = most if target.has_engines else max(most, ONNX_BATCH)
    batches = most > 1 and all(port.shape[0] == "items" for port in stage.ports.values())
    group: dict[str, object] = {"count": 1, "kind": _Enum("KIND_CPU")}
    if target != Target.CPU:
        group |= {"kind": _Enum("KIND_GPU"), "gpus": [device]}
    return _text(
        platform="tensorrt_plan" if target.has_engines else "onnxruntime_onnx",
        max_batch_size=most * batches,
        input=[_tower_port(port, batches) for port in stage.inputs],
        output=[_tower_port(port, batches) for port in stage.outputs],
        instance_group=[group],
        **({"dynamic_batching": {}} if batches else {}),
        **(_cuda_settings() if target == Target.CUDA else {}),
    )


def serving_only(versions: Sequence[int]) -> str:
    """The config text that selects `versions`. Without it, Triton serves the highest version."""
    return _text(version_policy={"specific": {"versions": versions}})


def _parameters(parameters: Mapping[str, str]) -> list[dict[str, object]]:
    return [{"key": key, "value": {"string_value": value}} for key, value in parameters.items()]


def _cuda_settings() -> dict[str, object]:
    options = [{"key": key, "value": value} for key, value in _CUDA_OPTIONS.items()]
    provider = {"name": "cuda", "parameters": options}
    return {
        "optimization": {"execution_accelerators": {"gpu_execution_accelerator": [provider]}},
        # With memory patterns, the second image of a size allocates its activations again.
        "parameters": _parameters({"enable_mem_pattern": "0"}),
    }


def _port(port: TritonPort) -> dict[str, object]:
    return {"name": port.name, "data_type": _Enum(f"TYPE_{port.data_type}"), "dims": port.dims}


def _tower_port(port: Port, batches: bool) -> dict[str, object]:
    dims = tuple(-1 if isinstance(axis, str) else axis for axis in port.shape[batches:])
    fields = _port(TritonPort(port.name, _TYPES[port.dtype], dims or (1,)))
    return fields if dims else fields | {"reshape": {"shape": ()}}


def _text(**fields: Any) -> str:
    return "".join(_lines(fields))


def _lines(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        is_repeated = isinstance(value, list) and all(isinstance(each, dict) for each in value)
        for each in value if is_repeated else [value]:
            yield f"{name}: {_value(each)}\n"


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + "".join(f"{name}: {_value(each)} " for name, each in value.items()) + "}"
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{', '.join(map(_value, value))}]"
    return value if isinstance(value, _Enum) else json.dumps(value)
