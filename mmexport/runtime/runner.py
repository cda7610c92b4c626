"""A loaded component: its stages, and buffers for them that are allocated once."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from mmexport.runtime.backends.interface import Backend, LoadedStage
from mmexport.runtime.backends.memory import Memory, Tensor
from mmexport.runtime.binding import Binding
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.cache import KVCache
from mmexport.runtime.components import Component, Port, largest_sizes, use_of


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


def largest_shape(component: Component, port: Port) -> tuple[int, ...]:
    shapes = (port.shape_at(largest_sizes(profile)) for profile in component.profiles.values())
    return max(shapes, key=math.prod)


def axis_sizes(ports: Mapping[str, Port], arrays: Mapping[str, Shaped]) -> dict[str, int]:
    return {
        axis: size
        for name, array in arrays.items()
        for axis, size in zip(ports[name].shape, array.shape, strict=True)
        if isinstance(axis, str)
    }


def _buffer(
    component: Component, buffers: dict[tuple[Memory, str], Tensor], backend: Backend, port: Port
) -> Tensor:
    key = backend.memory, port.name
    if key not in buffers:
        shape = largest_shape(component, port)
        buffers[key] = backend.memory.allocate(shape, backend.dtype_of(port))
    return buffers[key]


class Runner:
    def __init__(self, bundle: Bundle, component: Component, backends: Sequence[Backend]) -> None:
        """`backends` has one for each stage, or one for all of them."""
        self.component = component
        self.ports = component.ports
        stages = backends[0].stages_of(component)
        each = [*backends] * len(stages) if len(backends) == 1 else backends
        self.stages = [
            LoadedStage(stage, backend, backend.load(bundle, component, stage))
            for stage, backend in zip(stages, each, strict=True)
        ]
        self.profiles = component.profiles_of(stages[0])
        self.last_memory = each[-1].memory
        self._buffers = partial(_buffer, component, {})
        self._shared: dict[str, Binding] = {}

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the activations."""
        return self.stages[0].backend.dtype_of(self.ports["media_rows"])

    def profiles_for(self, use: str) -> list[str]:
        return [name for name in self.profiles if use_of(name) == use]

    def profile_for(self, use: str, **sizes: int) -> str:
        """The last that fits, which is the narrowest."""
        first, *others = self.profiles_for(use)
        for name in reversed(others):
            bounds = self.profiles[name]
            if all(bounds[axis].min <= size <= bounds[axis].max for axis, size in sizes.items()):
                return name
        return first

    def open_shared(self, use: str) -> None:
        """Now, and not when a request first needs it."""
        for name in self.profiles_for(use):
            self.binding(name)

    def binding(self, profile: str) -> Binding:
        """The profile's one binding for tensors that change from run to run."""
        if profile not in self._shared:
            self._shared[profile] = Binding(self.stages, profile, self._buffers)
        return self._shared[profile]

    def binding_to_capture(self, profile: str) -> Binding:
        return Binding(self.stages, profile, self._buffers, captured=True)

    def new_cache(self, slots: int) -> KVCache:
        windows = next(iter(self.component.profiles.values()))["window"]
        return KVCache(self.stages, slots, windows)
