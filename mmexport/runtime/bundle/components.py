"""The part of a manifest that describes graphs: components, stages, engines and quantisation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from mmexport.runtime.bundle.adapters import RANK_AXES
from mmexport.runtime.bundle.contract import BLOCK, Record, added_later
from mmexport.runtime.enums import Lowering, Scheme, Target

# The smallest divisor when activations are scaled per token: fp16's smallest normal number.
LEAST_ROW_PEAK = 2.0**-14
FP4_BLOCK = 16  # values that share an fp8 scale in NVFP4

# A bare name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Quantization(Record):
    """How one component was quantised, and the errors that were measured."""

    scheme: Scheme
    samples: int  # calibration samples; 0 means plain rounding
    parameters: int
    layer_bits: float  # bits per weight in the layers' matrices, scales included
    notes: tuple[str, ...] = ()
    worst: dict[str, float]  # the relative output error of the worst affected matmuls
    # torch's error on the probe from quantising the activations that the graph quantises.
    input_error: float = 0
    # The same when every quantised matmul's input is quantised, as ONNX Runtime's kernels do.
    kernel_error: float = 0
    # Inputs that share a scale in the matrices that have blocks: the fewest, if they differ.
    block: PositiveInt = added_later(BLOCK)
    # The checkpoint's format, if it was quantised already and its integers and scales were kept.
    imported: str | None = added_later(None)

    def __str__(self) -> str:
        method = f"calibrated on {self.samples} samples" if self.samples else "plain rounding"
        if self.imported:
            method = f"imported from {self.imported}"
        bits = f"{self.layer_bits:.2f} bits a weight in its layers"
        return "; ".join([f"{self.scheme}, {method}", bits, *self.notes])


class Quality(Record):
    """A quantised bundle compared with the unquantised model, under teacher forcing."""

    measured_on: str
    samples: int  # held out from calibration; 0 means that one synthetic sample was used
    rows_error: float | None = None  # the relative error of the tower's embeddings
    states_error: float | None = None
    tokens: int = 0
    top_1: float | None = None
    kl: float | None = None  # nats per token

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
    is_state: bool = added_later(False)  # a recurrent layer's, which every token changes

    @property
    def is_cache(self) -> bool:
        """Whether this is a part of the KV cache."""
        return "context" in self.shape

    @property
    def is_in_slot(self) -> bool:
        """Whether this is kept for a sequence from one run to the next."""
        return self.is_cache or self.is_state

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)


class Range(Record):
    """The sizes that one axis may take, as in a TensorRT optimisation profile."""

    min: PositiveInt
    opt: PositiveInt
    max: PositiveInt

    @classmethod
    def up_to(cls, least: int, usual: int, most: int) -> "Range":
        """A range that ends at `most`, with the other two sizes capped at it."""
        return cls(min=min(least, most), opt=min(usual, most), max=most)

    @classmethod
    def covering(cls, ranges: Sequence["Range"]) -> "Range":
        least, usual, most = zip(*((each.min, each.opt, each.max) for each in ranges), strict=True)
        return cls(min=min(least), opt=max(usual), max=max(most))


Profile = dict[str, Range]


def largest_sizes(profile: Profile) -> dict[str, int]:
    return {axis: bounds.max for axis, bounds in profile.items()}


def has_few_shapes(profile: Profile) -> bool:
    """Whether a profile is a tower's whose tiles or images all have one size."""
    axes = {axis for axis in profile if not axis.startswith(RANK_AXES)}  # fixed once loaded
    return axes == {"items"} or "bands" in profile


def use_of(profile: str) -> str:
    """The component profile that a stage profile is part of: "decode" for "decode/whole"."""
    return profile.partition("/")[0]


class Engine(Record):
    file: FileName
    key: str  # a digest of everything that the engine was built from
    digest: str  # of the file
    builder_version: str
    gpu: str  # the GPU model, or the compute capabilities, that it was built for
    fused_attention: bool | None  # None if the builder did not list its kernels
    weights_bytes: int
    activation_bytes: dict[str, int]  # by the component's profile


