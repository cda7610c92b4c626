"""A decoder's runs after prefill. They have fixed addresses, so that a GPU can capture them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from mmexport.runtime.backends.base import Tensor, Work
from mmexport.runtime.bundle.contract import (
    DECODE,
    SCORED_ROWS,
    SCORED_SLOTS,
    SOURCE_STATES,
    TEXT_ROW,
    TOKEN_MASK,
    VERIFY,
)
from mmexport.runtime.bundle.preprocessing import RotaryAngles
from mmexport.runtime.runners.component import Binding, ComponentRunner, DeviceSegment
from mmexport.runtime.runners.kv_cache import KVCache, Slots
from mmexport.runtime.runners.prediction import Prediction, predictions_of
from mmexport.runtime.utils import Array

RESULTS = ("top_logits", "top_ids", "log_sum_exp", "finite")

Mirrored = list[tuple[Tensor, Array]]

_INPUTS = (
    *("token_ids", "merge_index", "angles", "past_lengths"),
    *(SCORED_ROWS, SCORED_SLOTS, TOKEN_MASK),
)


def every_row(batch: int, width: int) -> dict[str, Array]:
    """The inputs that have the head score every token of a run."""
    rows = np.arange(batch * width, dtype=np.int32)
    return {SCORED_ROWS: rows, SCORED_SLOTS: rows // width}


def last_rows(counts: Sequence[int], width: int) -> dict[str, Array]:
    """The inputs that have the head score the last of each sequence's first `counts` tokens."""
    slots = np.arange(len(counts), dtype=np.int32)
    return {SCORED_ROWS: slots * width + np.array(counts, np.int32) - 1, SCORED_SLOTS: slots}


def _queue(segment: DeviceSegment, uploads: Mirrored, downloads: Mirrored) -> None:
    memory = segment.backend.memory
    for tensor, mirror in uploads:
        memory.upload(tensor, mirror)
    segment.run()
    for tensor, mirror in downloads:
        memory.download(mirror, tensor)


def _captured(segment: DeviceSegment, work: Work) -> Work:
    """Capturing runs nothing, so no recurrent state takes a token twice."""
    if not all(each.is_capturable() for each in segment.contexts):
        return work
    segment.backend.memory.synchronize()
    return segment.backend.capture(work)


class DecodeStep:
    """A capturable run: fill the host arrays `inputs`, `run`, and read `results`."""

    def __init__(
        self,
        runner: ComponentRunner,
        profile: str,
        sizes: Mapping[str, int],
        slots: Slots,
        inputs: Iterable[str],
        given: Mapping[str, Tensor],
    ) -> None:
        self.binding = binding = runner.binding_to_capture(profile)
        binding.bind({**sizes, "media": 1}, given, slots)
        self._memory = runner.last_memory
        self.inputs, self.results = self._mirrors(inputs), self._mirrors(RESULTS)
        self._works: list[Work] = [
            partial(
                _queue, segment, self._on(segment, self.inputs), self._on(segment, self.results)
            )
            for segment in binding.segments
        ]
        self._launches: list[Work] | None = None

    def run(self) -> None:
        """The first run does the set-up that cannot be captured. Later ones are replayed."""
        for segment, launch in zip(
            self.binding.segments, self._launches or self._works, strict=True
        ):
            segment.receive()
            launch()
        self.binding.update_slots(self.inputs["past_lengths"])
        self._memory.synchronize()
        self._launches = self._launches or list(map(_captured, self.binding.segments, self._works))

    def _mirrors(self, names: Iterable[str]) -> dict[str, Array]:
        tensors = self.binding.tensors
        return {name: tensors[name].memory.mirror(tensors[name]) for name in names}

    def _on(self, segment: DeviceSegment, mirrors: Mapping[str, Array]) -> Mirrored:
        pairs = ((self.binding.tensors[name], mirror) for name, mirror in mirrors.items())
        return [
            (tensor, mirror) for tensor, mirror in pairs if tensor.memory is segment.backend.memory
        ]


class Rows(NamedTuple):
    """What a run adds to the first slots. Each slot's tokens are padded to `width`."""

    width: int
    token_ids: Sequence[Sequence[int]]
    lengths: list[int]  # of each slot so far
    positions: list[int]  # of each slot's first new token


class Steps:
    """One component's steps. Each shape is bound once, on its first use."""

    def __init__(
        self,
        runner: ComponentRunner,
        cache: KVCache,
        angles: RotaryAngles,
        penalties: Tensor,
    ) -> None:
        self._runner, self._cache, self._angles = runner, cache, angles
        self._penalties = penalties
        self._steps: dict[tuple[int, ...], DecodeStep] = {}

    def run(
        self, rows: Rows, scored: Sequence[int] = (), sources: Sequence[Tensor] = ()
    ) -> tuple[Binding, list[Prediction]]:
        """Score every token, or else each slot's `scored`-th. `sources` are a drafter's states."""
        width, batch = rows.width, len(rows.lengths)
        step = self._step(rows, batch if scored else batch * width)
        inputs, tensors = step.inputs, step.binding.tensors
        inputs["past_lengths"][:] = rows.lengths
        inputs["token_ids"][:] = [[*ids, *[ids[-1]] * (width - len(ids))] for ids in rows.token_ids]
        positions = [first + offset for first in rows.positions for offset in range(width)]
        inputs["angles"][:] = self._angles.of_text(positions).reshape(batch, width, -1)
        if TOKEN_MASK in inputs:
            inputs[TOKEN_MASK][:] = np.arange(width) < [[len(ids)] for ids in rows.token_ids]
        if scored:
            inputs[SCORED_ROWS][:] = last_rows(scored, width)[SCORED_ROWS]
        for slot, states in enumerate(sources):
            tensors[SOURCE_STATES][slot].fill(states)
        step.run()
        results = [array.copy() for array in step.results.values()]
        return step.binding, predictions_of(results, tensors["logits"])

    def _step(self, rows: Rows, scored: int) -> DecodeStep:
        runner, batch, longest = self._runner, len(rows.lengths), max(rows.lengths)
        window = self._cache.window(longest, rows.width)
        if (key := (batch, rows.width, window, scored)) not in self._steps:
            use = DECODE if rows.width == 1 else VERIFY
            self._steps[key] = DecodeStep(
                runner,
                runner.profile_for(use, batch=batch, window=window),
                {"batch": batch, "sequence": rows.width, "scored": scored},
                self._cache.decoding(batch, longest, rows.width),
                filter(runner.ports.__contains__, _INPUTS),
                {"penalties": self._penalties.rows(0, batch)},
            )
        # On the CPU all steps share their inputs' memory, with each other and with prefill.
        step = self._steps[key]
        for name, values in _constants(batch, scored // batch).items():
            if name in step.inputs:
                step.inputs[name][...] = values
        return step


@cache
def _constants(batch: int, scored: int) -> dict[str, Array | int]:
    return {"merge_index": TEXT_ROW, **every_row(batch, scored)}
