"""The part of a manifest that describes graphs: components, stages, engines and quantisation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import (
    Field,
    PositiveInt,
    field_validator,
)

from mmexport.runtime.bundle.contract import Record, added_later
from mmexport.runtime.enums import Lowering, Scheme, Target

LEAST_ROW_PEAK = 2.0**-14  # that a row of inputs is divided by: fp16's smallest at full precision

# A bare name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Quantization(Record):
    """One component's."""

    scheme: Scheme
    samples: int  # that it was calibrated on. With none, the rounding is plain.
    parameters: int
    layer_bits: float  # for each weight of the layers' matrices, scales included
    notes: tuple[str, ...] = ()
    worst: dict[str, float]  # the matmuls whose results move most, and by what share of their size
    # How far torch strays on the probe from rounding inputs: those that the graph rounds...
    input_error: float = 0
    # ...and all of them, as ONNX Runtime's integer kernels do.
    kernel_error: float = 0

    def __str__(self) -> str:
        method = f"calibrated on {self.samples} samples" if self.samples else "plain rounding"
        bits = f"{self.layer_bits:.2f} bits a weight in its layers"
        return "; ".join([f"{self.scheme}, {method}", bits, *self.notes])


class Quality(Record):
    """The bundle beside the unquantised model, which it is made to follow token by token."""

    measured_on: str
    samples: int  # held out from calibration. With none, a synthetic one stands in.
    rows_error: float | None = None  # of the tower's rows, relative to their size
    states_error: float | None = None
    tokens: int = 0
    top_1: float | None = None
    kl: float | None = None  # nats a token

    def of_tower(self) -> "Quality":
        return Quality(
            measured_on=self.measured_on, samples=self.samples, rows_error=self.rows_error
        )

    def lines(self) -> Iterator[str]:
        samples = f"{self.samples} held-out {'samples' if self.samples > 1 else 'sample'}"
        if not self.samples:
            samples = "one synthetic sample, which says little: give --calibration"
        yield f"quality against the unquantised model, on {self.measured_on}, over {samples}"
        if self.kl is not None:
            yield f"  top-1 agreement {self.top_1:.3f}, KL {self.kl:.4f}, in {self.tokens:,} tokens"
        for name, error in (("tower rows", self.rows_error), ("states", self.states_error)):
            if error is not None:
                yield f"  {name} differ by {error:.1%}"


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

    @classmethod
    def up_to(cls, least: int, usual: int, most: int) -> "Range":
        """Lowers the other two sizes to `most`, where they are above it."""
        return cls(min=min(least, most), opt=min(usual, most), max=most)

    @classmethod
    def covering(cls, ranges: Sequence["Range"]) -> "Range":
        least, usual, most = zip(*((each.min, each.opt, each.max) for each in ranges), strict=True)
        return cls(min=min(least), opt=max(usual), max=max(most))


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
    profiles: tuple[tuple[str, Profile], ...] = added_later(())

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


class ExportInfo(Record):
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
    export: ExportInfo = ExportInfo()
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


def largest_shape(component: Component, port: Port) -> tuple[int, ...]:
    shapes = (port.shape_at(largest_sizes(profile)) for profile in component.profiles.values())
    return max(shapes, key=math.prod)
