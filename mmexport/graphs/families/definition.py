"""What a family reads from a checkpoint, and what it makes of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from mmexport.graphs.blocks import Step
from mmexport.runtime.errors import MMExportError, first_problem
from mmexport.runtime.manifest import ImageSpec, Positions

Json = Mapping[str, Any]
Config = TypeVar("Config", bound=BaseModel)


class CheckpointView(Protocol):
    @property
    def config(self) -> Json: ...

    @property
    def image_processor(self) -> Json: ...

    @property
    def tensor_names(self) -> Collection[str]: ...

    def tensor(self, name: str) -> torch.Tensor: ...


@dataclass(frozen=True)
class ModelDefinition:
    family: str
    tower: list[Step]
    decoder: list[Step]
    image: ImageSpec
    image_token_id: int
    positions: Positions
    max_context: int
    unused_tensors: frozenset[str]  # may be stored, and are rightly ignored
    visible_tokens: tuple[str, ...] = ()  # special tokens that are part of prompts and answers


def parse(schema: type[Config], fields: Json, file: str) -> Config:
    """A null counts as absent: checkpoints write it for a setting that is at its default."""
    try:
        return schema.model_validate({k: v for k, v in fields.items() if v is not None})
    except ValidationError as error:
        raise MMExportError(f"{file} is not supported: {first_problem(error)}") from error


def rotary_frequencies(theta: float, dims: int) -> tuple[float, ...]:
    """In fp32 and in the source models' order of operations, so that they agree to the bit."""
    return tuple((1.0 / theta ** (torch.arange(0, dims, 2).float() / dims)).tolist())
