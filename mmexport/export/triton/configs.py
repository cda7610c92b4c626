"""The `config.pbtxt` of the Python model, and of a native tower."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmexport.runtime.choices import Target
from mmexport.runtime.components import Port
from mmexport.runtime.manifest import Manifest
from mmexport.runtime.serving.triton_ports import TritonPort, ports_of
from mmexport.runtime.tower import PROFILE

ONNX_BATCH = 4  # a graph has no profile to bound it
_TYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "bfloat16": "BF16",
    "int32": "INT32",
    "bool": "BOOL",
}
_CUDA_OPTIONS = {
    "use_tf32": "0",  # which would round fp32 matmuls to 10 bits
    "sdpa_kernel": "19",  # flash, memory-efficient or unfused: cuDNN plans anew for each size
}


class _Enum(str):
    """Written without quotes."""


def python_config(manifest: Manifest, instances: int, parameters: Mapping[str, str]) -> str:
    """Without a name, so that the folder's counts."""
    inputs, outputs = ports_of(manifest)
    return _text(
        backend="python",
        max_batch_size=0,
        model_transaction_policy={"decoupled": manifest.writes_text},
        input=[_port(port) | {"optional": True} for port in inputs],
        output=[_port(port) for port in outputs],
        # The model picks its own devices, of which one instance may have several.
        instance_group=[{"count": instances, "kind": _Enum("KIND_MODEL")}],
        parameters=_parameters(parameters),
    )


def tower_config(manifest: Manifest, target: Target, device: int) -> str:
    """Triton batches only requests of one shape, and only if every tensor starts with the items."""
    (stage,) = manifest.tower.targets[target]
    most = manifest.tower.profiles[PROFILE]["items"].max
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
    """To add to a config. Without it, Triton serves the highest version."""
    return _text(version_policy={"specific": {"versions": versions}})


def _parameters(parameters: Mapping[str, str]) -> list[dict[str, object]]:
    return [{"key": key, "value": {"string_value": value}} for key, value in parameters.items()]


def _cuda_settings() -> dict[str, object]:
    options = [{"key": key, "value": value} for key, value in _CUDA_OPTIONS.items()]
    provider = {"name": "cuda", "parameters": options}
    return {
        "optimization": {"execution_accelerators": {"gpu_execution_accelerator": [provider]}},
        # With patterns, the second image of a size takes its activations' memory a second time.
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
