"""The schema of `manifest.json`. All that differs between families is data in here."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PositiveInt

from mmexport.runtime.choices import Precision, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.specs import Kind, MediaSpecs
from mmexport.runtime.positions import Positions
from mmexport.runtime.record import Record

FORMAT_VERSION = 1

# A bare name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Port(Record):
    """A graph input or output. A string in `shape` names an axis of the profiles."""

    name: str
    dtype: Literal["float32", "float16", "bfloat16", "int32", "bool"]
    shape: tuple[int | str, ...]
    updates: str | None = None  # the input whose memory this output overwrites

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)


class Range(Record):
    min: PositiveInt
    opt: PositiveInt
    max: PositiveInt


Profile = dict[str, Range]


def largest_sizes(profile: Profile) -> dict[str, int]:
    return {axis: bounds.max for axis, bounds in profile.items()}


class Engine(Record):
    file: FileName
    builder_version: str
    fused_attention: bool
    weights_bytes: int
    activation_bytes: dict[str, int]  # by profile


class Artifacts(Record):
    """What one target runs for one stage."""

    graph: FileName
    engine: Engine | None = None


class Stage(Record):
    """One graph. Its outputs feed the inputs of the same name in later stages."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    portable_graph: FileName
    probe: FileName
    rounding_error: float = 0  # how far torch strays on the probe, computing in 16 bits
    targets: dict[Target, Artifacts] = Field(default_factory=dict)

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs


class Component(Record):
    name: str
    weights: FileName
    profiles: dict[str, Profile]  # in the order of the engine's optimisation profiles
    stages: tuple[Stage, ...]

    @property
    def ports(self) -> dict[str, Port]:
        return {port.name: port for stage in self.stages for port in stage.ports}

    @property
    def cache_ports(self) -> list[Port]:
        """The inputs that are updated in place."""
        ports = self.ports
        return [ports[port.updates] for port in ports.values() if port.updates]


class PromptSpec(Record):
    templates: dict[str, str] = Field(min_length=1)  # by name; the first is the default
    variables: dict[str, str]  # bos_token and the like
    takes_strings: bool  # whether a template can render content that is not a list of parts
    placeholders: dict[Kind, str]


class Queries(Record):
    """Blocks of learned rows that end every prompt of a model that gives states, not text."""

    counts: tuple[PositiveInt, ...] = Field(min_length=1)
    opener: str
    closer: str


class Sampling(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    max_new_tokens: PositiveInt
    temperature: float = Field(ge=0)  # 0 is greedy
    top_k: int = Field(ge=0)  # 0 keeps every token
    top_p: float = Field(gt=0, le=1)
    repetition_penalty: float = Field(gt=0)
    end_token_ids: tuple[int, ...]
    seed: int | None = Field(default=None, ge=0)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()


class Limits(Record):
    max_context: PositiveInt
    max_batch: PositiveInt
    max_image_tokens: PositiveInt | None  # none without images


class Source(Record):
    model: str  # a folder or a hub id
    revision: str | None = None
    lora: str | None = None  # the adapter that was merged in


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    mmexport_version: str
    source: Source
    family: str
    precision: Precision
    limits: Limits
    media: MediaSpecs
    prompt: PromptSpec
    positions: Positions
    sampling: Sampling
    tower: Component
    decoder: Component
    media_decoder: Component | None = None  # other weights for media rows, over the same cache
    queries: Queries | None = None
    # Of weights and engines, which a copy may cut short.
    file_sizes: dict[FileName, int] = Field(default_factory=dict)

    @property
    def writes_text(self) -> bool:
        return self.queries is None

    @property
    def decoders(self) -> tuple[Component, ...]:
        return (self.decoder, self.media_decoder) if self.media_decoder else (self.decoder,)

    @property
    def components(self) -> tuple[Component, ...]:
        return self.tower, *self.decoders

    @property
    def targets(self) -> list[Target]:
        """Fastest first."""
        return [target for target in Target if target in self.decoder.stages[0].targets]

    @property
    def stages(self) -> list[tuple[Component, Stage]]:
        return [(component, stage) for component in self.components for stage in component.stages]

    def require_text(self) -> None:
        if not self.writes_text:
            raise MMExportError("this model gives hidden states and writes no text: use encode")

    def lacks_engines(self, target: Target) -> bool:
        return target.has_engines and not all(s.targets[target].engine for _, s in self.stages)

    def with_stage(self, stage: Stage, **changes: object) -> "Manifest":
        """A copy in which some of one stage's fields are changed."""
        component = next(owner for owner, each in self.stages if each.name == stage.name)
        stages = tuple(
            each.model_copy(update=changes) if each.name == stage.name else each
            for each in component.stages
        )
        return self.model_copy(
            update={component.name: component.model_copy(update={"stages": stages})}
        )
