"""Runs one component: loads its stages, binds tensors to them and runs them in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from mmexport.runtime.backends.base import Backend, ExecutionContext, LoadedStage, Memory, Tensor
from mmexport.runtime.bundle.components import Component, Port, Stage, largest_shape, use_of
from mmexport.runtime.bundle.contract import FORM, FORM_SIZES, NEW_ROWS, NEW_STATE
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.runners.kv_cache import KVCache, Slots
from mmexport.runtime.utils import Array

Buffers = Callable[[Backend, Port], Tensor]


@dataclass
class DeviceSegment:
    """Consecutive stages on one device."""

    backend: Backend
    contexts: list[ExecutionContext] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    arrivals: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # (destination, source)

    def receive(self) -> None:
        """Copy in the tensors that come from other devices."""
        for ours, theirs in self.arrivals:
            ours.fill(theirs)

    def run(self) -> None:
        for context in self.contexts:
            context.run()


class Binding:
    """A component's stages in one profile, with a tensor bound to every port."""

    def __init__(self, runner: "ComponentRunner", profile: str, captured: bool = False) -> None:
        self._stages = stages = runner.stages
        self._buffers, self._first_stage = runner.buffers, runner.first_stage
        self._form = {FORM: FORM_SIZES.get(use_of(profile), 1)}
        self._contexts = [loaded.session.open(profile, captured) for loaded in stages]

    def bind(
        self, sizes: Mapping[str, int], given: Mapping[str, Tensor], slots: Slots | None = None
    ) -> None:
        """Bind every port to its tensor in `given` or `slots`, or else to a shared buffer."""
        self.tensors = dict(given)  # each on the first device that uses it
        self.segments: list[DeviceSegment] = []
        self._slots = slots
        self._new_rows: list[tuple[int, Tensor]] = []
        self._new_states: list[tuple[Tensor, Tensor]] = []  # (old, new)
        sizes = {**sizes, **self._form}
        for index, loaded in enumerate(self._stages):
            if not self.segments or self.segments[-1].backend is not loaded.backend:
                self.segments.append(DeviceSegment(loaded.backend))
            segment = self.segments[-1]
            segment.tensors |= slots.tensors(self._first_stage + index) if slots else {}
            for port in loaded.stage.inputs + loaded.stage.outputs:
                if port.name not in segment.tensors:
                    segment.tensors[port.name] = self._place(segment, port, sizes)
                self.tensors.setdefault(port.name, segment.tensors[port.name])
                if port.name.startswith(NEW_ROWS):
                    self._new_rows.append((index, segment.tensors[port.name]))
                elif port.name.startswith(NEW_STATE):
                    old = segment.tensors[port.name.removeprefix(NEW_STATE)]
                    self._new_states.append((old, segment.tensors[port.name]))
            self._contexts[index].bind(segment.tensors)
            segment.contexts.append(self._contexts[index])

    def run(self, inputs: Mapping[str, Array | Tensor | ArrayLike]) -> Mapping[str, Tensor]:
        """Run all stages, and return every bound tensor by name. The next run overwrites them."""
        for name, values in inputs.items():
            self.tensors[name].fill(values)
        for segment in self.segments:
            segment.receive()
            segment.run()
        if self._slots:
            self.update_slots(inputs["past_lengths"])  # type: ignore[arg-type]
        return self.tensors

    def update_slots(self, past_lengths: Array) -> None:
        """Store the new keys, values and states, for stages that cannot write them in place."""
        for old, new in self._new_states:
            old.fill(new)
        for index, new_rows in self._new_rows:
            assert self._slots is not None
            self._slots.append(self._first_stage + index, new_rows, past_lengths.tolist())

    def inputs_of(self, index: int) -> dict[str, Array]:
        """Host copies of a stage's last inputs. Caches and states already include that run."""
        names = [port.name for port in self._stages[index].stage.inputs]
        return {name: self.tensors[name].read() for name in names}

    def _place(self, segment: DeviceSegment, port: Port, sizes: Mapping[str, int]) -> Tensor:
        if port.updates:
            return segment.tensors[port.updates]
        known = self.tensors.get(port.name)
        if known is not None and known.memory is segment.backend.memory:
            return known
        buffer = self._buffers(segment.backend, port)
        tensor = buffer.front(known.shape if known else port.shape_at(sizes))
        if known is not None:
            segment.arrivals.append((tensor, known))
        return tensor


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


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


def _load(bundle: Bundle, component: Component, stage: Stage, backend: Backend) -> LoadedStage:
    with bundle.loading([component.weights, *stage.files]):
        return LoadedStage(stage, backend, backend.load(bundle, component, stage))


class ComponentRunner:
    def __init__(
        self,
        bundle: Bundle,
        component: Component,
        backends: Sequence[Backend],
        first_stage: int = 0,
    ) -> None:
        """Load the stages. `backends` has one backend per stage, or one for all.

        `first_stage` counts another component's stages that come before these in the KV cache.
        """
        self.component, self.first_stage = component, first_stage
        self.ports = component.ports
        stages = backends[0].stages_of(component)
        each = [*backends] * len(stages) if len(backends) == 1 else backends
        self.stages = [
            _load(bundle, component, stage, backend)
            for stage, backend in zip(stages, each, strict=True)
        ]
        self.profiles = component.profiles_of(stages[0])
        self.last_memory = each[-1].memory
        self.buffers: Buffers = partial(_buffer, component, {})
        self._shared: dict[str, Binding] = {}

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the activations."""
        return self.stages[0].backend.dtype_of(self.ports["media_rows"])

    def profiles_for(self, use: str) -> list[str]:
        return [name for name in self.profiles if use_of(name) == use]

    def profile_for(self, use: str, **sizes: int) -> str:
        """The narrowest profile of `use` that fits `sizes`. Narrower profiles come later."""
        first, *others = self.profiles_for(use)
        for name in reversed(others):
            bounds = self.profiles[name]
            if all(bounds[axis].min <= size <= bounds[axis].max for axis, size in sizes.items()):
                return name
        return first

    def open_shared(self, use: str) -> None:
        """Create the shared bindings for `use` now, so that no request waits for them."""
        for name in self.profiles_for(use):
            self.binding(name)

    def binding(self, profile: str) -> Binding:
        """A profile's shared binding, for runs whose tensors change from one to the next."""
        if profile not in self._shared:
            self._shared[profile] = Binding(self, profile)
        return self._shared[profile]

    def binding_to_capture(self, profile: str) -> Binding:
        return Binding(self, profile, captured=True)

    def new_cache(self, slots: int, drafter: "ComponentRunner | None" = None) -> KVCache:
        """A drafter's layers follow these, so that its keys and values move with them."""
        windows = next(iter(self.component.profiles.values()))["window"]
        return KVCache([*self.stages, *(drafter.stages if drafter else ())], slots, windows)
