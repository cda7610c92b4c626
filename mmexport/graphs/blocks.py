"""Blocks, steps and their weights. A component is a list of steps, wired by tensor name.

Identical layers share one block, which is traced once however deep the model is.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from torch import Tensor, nn

from mmexport.graphs.layers import ExpertStack, Linear, Table
from mmexport.runtime.bundle.components import Port
from mmexport.runtime.enums import Precision

# Gives a tensor's values in its parameter's order, in pieces.
Conversion = Callable[[Tensor], Iterable[Tensor]]


def _in_order(tensor: Tensor) -> Iterable[Tensor]:
    return [tensor]


@dataclass(frozen=True)
class Converted:
    """A checkpoint tensor whose shape is not its parameter's."""

    name: str
    shape: tuple[int, ...]  # as stored
    convert: Conversion = _in_order


# Maps a block's module names to the checkpoint's, or to several if they are fused. A key may name
# a parameter instead, and then maps to whole tensor names.
Names = Mapping[str, str | tuple[str | None, ...] | Converted]


@dataclass(frozen=True)
class TensorSpec:
    """The shape and dtype of a block's input or output. The default dtype is the bundle's."""

    shape: tuple[int | str, ...]
    dtype: str | None = None
    updates: str | None = None
    is_state: bool = False


class Widths(NamedTuple):
    """The sizes of one transformer layer, as the manifest's `Dimensions` defines them."""

    rows: int | str
    width: int
    widest: int
    heads: int
    head_dim: int


class Block(nn.Module):
    """A module traced as a unit. `forward` takes `inputs` and returns `outputs`, in order."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    example_sizes: Mapping[str, int] = {}  # for axes that cannot be traced at just any size
    widths: Widths | None = None  # set only on transformer layers


@dataclass(frozen=True)
class Weight:
    """A parameter made of checkpoint tensors, joined along their first axis."""

    sources: tuple[str | None, ...]  # None stands for zeros
    shapes: tuple[tuple[int, ...], ...]  # one per source; convolution kernels are flattened
    shape: tuple[int, ...]
    layout: Literal["joined", "transposed", "paired"] = "joined"
    convert: Conversion | None = None  # if set, it makes the layout, and `shapes` are exact

    @property
    def name(self) -> str:
        names = [source for source in self.sources if source]
        return "+".join(names if len(names) <= 3 else [names[0], "...", names[-1]])


@dataclass(frozen=True)
class Step:
    """One use of a block in a component, with the checkpoint's names for its weights."""

    name: str
    block: Block
    names: Names
    prefix: str = ""  # put before every checkpoint name
    own_ports: Mapping[str, str] = field(default_factory=dict)  # renames, such as a layer's cache

    def port_name(self, name: str) -> str:
        return self.own_ports.get(name, name)

    def value_name(self, name: str) -> str:
        """An output's unique name at the end of a stage, since later steps reuse `name`."""
        return f"{self.name}.{self.port_name(name)}"

    def ports(self, specs: Mapping[str, TensorSpec], precision: Precision) -> list[Port]:
        return [
            Port(
                name=self.port_name(name),
                dtype=spec.dtype or precision.dtype,
                shape=spec.shape,
                updates=spec.updates and self.port_name(spec.updates),
                is_state=spec.is_state,
            )
            for name, spec in specs.items()
        ]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """The source of each of the block's parameters in the checkpoint, by parameter name."""
        parameters = self.block.named_parameters()
        return {name: self._weight(name, tuple(each.shape)) for name, each in parameters}

    @property
    def matrices(self) -> dict[str, Weight]:
        """The linear layers' weights, without the small gates that are multiplied in fp32."""
        gates = "gates.weight", "shared_gate.weight"
        weights = self.weights.items()
        return {n: w for n, w in weights if w.layout == "transposed" and not n.endswith(gates)}

    def _weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        path, _, kind = name.rpartition(".")
        stored, suffix = (
            (self.names[name], "") if name in self.names else (self.names[path], f".{kind}")
        )
        if isinstance(stored, Converted):
            source = f"{self.prefix}{stored.name}{suffix}"
            return Weight((source,), (stored.shape,), shape, convert=stored.convert)
        parts = (stored,) if isinstance(stored, str) else stored
        sources = tuple(part and f"{self.prefix}{part}{suffix}" for part in parts)
        module = self.block.get_submodule(path)
        if isinstance(module, Linear):
            rows = module.outputs if len(sources) > 1 else (sum(module.outputs),)
            shapes = tuple((count, *shape[:-1]) for count in rows)
            return Weight(sources, shapes, shape, "transposed" if kind == "weight" else "joined")
        if isinstance(module, ExpertStack):
            shapes = (module.source_shape,) * len(sources)
            return Weight(sources, shapes, shape, "paired" if module.paired else "joined")
        if isinstance(module, Table) and module.parts:
            return Weight(sources, tuple((rows, shape[1]) for rows in module.parts), shape)
        return Weight(sources, (shape,), shape)


def weights_of(steps: Sequence[Step]) -> list[Weight]:
    return [weight for step in steps for weight in step.weights.values()]


def by_layer(steps: Sequence[Step]) -> list[list[Step]]:
    """Group steps by layer. Other steps join the preceding layer, or else the first layer."""
    starts = [index for index, step in enumerate(steps) if step.block.widths][1:]
    return [list(steps[a:b]) for a, b in zip([0, *starts], [*starts, len(steps)], strict=True)]


def outer_ports(
    steps: Sequence[Step], precision: Precision
) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """The inputs that no earlier step produces, and the last step's outputs plus the caches."""
    inputs: dict[str, Port] = {}
    outputs: list[Port] = []
    made: set[str] = set()
    for step in steps:
        for port in step.ports(step.block.inputs, precision):
            if port.name not in made:
                inputs.setdefault(port.name, port)
        for port in step.ports(step.block.outputs, precision):
            made.add(port.name)
            if port.updates or step is steps[-1]:
                outputs.append(port)
    return tuple(inputs.values()), tuple(outputs)
