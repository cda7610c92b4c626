"""Runs the decoder over its KV cache: prefill for one sequence, then decode or verify a batch."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from mmexport.runtime.backends.base import HOST, Tensor, Work, magnifies_differences
from mmexport.runtime.bundle.contract import DECODE, HIDDEN_STATES, PREFILL, VERIFY
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.preprocessing import RotaryAngles
from mmexport.runtime.enums import Scheme
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.runners.component import Binding, ComponentRunner
from mmexport.runtime.runners.drafter import DrafterRunner
from mmexport.runtime.runners.kv_cache import CacheLocation, KVCache
from mmexport.runtime.runners.prediction import Prediction, predictions_of
from mmexport.runtime.runners.prefill import expert_runs, run_chunks
from mmexport.runtime.runners.step import RESULTS, Rows, Steps
from mmexport.runtime.utils import Array, round_up

WIDTH_MULTIPLE = 4  # of the tokens that a GPU's pass adds to each sequence, to keep its shapes few


@dataclass
class _Slot:
    length: int
    next_position: int
    penalty: float
    adapter: int
    seen: set[int]  # the tokens that have the penalty
    # Accepted tokens that a recurrent state lacks, since it went back to before a rejected draft.
    # The next pass takes them again, and `length` does not count them.
    pending: list[int] = field(default_factory=list)
    has_nan: bool = False  # perhaps, in the drafter's keys and values

    def copied(self) -> "_Slot":
        return replace(self, seen=set(self.seen), pending=[*self.pending])

    def grow(self, count: int) -> None:
        self.length += count
        self.next_position += count


class Snapshot(NamedTuple):
    """A sequence at the end of its prefill, for more answers to start from."""

    slot: _Slot
    cache: KVCache
    penalties: Array
    prediction: Prediction


class DecoderRunner:
    """Prefills and decodes sequences, kept in slots 0..n-1 so that one binding runs them all.

    A GPU compiles and captures each shape, so its batches are padded to a power of two. A padding
    row computes on a free slot, and writes only the position that the slot's next user writes
    first.
    """

    last_binding: Binding
    _rows: Rows  # of the last pass
    _kept: list[int]  # how many of each slot's tokens in that pass stand

    def __init__(
        self,
        manifest: Manifest,
        runner: ComponentRunner,
        media_runner: ComponentRunner | None = None,
        drafter: ComponentRunner | None = None,
    ) -> None:
        self.runner = runner
        self._media_runner = media_runner
        self._angles = RotaryAngles(manifest.positions.rotary)
        self._max_context = manifest.limits.max_context
        self._slots: list[_Slot] = []
        self._max_batch = manifest.limits.max_batch
        self._unfinished: dict[int, int] = {}  # tokens so far, by slot that is being prefilled
        # ONNX Runtime's 4-bit kernel takes tokens in pairs, and sums an odd one differently.
        is_4_bit = runner.component.scheme == Scheme.INT4 and self._max_batch > 1
        is_touchy = magnifies_differences(runner.component, runner.stages[0].backend)
        self._batch_multiple = 2 if is_4_bit and is_touchy else 1
        slots = self._padded(self._max_batch)
        self.cache = runner.new_cache(slots, drafter)
        penalties = runner.ports["penalties"].shape_at({"batch": slots})
        self._penalties = runner.last_memory.allocate(penalties, np.float32)
        self._penalties.fill(1)
        shared = self.cache, self._angles, self._penalties
        self._steps = Steps(runner, *shared)
        self.drafter = DrafterRunner(drafter, *shared, self._max_context) if drafter else None
        self.is_recurrent = bool(runner.component.state_ports)
        self._verifies_batches = all(s.backend.verifies_batches(s.stage) for s in runner.stages)

    def prepare(self, draft_tokens: int = 0) -> None:
        """Compile and capture every shape that requests could need. No slot may be in use."""
        for runner in filter(None, (self.runner, self._media_runner)):
            runner.open_shared(PREFILL)
        for batch in sorted({self._padded(count + 1) for count in range(self._max_batch)}):
            most = min(self._most_width(batch), draft_tokens + 1)
            widths = {self.padded_width(n + 1, most) for n in range(most)}
            for length, width in product(self.cache.lengths(), sorted(widths)):
                lengths = [max(length + 1 - width, 0)] * batch
                rows = Rows(width, [[0]] * batch, lengths, lengths, [0] * batch)
                self._steps.run(rows)
                if self.drafter:
                    self.drafter.prepare(rows)

    def prefill(self, prompt: Prompt, media: Tensor | None, penalty: float = 1.0) -> Prediction:
        """Prefill a whole prompt, which takes the next free slot unless this raises."""
        return next(filter(None, self.prefill_chunks(prompt, media, penalty, 0)))

    def prefill_chunks(
        self,
        prompt: Prompt,
        media: Tensor | None,
        penalty: float,
        start: int,
        stops: Mapping[int, Work] | None = None,
    ) -> Generator[Prediction | None, None, None]:
        """Prefill from position `start`. The next free slot must hold the tokens before it.

        Yields None between chunks, when other slots may decode or be released, and the prediction
        after the last chunk. A chunk ends at each position in `stops`, whose work is then done.
        """
        slot, left, stops = len(self._slots), len(prompt) - start, stops or {}
        if not start:
            self.cache.prefill_states.zero(0)
        penalties = np.ones(self._penalties.shape[1], np.float32)
        penalties[prompt.token_ids] = penalty
        # Copied, not bound: a row of `self._penalties` need not have TensorRT's alignment.
        constants = {"penalties": penalties[None]}
        try:
            for runner, rows in self._runs(prompt, start, stops):
                place = self.cache, slot
                for tensors in run_chunks(
                    runner, prompt, rows, self._angles, place, media, constants
                ):
                    first = len(prompt) - left
                    if self.drafter:
                        self.drafter.prefill(prompt, first, slot, media, tensors)
                    if left := left - tensors["merge_index"].shape[1]:
                        # Checked each time, so that a prefill that is abandoned leaves no NaN.
                        if not tensors["finite"].read().all():
                            raise non_finite_error(runner.component.name)
                        self._unfinished[slot] = done = len(prompt) - left
                        if done in stops:
                            stops[done]()
                        yield None
            results = self.runner.last_memory.read(*(tensors[name] for name in RESULTS))
        except (Exception, KeyboardInterrupt):
            self.cache.wipe(slot)
            raise
        except GeneratorExit:
            # A padding row may have left NaN where the next chunk was to go.
            if self._pads or self._batch_multiple > 1:
                self.cache.wipe(slot)
            raise
        finally:
            self._unfinished.pop(slot, None)
        if (free := len(self._slots)) < slot:
            self.cache.fill(free, 0, CacheLocation(self.cache, slot), len(prompt))
            if not results[-1].all():
                self.cache.wipe(slot)
        self.cache.states.fill(free, self.cache.prefill_states)
        self.last_binding = self.runner.binding(PREFILL)
        self._penalties[free].fill(tensors["penalties"])
        seen = set(prompt.token_ids.tolist() if penalty != 1 else ())
        self._slots.append(
            _Slot(len(prompt), int(prompt.positions.max()) + 1, penalty, prompt.adapter, seen)
        )
        yield predictions_of(results, tensors["logits"])[0]

    def can_start_at(self, prompt: Prompt, row: int) -> bool:
        """Whether prefill may resume at position `row`. The last token must be computed.

        No new one-token chunk may arise, since it would use another kernel and change the result.
        """
        runs = (run for _, run in self._runs(prompt, 0))
        return row < len(prompt) and not any(run.start < row == run.stop - 1 for run in runs)

    def decode(self, token_ids: Sequence[int]) -> list[Prediction]:
        """Append one token to every slot. None may be `behind`."""
        predictions = self._run([[each] for each in token_ids], 1)
        for slot in self._slots:
            slot.grow(1)
        self._kept = [1] * len(token_ids)
        return predictions[: len(token_ids)]

    @property
    def behind(self) -> list[int]:
        """How many accepted tokens each slot's next pass must take again."""
        return [len(slot.pending) for slot in self._slots]

    @property
    def most_width(self) -> int:
        """The most tokens that one pass can now add to each slot."""
        width = self._most_width(len(lengths := self._lengths()))
        room = self._max_context - max(lengths)
        return width if room >= width else 1 if self._pads else room

    def padded_width(self, width: int, most: int) -> int:
        return min(round_up(width, WIDTH_MULTIPLE), most) if self._pads and width > 1 else width

    def verify(self, runs: Sequence[Sequence[int]], width: int) -> list[list[Prediction]]:
        """Score each slot's newest token and the drafts after it, in one pass. Then call `keep`.

        A slot gets a prediction for each token that fits in `width`, after those it is `behind`.
        """
        for index, run in enumerate(runs):
            if self.is_recurrent and len(run) > 1:
                self.cache.saved_states.fill(index, self.cache.states, index)
        scored, results = self._run(runs, width), []
        for index, (slot, run) in enumerate(zip(self._slots, runs, strict=True)):
            own = scored[index * width : (index + 1) * width][len(slot.pending) :][: len(run)]
            if slot.penalty != 1:  # the graph gives every token the penalties of the first
                own = [
                    each.penalising({*run[: count + 1]} - slot.seen, slot.penalty)
                    for count, each in enumerate(own)
                ]
            results.append(own)
        return results

    def keep(self, counts: Sequence[int]) -> None:
        """Take back all but the first `counts` tokens of each run that `verify` was just given."""
        self._kept = []
        for index, (slot, count) in enumerate(zip(self._slots, counts, strict=True)):
            taken = self._rows.token_ids[index]
            self._kept.append(kept := min(len(slot.pending) + count, len(taken)))
            self._penalise(index, taken[:kept])
            if self.is_recurrent and kept < len(taken):
                self.cache.states.fill(index, self.cache.saved_states, index)
                slot.pending = [*taken[:kept]]
            else:  # later keys and values are masked, and then overwritten
                slot.grow(kept)
                del slot.pending[:kept]

    def guesses(self, newest: Sequence[int]) -> Iterator[list[Prediction]]:
        """Straight after a pass, the drafter's guesses at the token after `newest`, and so on."""
        assert self.drafter is not None
        shifted = []
        for index, (slot, kept) in enumerate(zip(self._slots, self._kept, strict=True)):
            taken = self._rows.token_ids[index]
            is_catching_up = slot.pending and kept == len(taken)
            shifted.append([*taken[1:kept], slot.pending[0] if is_catching_up else newest[index]])
        states = self.last_binding.tensors[HIDDEN_STATES]
        for guesses in self.drafter.guesses(self._rows, shifted, states):
            for slot, guess in zip(self._slots, guesses, strict=True):
                slot.has_nan |= not guess.finite
            yield guesses

    def copy(self, slot: int, source: int, start: int = 0) -> None:
        """Make `slot`, which may be the next free one, a copy of `source` from position `start`."""
        own = self._slots[source].copied()
        self.cache.fill(slot, start, CacheLocation(self.cache, source, start), own.length - start)
        self.cache.states.fill(slot, self.cache.states, source)
        self._penalties[slot].fill(self._penalties[source])
        self._slots[slot : slot + 1] = [own]

    def snapshot(self, slot: int, prediction: Prediction) -> Snapshot:
        own = self._slots[slot].copied()
        cache = self.cache.like(1, own.length)
        cache.fill(0, 0, CacheLocation(self.cache, slot), own.length)
        cache.states.fill(0, self.cache.states, slot)
        return Snapshot(own, cache, self._penalties[slot].read(), prediction.detached())

    def restore(self, snapshot: Snapshot) -> Prediction:
        """Put a snapshot's sequence into the next free slot."""
        slot = len(self._slots)
        self.cache.fill(slot, 0, CacheLocation(snapshot.cache, 0), snapshot.slot.length)
        self.cache.states.fill(slot, snapshot.cache.states)
        self._penalties[slot].fill(snapshot.penalties)
        self._slots.append(snapshot.slot.copied())
        return snapshot.prediction

    def release(self, slot: int, tainted: bool = False) -> None:
        """Free a slot; the last one moves into the gap. `tainted` means it may hold NaNs."""
        tainted |= self._slots[slot].has_nan
        moved, last = self._slots.pop(), len(self._slots)
        if slot != last:
            self._slots[slot] = moved
        if tainted:
            self.cache.wipe(slot)
        if slot != last:
            self._penalties[slot].fill(self._penalties[last])
            self.cache.fill(slot, 0, CacheLocation(self.cache, last), moved.length)
            self.cache.states.fill(slot, self.cache.states, last)

    def _runs(
        self, prompt: Prompt, start: int, stops: Iterable[int] = ()
    ) -> list[tuple[ComponentRunner, range]]:
        """Each span of the prompt, with its decoder. Attention is causal, so the split is exact."""
        if (other := self._media_runner) is None:
            bounds = pairwise([start, *sorted(stops), len(prompt)])
            return [(self.runner, range(*each)) for each in bounds]
        return [
            (other if is_media else self.runner, range(max(run.start, start), run.stop))
            for is_media, run in expert_runs(prompt)
        ]

    @property
    def _pads(self) -> bool:
        return self.runner.last_memory is not HOST

    def _padded(self, batch: int) -> int:
        if self._pads:
            return min(1 << (batch - 1).bit_length(), self._max_batch)
        most = self.runner.profiles[DECODE]["batch"].max
        return min(round_up(batch, self._batch_multiple), most)

    def _lengths(self) -> list[int]:
        """Of each slot, and of the padding after them."""
        spare = range(len(self._slots), self._padded(len(self._slots)))
        return [slot.length for slot in self._slots] + [self._unfinished.get(n, 0) for n in spare]

    def _most_width(self, batch: int) -> int:
        verify = self.runner.profiles.get(VERIFY)
        if verify is None or batch > (verify["batch"].max if self._verifies_batches else 1):
            return 1
        return min(verify["sequence"].max, verify["scored"].max // batch)

    def _penalise(self, index: int, token_ids: Iterable[int]) -> None:
        if (slot := self._slots[index]).penalty != 1:
            for token_id in {*token_ids} - slot.seen:
                self._penalties[index][token_id].fill(slot.penalty)
                slot.seen.add(token_id)

    def _run(self, runs: Sequence[Sequence[int]], width: int) -> list[Prediction]:
        token_ids, lengths = [], self._lengths()
        for index, (slot, run) in enumerate(zip(self._slots, runs, strict=True)):
            if slot.length + width > self._max_context:  # TensorRT would drop the token silently
                raise ValueError(f"slot {index} already holds {slot.length} rows")
            self._penalise(index, run[:1])
            token_ids.append([*slot.pending, *run][:width])
        spare, positions = len(lengths) - len(runs), [slot.next_position for slot in self._slots]
        self._rows = Rows(
            width,
            token_ids + [[0]] * spare,
            lengths,
            positions + [0] * spare,
            [slot.adapter for slot in self._slots] + [0] * spare,
        )
        self.last_binding, predictions = self._steps.run(self._rows)
        return predictions
