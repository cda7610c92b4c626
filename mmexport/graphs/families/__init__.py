"""The model families, one per file, and how a checkpoint's config selects its family.

A family maps a checkpoint onto the shared blocks, and states the rest as data.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

from mmexport.graphs.definition import CheckpointView, Json, ModelDefinition, already_quantised
from mmexport.graphs.families import (
    cogvlm2,
    glm4v,
    glm_asr,
    idefics3,
    ming_image,
    qwen2_5_vl,
    qwen2_vl,
    tarsier2,
)
from mmexport.runtime.errors import MMExportError


class Family(Protocol):
    ID: str  # a manifest's `family`
    NAME: str  # for messages
    IN_TRANSFORMERS: bool  # whether transformers can load it unchanged, for `verify --against`

    def recognises(self, config: Json) -> bool:
        """Whether the config is this family's. May raise, to refuse a close relative by name."""

    def define(self, checkpoint: CheckpointView) -> ModelDefinition: ...


FAMILIES: tuple[Family, ...] = (
    qwen2_vl,
    qwen2_5_vl,
    tarsier2,
    glm4v,
    cogvlm2,
    glm_asr,
    ming_image,
    idefics3,
)


def family_of(config: Json) -> Callable[[CheckpointView], ModelDefinition]:
    family = next((family for family in FAMILIES if family.recognises(config)), None)
    if family is None:
        raise MMExportError(
            f"unknown architecture: config.json has model_type {config.get('model_type')!r} and "
            f"architectures {config.get('architectures')}; mmexport supports "
            f"{', '.join(family.NAME for family in FAMILIES)}"
        )
    for part in (config, *(each for each in config.values() if isinstance(each, Mapping))):
        if method := _quantisation(part):
            raise already_quantised(method)
    return family.define


def _quantisation(config: Json) -> str | None:
    if isinstance(config.get("quantization"), Mapping):
        return "MLX"
    settings = config.get("quantization_config")
    if isinstance(settings, Mapping):
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            return "bitsandbytes"
        if method := settings.get("quant_method"):
            return str(method).upper() if method in ("gptq", "awq") else str(method)
    if settings is not None:
        return "config.json has a quantization_config"
    return f"{config['quantization_bit']} bits" if config.get("quantization_bit") else None
