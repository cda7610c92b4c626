"""The KV cache and any states: a slot for each sequence, allocated once and updated in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmexport.runtime.backends.base import LoadedStage, Offset, Tensor
from mmexport.runtime.bundle.components import Range
from mmexport.runtime.bundle.contract import CACHE_ROWS
from mmexport.runtime.runners.states import States


class _StageCache:
    """The KV cache of one stage's layers, in that stage's memory."""

    def __init__(self, loaded: LoadedStage, slots: int, context: int) -> None:
        self._memory = memory = loaded.backend.memory
        self._ports = ports = loaded.stage.cache_ports
        shape = ports[0].shape_at({"batch": slots, "context": context})
        _, self._heads, _, self._dim = shape
        self._whole = memory.allocate((len(ports), *shape), loaded.backend.dtype_of(ports[0]))
        # In this view a slot's span of tokens is a box, so one copy serves every layer and head.
        self._planes = self._whole.front((len(ports), slots * self._heads, context * self._dim))
        self.row_bytes = self._whole.nbytes // (slots * context)
        self.row_numbers = None
        if CACHE_ROWS in loaded.stage.ports:
            self.row_numbers = memory.allocate((context,), np.int32)
            self.row_numbers.fill(np.arange(context))

    def tensors(self, first: int, count: int, window: int) -> dict[str, Tensor]:
        layers = enumerate(self._ports)
        tensors = {port.name: self._whole[index].rows(first, count) for index, port in layers}
        if self.row_numbers is not None:
            tensors[CACHE_ROWS] = self.row_numbers.rows(0, window)
        return tensors

    def append(self, new_rows: Tensor, first: int, lengths: Sequence[int]) -> None:
        planes, batch, heads, rows, dim = new_rows.shape
        source = new_rows.front((planes, batch * heads, rows * dim))
        for index, length in enumerate(lengths):
            destination = self.offset(first + index, length)
            self._memory.copy_box(destination, Offset(source, index * heads, 0), heads, rows * dim)

    def fill(self, slot: int, row: int, source: Offset, length: int) -> None:
        self._memory.copy_box(self.offset(slot, row), source, self._heads, length * self._dim)

    def wipe(self, slot: int) -> None:
        for index in range(len(self._ports)):
            self._memory.zero(self._whole[index][slot])

    def offset(self, slot: int, row: int) -> Offset:
        return Offset(self._planes, slot * self._heads, row * self._dim)


@dataclass(frozen=True)
class Slots:
    """Consecutive KV cache slots, as one run sees them. `stage` is a stage's index."""

    _stages: Mapping[int, _StageCache]
    _states: States
    _first: int
    _count: int
    _window: int

    def tensors(self, stage: int) -> dict[str, Tensor]:
        """A stage's KV cache and states, by port name."""
        tensors = self._states.tensors(stage, self._count)
        if cache := self._stages.get(stage):
            tensors |= cache.tensors(self._first, self._count, self._window)
        return tensors

    def append(self, stage: int, new_rows: Tensor, lengths: Sequence[int]) -> None:
        """Write [layer x 2, slot, head, token, dim] keys and values at each slot's length."""
        self._stages[stage].append(new_rows, self._first, lengths)


class KVCache:
    def __init__(self, stages: Sequence[LoadedStage], slots: int, windows: Range) -> None:
        """Allocate `slots` slots, each as long as the largest attention window in `windows`."""
        self._loaded, self._count = stages, slots
        self._stages = {
            index: _StageCache(loaded, slots, windows.max)
            for index, loaded in enumerate(stages)
            if loaded.stage.cache_ports
        }
        self.row_bytes = sum(stage.row_bytes for stage in self._stages.values())
        first = stages[min(self._stages)].stage
        self._least = windows.min if CACHE_ROWS in first.ports else windows.max
        self._most = windows.max
        self._is_updated_in_place = any(port.is_cache for port in first.outputs)

    @cached_property
    def states(self) -> States:
        """Those of the sequences that are decoding, by slot."""
        return States(self._loaded, self._count)

    @cached_property
    def saved_states(self) -> States:
        """Those from before a pass with drafts, to go back to if one is rejected."""
        return States(self._loaded, self._count)

    @cached_property
    def prefill_states(self) -> States:
        """Those of the one being prefilled. In its slot, a decode's padding would change them."""
        return States(self._loaded, 1)

    def window(self, past: int, new: int = 1) -> int:
        """How many cached positions a run reads when it adds `new` tokens to `past` tokens.

        Powers of two keep the number of shapes small.
        """
        length = past + new if self._is_updated_in_place else past
        return min(max(1 << (length - 1).bit_length(), self._least), self._most)

    def lengths(self) -> list[int]:
        """For each window size, the longest sequence that decodes with that window."""
        return list({self.window(past): past for past in range(self._most)}.values())

    def decoding(self, count: int, past: int, new: int = 1) -> Slots:
        """The first `count` slots, the longest of which holds `past` tokens."""
        return Slots(self._stages, self.states, 0, count, self.window(past, new))

    def prefilling(self, slot: int, past: int, new: int) -> Slots:
        return Slots(self._stages, self.prefill_states, slot, 1, self.window(past, new))

    def like(self, slots: int, rows: int) -> "KVCache":
        """A new cache on the same devices, with `slots` slots of `rows` tokens."""
        return KVCache(self._loaded, slots, Range(min=rows, opt=rows, max=rows))

    def fill(self, slot: int, row: int, source: "CacheLocation", length: int) -> None:
        """Copy `length` tokens' keys and values from `source` into `slot`, at position `row`."""
        for index, ours in self._stages.items():
            ours.fill(
                slot, row, source.cache._stages[index].offset(source.slot, source.row), length
            )

    def wipe(self, slot: int) -> None:
        """Zero a slot. Stale entries are masked, but a masked NaN still leaks into attention."""
        for stage in self._stages.values():
            stage.wipe(slot)
        self.states.zero(slot)


class CacheLocation(NamedTuple):
    cache: KVCache
    slot: int
    row: int = 0
