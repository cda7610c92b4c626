"""A family's input (`CheckpointView`), its output (`ModelDefinition`), and config parsing."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

import torch
from PIL.Image import Resampling
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from mmexport.graphs.blocks import Step
from mmexport.runtime.bundle.manifest import Queries
from mmexport.runtime.bundle.preprocessing import Kind, MediaSpecs, Pixels, Positions
from mmexport.runtime.errors import MMExportError, first_problem

Json = Mapping[str, Any]
Config = TypeVar("Config", bound=BaseModel)

# A Unicode noncharacter. In a `RankFile` tokenizer's template, it forces a token boundary.
BOUNDARY = "\ufdd1"

THINK_TAGS = ("<think>", "</think>")

IMAGE_PROCESSOR_FILE = "the image processor's config"
VIDEO_PROCESSOR_FILE = "the video processor's config"


class CheckpointView(Protocol):
    @property
    def config(self) -> Json: ...

    @property
    def image_processor(self) -> Json: ...

    @property
    def video_processor(self) -> Json: ...

    @property
    def tensor_names(self) -> Collection[str]: ...

    def shape_of(self, name: str) -> tuple[int, ...]: ...

    def tensor(self, name: str) -> torch.Tensor: ...

    def json(self, name: str) -> dict[str, Any]: ...

    def attach(self, sibling: str) -> Json:
        """Add a sibling folder's tensors as `sibling/NAME`, and return that folder's config."""


@dataclass(frozen=True)
class RankFile:
    """A tiktoken vocabulary in tokenizer.model."""

    split_pattern: str


@dataclass(frozen=True)
class TextDefinition:
    # Ids or tokens, which templates get as `KIND_token`. Video as tiles may have any text.
    placeholders: Mapping[Kind, int | str]
    # Chat templates by name. If empty, the checkpoint's chat template is used.
    templates: Mapping[str, str] = field(default_factory=dict)
    default_template: str = "chat"
    control_tokens: tuple[str, ...] = ()  # must exist, and stay text when a user types them
    # `plain` reads tokenizer.json as it is, for a tokenizer class that transformers lacks.
    tokenizer: Literal["auto", "plain"] | RankFile = "auto"
    generation_defaults: Json = field(default_factory=dict)
    end_tokens: tuple[str, ...] = ()  # end an answer, whatever the generation config says
    video_template: str | None = None  # replaces the default template where there is a video
    reasoning: tuple[str, str] | None = None  # the tags around it


@dataclass(frozen=True)
class TokenRows:
    """A tensor whose rows are some control tokens' embeddings, in place of the table's."""

    tensor: str
    tokens: tuple[str, ...]


@dataclass(frozen=True)
class ModelDefinition:
    family: str
    tower: list[Step]
    decoder: list[Step]
    media: MediaSpecs
    text: TextDefinition
    positions: Positions
    max_context: int
    unused_tensors: frozenset[str]  # tensors that a checkpoint may hold but no step reads
    media_decoder: list[Step] = field(default_factory=list)
    queries: Queries | None = None
    same_modules: tuple[tuple[str, ...], ...] = ()  # equivalent module names in a LoRA adapter
    token_rows: TokenRows | None = None
    drafter: list[Step] = field(default_factory=list)

    @property
    def components(self) -> dict[str, list[Step]]:
        steps = {"tower": self.tower, "decoder": self.decoder, "media_decoder": self.media_decoder}
        steps["drafter"] = self.drafter
        return {name: each for name, each in steps.items() if each}


def given(fields: Json) -> dict[str, Any]:
    """Drop null fields, which checkpoints write for settings that are at their defaults."""
    return {key: value for key, value in fields.items() if value is not None}


def either(default: object, *names: str) -> Any:
    """A config's field that has several names."""
    return Field(default, validation_alias=AliasChoices(*names))


def parse(schema: type[Config], fields: Json, file: str) -> Config:
    try:
        return schema.model_validate(given(fields))
    except ValidationError as error:
        raise unsupported(file, first_problem(error)) from error


def unsupported(file: str, problem: str) -> MMExportError:
    return MMExportError(
        f"{file} is not supported: {problem}; correct it in a local copy, or use another release"
    )


def rotary_frequencies(theta: float, dims: int) -> tuple[float, ...]:
    """RoPE's inverse frequencies, in fp32 and the source's order of operations, to be bit-exact."""
    return tuple((1.0 / theta ** (torch.arange(0, dims, 2).float() / dims)).tolist())


class ImageProcessorConfig(BaseModel):
    """The settings that all image processors share, with CLIP's defaults."""

    do_resize: Literal[True] = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: float = 1 / 255
    resample: int = Field(Resampling.BICUBIC, ge=0, le=5)
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)

    @property
    def pixels(self) -> Pixels:
        return Pixels(
            resample=self.resample,
            rescale=self.rescale_factor if self.do_rescale else 1,
            mean=self.image_mean if self.do_normalize else (0, 0, 0),
            std=self.image_std if self.do_normalize else (1, 1, 1),
        )
