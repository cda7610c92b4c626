"""Running the decoder over a KV cache that is allocated once and updated in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmexport.runtime.backends.memory import Array, Memory, Tensor
from mmexport.runtime.manifest import Manifest, largest_sizes
from mmexport.runtime.positions import RotaryAngles
from mmexport.runtime.prompt import Prompt
from mmexport.runtime.runner import Runner

PREFILL = "prefill"
DECODE = "decode"


def cache_sizes(manifest: Manifest) -> dict[str, int]:
    """One slot for each sequence, however large a batch the profile would take."""
    return largest_sizes(manifest.decoder.profiles[DECODE]) | {"batch": manifest.limits.max_batch}


@dataclass(frozen=True)
class Prediction:
    """One row's next-token scores, after the repetition penalty."""

    top_logits: Array  # descending
    top_ids: Array
    log_sum_exp: float
    finite: bool
    _memory: Memory
    _logits: Tensor

    def logits(self) -> Array:
        """The whole vocabulary, fetched from the device. Valid until the decoder runs again."""
        return self._memory.read(self._logits)[0]


@dataclass
class _Slot:
    length: int
    next_position: int
    penalty: float


class DecoderRunner:
    """Sequences occupy slots 0..n-1 with no gaps, so that one binding decodes them all."""

    def __init__(self, runner: Runner, manifest: Manifest) -> None:
        self.runner = runner
        self._memory = memory = runner.memory
        self._angles = RotaryAngles(manifest.positions.rotary)
        self._chunk = runner.component.profiles[PREFILL]["sequence"].max
        self._max_context = manifest.limits.max_context
        self._slots: list[_Slot] = []
        self._decode_batch = 0  # the batch size that the decode profile is bound to

        sizes = cache_sizes(manifest)
        cache_ports = runner.component.cache_ports
        cache = memory.allocate(
            (len(cache_ports), *cache_ports[0].shape_at(sizes)),
            runner.backend.dtype_of(cache_ports[0]),
        )
        self._cache = {port.name: cache[index] for index, port in enumerate(cache_ports)}
        self._penalties = memory.allocate(runner.ports["penalties"].shape_at(sizes), np.float32)

    def cache_of(self, slot: int, count: int = 1) -> dict[str, Tensor]:
        return {name: cache.rows(slot, count) for name, cache in self._cache.items()}

    def prefill(self, prompt: Prompt, media: Tensor | None, penalty: float = 1.0) -> Prediction:
        """Run a prompt, which takes the next free slot if this returns."""
        slot = len(self._slots)
        given = self.cache_of(slot)
        if media is not None:
            given["media_rows"] = media
        penalties = np.ones(self._penalties.shape[1], np.float32)
        penalties[prompt.token_ids] = penalty
        angles = self._angles(prompt.positions)
        try:
            for start in range(0, len(prompt), self._chunk):
                rows = slice(start, start + self._chunk)
                inputs = {
                    "token_ids": prompt.token_ids[None, rows],
                    "merge_index": prompt.merge_index[None, rows],
                    "angles": angles[None, rows],
                    "past_lengths": np.array([start]),
                    "penalties": penalties[None],
                }
                sizes = {"batch": 1, "sequence": len(angles[rows]), "media": 1}
                self.runner.bind(PREFILL, sizes, given)
                tensors = self.runner.run(PREFILL, inputs)
            (prediction,) = self._predictions(tensors)
        except BaseException:
            self._wipe(slot)
            raise
        self._memory.copy(self._penalties[slot], tensors["penalties"])
        self._slots.append(_Slot(len(prompt), int(prompt.positions.max()) + 1, penalty))
        return prediction

    def decode(self, token_ids: Sequence[int]) -> list[Prediction]:
        """Append one token to every slot."""
        slots = self._slots
        for index, (slot, token_id) in enumerate(zip(slots, token_ids, strict=True)):
            if slot.length >= self._max_context:  # TensorRT would drop the row silently
                raise ValueError(f"slot {index} already holds {slot.length} rows")
            if slot.penalty != 1:
                self._memory.write(self._penalties[index][token_id], slot.penalty)
        if self._decode_batch != len(slots):
            self._bind_decode(len(slots))
        positions = np.array([[slot.next_position for slot in slots]] * self._angles.axis_count)
        inputs = {
            "token_ids": np.array(token_ids)[:, None],
            "merge_index": np.array(-1),
            "angles": self._angles(positions)[:, None],
            "past_lengths": np.array([slot.length for slot in slots]),
        }
        predictions = self._predictions(self.runner.run(DECODE, inputs))
        for slot in slots:
            slot.length += 1
            slot.next_position += 1
        return predictions

    def release(self, slot: int, tainted: bool = False) -> None:
        """Free a slot; the last one moves into the gap. `tainted` means it may hold NaNs."""
        if tainted:
            self._wipe(slot)
        moved = self._slots.pop()
        last = len(self._slots)
        if slot == last:
            return
        self._slots[slot] = moved
        self._memory.copy(self._penalties[slot], self._penalties[last])
        for cache in self._cache.values():
            source, destination = cache[last], cache[slot]
            for head in range(source.shape[0]):
                self._memory.copy(
                    destination[head].rows(0, moved.length), source[head].rows(0, moved.length)
                )

    def _wipe(self, slot: int) -> None:
        # Stale rows are masked, but a masked NaN still leaks through attention.
        for cache in self._cache.values():
            self._memory.zero(cache[slot])

    def _bind_decode(self, batch: int) -> None:
        given = self.cache_of(0, batch)
        given["penalties"] = self._penalties.rows(0, batch)
        self._decode_batch = 0
        self.runner.bind(DECODE, {"batch": batch, "sequence": 1, "media": 1}, given)
        self._decode_batch = batch

    def _predictions(self, tensors: Mapping[str, Tensor]) -> list[Prediction]:
        names = ("top_logits", "top_ids", "log_sum_exp", "finite")
        rows = zip(*self._memory.read(*(tensors[name] for name in names)), strict=True)
        return [
            Prediction(top, ids, float(total), bool(finite), self._memory, tensors["logits"][row])
            for row, (top, ids, total, finite) in enumerate(rows)
        ]