class Ported(Record):
    """A named graph with inputs and outputs: a component or a stage."""

    name: FileName  # its files are named after it
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @property
    def ports(self) -> dict[str, Port]:
        return {port.name: port for port in self.inputs + self.outputs}

    @property
    def cache_ports(self) -> list[Port]:
        return [port for port in self.inputs if port.is_cache]

    @property
    def state_ports(self) -> list[Port]:
        return [port for port in self.inputs if port.is_state]


class Stage(Ported):
    """Consecutive layers as one graph. Outputs feed later stages' inputs of the same name."""

    first_layer: int
    layer_count: PositiveInt
    graph: FileName
    # The same graph for a newer ONNX Runtime, which takes several tokens of several sequences.
    batch_graph: FileName | None = added_later(None)
    # The same graph for our own CPU kernels, where they can run.
    kernel_graph: FileName | None = added_later(None)
    # Whether that graph gives a token the same bits, whatever other tokens share its run.
    is_batch_invariant: bool = added_later(False)
    own_weights: FileName | None = None  # weights that this target needs in another encoding
    lowering: Lowering = Lowering.NATIVE
    engine: Engine | None = None
    # A GPU's decoder divides the component's profiles: "decode/whole" is a part of "decode".
    profiles: tuple[tuple[str, Profile], ...] = added_later(())

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.layer_count)

    @property
    def files(self) -> list[str]:
        """The stage's graphs, followed by its own weights and its engine if it has them."""
        engine = self.engine.file if self.engine else None
        graphs = self.graph, self.batch_graph, self.kernel_graph
        return [*filter(None, (*graphs, self.own_weights, engine))]


class Dimensions(Record):
    """A component's sizes: enough to plan stages and memory without reading a graph."""

    weights_bytes: int
    layer_bytes: tuple[int, ...]  # the first and last include the embedding, head and the like
    rows: int | str  # the sequence length inside the layers: a number, or an axis name
    width: int
    widest: int  # the most values that one token takes inside a layer
    heads: int
    head_dim: int

    def bytes_of(self, layers: range) -> int:
        """The weight bytes of these layers.

        A tied embedding table counts at both ends of the component, unless they are in one stage.
        """
        return min(sum(self.layer_bytes[layers.start : layers.stop]), self.weights_bytes)


class ExportInfo(Record):
    """Where a component's weights, portable graph and probe came from."""

    key: str = ""  # a digest of everything that those files were made from
    # Known before `Manifest.digests`. A later build uses them to reuse these files and engines.
    digests: dict[FileName, str] = Field(default_factory=dict)
    rounding_error: float = 0  # torch's error on the probe when it computes in 16 bits
    quantization: Quantization | None = None
    peaks: dict[str, float] = Field(default_factory=dict)  # calibration's peak activation by step
    score_peak: float = 0  # peak attention score; only primitive ops hold it in the bundle's dtype
    is_widened: bool = False  # whether steps whose peaks are near fp16's limit were rescaled


class Component(Ported):
    """A tower or a decoder, with its stages for each target. Ports are the portable graph's."""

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
        """Put the decode profile last, since tools that rewrite JSON may sort its keys."""
        return dict(sorted(profiles.items(), key=lambda each: each[0] == "decode"))

    @property
    def scheme(self) -> Scheme:
        return self.export.quantization.scheme if self.export.quantization else Scheme.NONE

    @property
    def is_imported(self) -> bool:
        """Whether its checkpoint was quantised already."""
        return bool(self.export.quantization and self.export.quantization.imported)

    @property
    def exported_files(self) -> list[str]:
        return [self.weights, self.portable_graph, self.probe]

    @property
    def built_targets(self) -> list[Target]:
        """The targets that this component was lowered for, fastest first."""
        return [target for target in Target if target in self.targets]

    def profiles_of(self, stage: Stage) -> dict[str, Profile]:
        """A stage's profiles, in the order of its engine's optimisation profiles."""
        return dict(stage.profiles) or self.profiles

    def lacks_engines(self, target: Target) -> bool:
        return target.has_engines and not all(stage.engine for stage in self.targets[target])


def largest_shape(component: Component, port: Port) -> tuple[int, ...]:
    shapes = (port.shape_at(largest_sizes(profile)) for profile in component.profiles.values())
    return max(shapes, key=math.prod)
