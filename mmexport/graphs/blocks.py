"""A component is a list of steps, wired together by the names of their tensors.

Identical layers share one block, so that it is traced once however deep the model is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from mmexport.graphs.layers import Linear
from mmexport.runtime.choices import Precision
from mmexport.runtime.manifest import Port


@dataclass(frozen=True)
class Signal:
    """The type of a tensor between blocks. With no dtype, it has the bundle's."""

    shape: tuple[int | str, ...]
    dtype: str | None = None
    updates: str | None = None


class Block(nn.Module):
    """`forward` takes `inputs` in order, and returns a tuple of `outputs` in order."""

    inputs: dict[str, Signal]
    outputs: dict[str, Signal]


@dataclass(frozen=True)
class Weight:
    """A parameter made of checkpoint tensors, joined along their first axis."""

    sources: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # of each source, with a convolution's kernel flattened
    transposed: bool

    @property
    def name(self) -> str:
        return "+".join(self.sources)


# A block's module path to the checkpoint's, or to several where projections are fused.
Names = Mapping[str, str | tuple[str, ...]]


@dataclass(frozen=True)
class Step:
    name: str
    block: Block
    names: Names
    prefix: str = ""  # of every checkpoint name
    own_ports: Mapping[str, str] = field(default_factory=dict)  # renames, such as a layer's cache

    def port_name(self, name: str) -> str:
        return self.own_ports.get(name, name)

    def ports(self, signals: Mapping[str, Signal], precision: Precision) -> list[Port]:
        return [
            Port(
                name=self.port_name(name),
                dtype=signal.dtype or precision.dtype,
                shape=signal.shape,
                updates=signal.updates and self.port_name(signal.updates),
            )
            for name, signal in signals.items()
        ]

    @property
    def weights(self) -> dict[str, Weight]:
        """By the block's parameter names."""
        weights = {}
        for name, parameter in self.block.named_parameters():
            path, _, kind = name.rpartition(".")
            module, stored = self.block.get_submodule(path), self.names[path]
            modules = (stored,) if isinstance(stored, str) else stored
            sources = tuple(f"{self.prefix}{source}.{kind}" for source in modules)
            if isinstance(module, Linear):
                rows = module.outputs if len(sources) > 1 else (sum(module.outputs),)
                shapes = tuple((count, *parameter.shape[:-1]) for count in rows)
                weights[name] = Weight(sources, shapes, transposed=kind == "weight")
            else:
                weights[name] = Weight(sources, (tuple(parameter.shape),), transposed=False)
        return weights


def outer_ports(
    steps: Sequence[Step], precision: Precision
) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Inputs are what no earlier step makes. Outputs are the last step's, and the caches."""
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
