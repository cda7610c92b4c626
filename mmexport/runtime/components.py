"""The part of a manifest that describes graphs: components, their stages and their engines."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import (
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from mmexport.runtime.choices import Lowering, Scheme, Target
from mmexport.runtime.quality import Quantization
from mmexport.runtime.record import Record

# A bare name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]

# Ports of a stage that reads only the start of the cache: the numbers of the rows that it reads...
CACHE_ROWS = "cache_rows"
# ...and, if it cannot write there, the stem of the output that the runtime appends for it.
NEW_ROWS = "new_rows"


class Port(Record):
    """A graph input or output. A string in `shape` names an axis of the profiles."""

    name: str
    dtype: Literal["float32", "float16", "bfloat16", "int32", "bool"]
    shape: tuple[int | str, ...]
    updates: str | None = None  # the input whose memory this output overwrites

    @property
    def is_cache(self) -> bool:
        return "context" in self.shape

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)


class Range(Record):
    min: PositiveInt
    opt: PositiveInt
    max: PositiveInt


Profile = dict[str, Range]


def largest_sizes(profile: Profile) -> dict[str, int]:
    return {axis: bounds.max for axis, bounds in profile.items()}


def has_few_shapes(profile: Profile) -> bool:
    """As a tower has whose tiles, or images, are all of one size."""
    return profile.keys() == {"items"} or "bands" in profile


def use_of(profile: str) -> str:
    """The component's profile that a stage's is a part of."""
    return profile.partition("/")[0]


class Engine(Record):
    file: FileName
    key: str  # a digest of all that it was built from
    digest: str  # of the file
    builder_version: str
    gpu: str  # what it was built for
    fused_attention: bool | None  # None if the builder did not list its kernels
    weights_bytes: int
    activation_bytes: dict[str, int]  # by the component's profile


class Ported(Record):
    name: FileName  # its files are named after it
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def ports(self) -> dict[str, Port]:
        return {port.name: port for port in self.inputs + self.outputs}

    @property
    def cache_ports(self) -> list[Port]:
        return [port for port in self.inputs if port.is_cache]


class Stage(Ported):
    """Some layers, as one graph. Its outputs feed the inputs of the same name in later stages."""

    first_layer: int
    layer_count: PositiveInt
    graph: FileName
    own_weights: FileName | None = None  # those that this target needs in another encoding
    lowering: Lowering = Lowering.NATIVE
    engine: Engine | None = None
    # A GPU's decoder divides the component's profiles: "decode/whole" is a part of "decode".
    profiles: tuple[tuple[str, Profile], ...] = ()

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        """0.1 refuses a field that it does not know, as it must where it would misread a graph."""
        return {name: each for name, each in dump(self).items() if each or name != "profiles"}

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.layer_count)

    @property
    def files(self) -> list[str]:
        """The graph, and then the large ones."""
        return [
            *filter(None, (self.graph, self.own_weights, self.engine.file if self.engine else None))
        ]


class Dimensions(Record):
    """Enough to plan stages and memory without reading a graph."""

    weights_bytes: int
    layer_bytes: tuple[int, ...]  # the first and the last include the ends of the component
    rows: int | str  # of one item or sequence: a number, or an axis
    width: int
    widest: int  # values that one row takes inside a layer
    heads: int
    head_dim: int

    def bytes_of(self, layers: range) -> int:
        """A tied table counts at both ends, unless they are in one stage."""
        return min(sum(self.layer_bytes[layers.start : layers.stop]), self.weights_bytes)


class Export(Record):
    """Where a component's weights, portable graph and probe came from."""

    key: str = ""  # a digest of all that they were made from
    # Known before the manifest's own: a later build reuses these files, and engines, by them.
    digests: dict[FileName, str] = Field(default_factory=dict)
    rounding_error: float = 0  # how far torch strays on the probe, computing in 16 bits
    quantization: Quantization | None = None
    peaks: dict[str, float] = Field(default_factory=dict)  # of activations in calibration, by step
    score_peak: float = 0  # of attention, which only primitive ops keep in the bundle's dtype
    is_widened: bool = False  # for those that are too near the end of fp16's range


class Component(Ported):
    """Its own ports are those of the portable graph."""

    weights: FileName
    portable_graph: FileName
    probe: FileName
    dimensions: Dimensions
    profiles: dict[str, Profile]
    export: Export = Export()
    targets: dict[Target, tuple[Stage, ...]] = Field(default_factory=dict)

    @field_validator("profiles")
    @classmethod
    def _decode_last(cls, profiles: dict[str, Profile]) -> dict[str, Profile]:
        """Tools that rewrite JSON may sort its keys."""
        return dict(sorted(profiles.items(), key=lambda each: each[0] == "decode"))

    @property
    def scheme(self) -> Scheme:
        return self.export.quantization.scheme if self.export.quantization else Scheme.NONE

    @property
    def exported_files(self) -> list[str]:
        return [self.weights, self.portable_graph, self.probe]

    @property
    def built_targets(self) -> list[Target]:
        """Fastest first."""
        return [target for target in Target if target in self.targets]

    def profiles_of(self, stage: Stage) -> dict[str, Profile]:
        """In the order of its engine's optimisation profiles."""
        return dict(stage.profiles) or self.profiles

    def lacks_engines(self, target: Target) -> bool:
        return target.has_engines and not all(stage.engine for stage in self.targets[target])
