"""One file per family. Each maps a checkpoint to shared blocks, and states the rest as data."""

from collections.abc import Callable

from mmexport.graphs.families import idefics3, qwen2_vl
from mmexport.graphs.families.definition import CheckpointView, Json, ModelDefinition
from mmexport.runtime.errors import MMExportError

Family = Callable[[CheckpointView], ModelDefinition]

FAMILIES: dict[str, Family] = {"idefics3": idefics3.define, "qwen2_vl": qwen2_vl.define}


def family_of(config: Json) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise MMExportError(
            f"unknown architecture: config.json has model_type {model_type!r} and architectures "
            f"{config.get('architectures')}; mmexport supports model_type {' and '.join(FAMILIES)}"
        )
    if "quantization_config" in config:
        raise MMExportError("this checkpoint is already quantised: use the unquantised release")
    return FAMILIES[model_type]
