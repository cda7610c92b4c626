"""Runs a component's stages in order, over buffers that are allocated once."""

import math
from collections.abc import Mapping

from numpy.typing import ArrayLike

from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.backends.memory import Array, Tensor
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.manifest import Component, Port, largest_sizes


def largest_shape(component: Component, port: Port) -> tuple[int, ...]:
    shapes = (port.shape_at(largest_sizes(profile)) for profile in component.profiles.values())
    return max(shapes, key=math.prod)


def axis_sizes(ports: Mapping[str, Port], arrays: Mapping[str, Array]) -> dict[str, int]:
    return {
        axis: size
        for name, array in arrays.items()
        for axis, size in zip(ports[name].shape, array.shape, strict=True)
        if isinstance(axis, str)
    }


class Runner:
    def __init__(self, backend: Backend, bundle: Bundle, component: Component) -> None:
        self.backend = backend
        self.memory = backend.memory
        self.component = component
        self.ports = component.ports
        self.programs = {
            stage.name: backend.load(bundle, component, stage) for stage in component.stages
        }
        self._buffers: dict[str, Tensor] = {}
        self._bound: dict[str, dict[str, Tensor]] = {}
        self._last_profile = next(iter(component.profiles))

    def bind(self, profile: str, sizes: Mapping[str, int], given: Mapping[str, Tensor]) -> None:
        """Bind every port: to its tensor in `given`, or else to a buffer of this runner's."""
        tensors = dict(given)
        for name, port in self.ports.items():
            if port.updates:
                tensors[name] = tensors[port.updates]
            elif name not in tensors:
                tensors[name] = self._buffer(port).front(port.shape_at(sizes))
        self._bound[profile] = tensors
        for program in self.programs.values():
            program.bind(profile, tensors)

    def run(self, profile: str, inputs: Mapping[str, ArrayLike]) -> Mapping[str, Tensor]:
        """Returns every bound tensor by name. The next run overwrites them."""
        tensors = self._bound[profile]
        self._last_profile = profile
        for name, values in inputs.items():
            self.memory.write(tensors[name], values)
        for program in self.programs.values():
            program.run(profile)
        return tensors

    def last_inputs(self) -> dict[str, Array]:
        """What the first stage was last given. The cache holds that run's rows already."""
        tensors = self._bound[self._last_profile]
        names = [port.name for port in self.component.stages[0].inputs]
        return dict(zip(names, self.memory.read(*(tensors[name] for name in names)), strict=True))

    def _buffer(self, port: Port) -> Tensor:
        if port.name not in self._buffers:
            shape = largest_shape(self.component, port)
            self._buffers[port.name] = self.memory.allocate(shape, self.backend.dtype_of(port))
        return self._buffers[port.name]
