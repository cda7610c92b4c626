"""Running the decoder over a KV cache that is allocated once and updated in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmexport.runtime.backends.memory import Array, Memory, Tensor
from mmexport.runtime.cache import KVCache, cache_sizes
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.manifest import Manifest
from mmexport.runtime.positions import RotaryAngles
from mmexport.runtime.prefill import expert_runs, run_chunks
from mmexport.runtime.prompt import TEXT_ROW, Prompt
from mmexport.runtime.runner import Runner

DECODE = "decode"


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

    def __init__(
        self, manifest: Manifest, runner: Runner, media_runner: Runner | None = None
    ) -> None:
        self.runner = runner
        self._media_runner = media_runner
        self._memory = runner.memory
        self._angles = RotaryAngles(manifest.positions.rotary)
        self._max_context = manifest.limits.max_context
        self._slots: list[_Slot] = []
        self._decode_batch = 0  # the batch size that the decode profile is bound to
        self.cache = KVCache(runner, manifest)
        penalties = runner.ports["penalties"].shape_at(cache_sizes(manifest))
        self._penalties = self._memory.allocate(penalties, np.float32)

    def prefill(self, prompt: Prompt, media: Tensor | None, penalty: float = 1.0) -> Prediction:
        """Run a prompt, which takes the next free slot if this returns."""
        slot = len(self._slots)
        given = self.cache.slots(slot) | ({} if media is None else {"media_rows": media})
        penalties = np.ones(self._penalties.shape[1], np.float32)
        penalties[prompt.token_ids] = penalty
        constants = {"penalties": penalties[None]}
        try:
            for runner, rows in self._runs(prompt):
                *_, tensors = run_chunks(runner, prompt, rows, self._angles, given, constants)
                if runner is not self.runner and not self._memory.read(tensors["finite"])[0].all():
                    raise non_finite_error(runner.component.name)
            (prediction,) = self._predictions(tensors)
        except BaseException:
            self.cache.wipe(slot)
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
            "merge_index": np.array(TEXT_ROW),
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
            self.cache.wipe(slot)
        moved = self._slots.pop()
        last = len(self._slots)
        if slot == last:
            return
        self._slots[slot] = moved
        self._memory.copy(self._penalties[slot], self._penalties[last])
        self.cache.move(last, slot, moved.length)

    def _runs(self, prompt: Prompt) -> list[tuple[Runner, range]]:
        """Attention is causal, so cutting a prompt where its weights change is exact."""
        if (other := self._media_runner) is None:
            return [(self.runner, range(len(prompt)))]
        return [(other if is_media else self.runner, run) for is_media, run in expert_runs(prompt)]

    def _bind_decode(self, batch: int) -> None:
        given = self.cache.slots(0, batch)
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
