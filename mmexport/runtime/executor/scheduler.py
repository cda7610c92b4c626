"""Decides what the decoder prefills and decodes in each step. The executor's loop steps it."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import numpy as np

from mmexport.runtime.backends.base import Work
from mmexport.runtime.enums import Scheme
from mmexport.runtime.executor.beam_search import Beam, BeamSearch
from mmexport.runtime.executor.prefix_cache import BLOCK_TOKENS, PrefixCache, block_keys
from mmexport.runtime.executor.request import Request
from mmexport.runtime.executor.speculation import Speculator
from mmexport.runtime.runners.decoder import DecoderRunner
from mmexport.runtime.runners.prediction import Prediction

# Short prompts are prefilled one after another, up to about this many tokens, before a decode step.
PREFILL_TOKENS = 256
# A template's cue for the answer, which a chat's next prompt may write differently, is this short.
CUE_TOKENS = 8


@dataclass(frozen=True)
class _Prefill:
    request: Request
    chunks: Generator[Prediction | None, None, None]


class Scheduler:
    """Takes requests through waiting, chunked prefill and decode, and always ends them."""

    def __init__(
        self, decoder: DecoderRunner, prefixes: PrefixCache, max_batch: int, draft_tokens: int = 0
    ) -> None:
        self._decoder, self._prefixes, self._max_batch = decoder, prefixes, max_batch
        self._speculator = Speculator(decoder, draft_tokens)
        self.reuses_prefixes = prefixes.is_on
        # Decode's KV values can differ from prefill's in the last bit. Quantisation magnifies that.
        component, backend = decoder.runner.component, decoder.runner.stages[0].backend
        is_exact = component.scheme == Scheme.NONE or backend.is_batch_invariant(component)
        self._keeps_answers = prefixes.is_on and is_exact and not prefixes.needs_states
        self._waiting: dict[Request, list[bytes]] = {}  # with the prefix blocks held for each
        self._prefill: _Prefill | None = None
        self._running: list[Request] = []  # by slot
        self._searches: list[BeamSearch] = []

    @property
    def slots_in_use(self) -> int:
        return len(self._running) + (self._prefill is not None)

    @property
    def has_work(self) -> bool:
        return bool(self.slots_in_use) or any(r.is_ready or r.done for r in self._waiting)

    def add(self, request: Request) -> int:
        """Queues a request, to start once it is ready. Returns how many tokens are cached."""
        self._waiting[request] = held = self._reusable(request)
        self._prefixes.hold(held)
        return len(held) * BLOCK_TOKENS

    def step(self) -> None:
        self._end_finished()
        rows = 0
        while rows < PREFILL_TOKENS and (prefill := self._prefill or self._start_next()):
            self._continue(prefill)
            self._end_finished()
            if self._prefill:
                break
            rows += len(prefill.request.prompt) - prefill.request.cached_tokens
        if self._running:
            self._decode()
            self._end_finished()

    def _reusable(self, request: Request) -> list[bytes]:
        keys = self._prefixes.find(request.block_keys)
        while keys and not (
            self._prefixes.can_resume_after(keys[-1])
            and self._decoder.can_start_at(request.prompt, len(keys) * BLOCK_TOKENS)
        ):
            keys.pop()
        return keys

    def _stops(self, request: Request, reused: int) -> dict[int, Work]:
        """Where to copy a prefill's states, for later prompts that share that much of it.

        Those are where it leaves earlier prompts, where its media end, and before its answer's cue.
        """
        if not (self.reuses_prefixes and self._prefixes.needs_states):
            return {}
        prompt, keys = request.prompt, request.block_keys
        shared = len(self._prefixes.find(keys)) * BLOCK_TOKENS
        media_end = np.flatnonzero(prompt.merge_index >= 0).max(initial=-1) + 1
        last = len(prompt) - CUE_TOKENS
        branch = max(min(shared, last), reused) // BLOCK_TOKENS
        kept = keys[max(branch - 1, 0) : branch]
        return {
            blocks * BLOCK_TOKENS: partial(self._prefixes.keep_states, keys[blocks - 1], kept)
            for blocks in (int(min(row, last)) // BLOCK_TOKENS for row in (shared, media_end, last))
            if blocks * BLOCK_TOKENS > reused
        }

    def _start_next(self) -> _Prefill | None:
        """None overtakes a request that waits for several slots."""
        request = next((each for each in self._waiting if each.is_ready), None)
        if request and len(self._running) + request.slots <= self._max_batch:
            self._prefixes.let_go(self._waiting.pop(request))
            self._prefill = _Prefill(request, self._chunks(request))
        return self._prefill

    def _chunks(self, request: Request) -> Generator[Prediction | None, None, None]:
        if snapshot := request.snapshot:
            request.snapshot = None
            yield self._decoder.restore(snapshot)
            return
        self._prefixes.restore(keys := self._reusable(request), slot=len(self._running))
        reused = len(keys) * BLOCK_TOKENS
        penalty = request.penalty
        yield from self._decoder.prefill_chunks(
            request.prompt, request.start(reused), penalty, reused, self._stops(request, reused)
        )

    def _continue(self, prefill: _Prefill) -> None:
        request = prefill.request
        try:
            if (prediction := next(prefill.chunks)) is None:
                return
            self._prefill = None
            self._running.append(request)
            self._speculator.advance(request, prediction)
            if prediction.finite:  # cache now, for requests that arrive while this one decodes
                self._prefixes.keep(request.block_keys, len(self._running) - 1)
            if request.followers and request.group.error is None:
                self._branch(request, prediction)
        except Exception as error:
            request.fail(error)

    def _branch(self, request: Request, prediction: Prediction) -> None:
        """Starts a group's other requests from the prefill that has just ended."""
        slot = len(self._running) - 1
        if isinstance(request, Beam):
            beams = [request, *(each for each in request.followers if isinstance(each, Beam))]
            for beam in beams[1:]:
                self._decoder.copy(len(self._running), slot)
                self._running += request.take_followers(1)
                beam.first_token_at = request.first_token_at
            self._searches.append(search := BeamSearch(beams))
            self._step_search(search)
        else:  # they go first, each as a slot comes free
            snapshot = self._decoder.snapshot(slot, prediction)
            followers = request.take_followers(len(request.followers))
            for each in followers:
                each.snapshot = snapshot
            self._waiting = {each: [] for each in followers} | self._waiting

    def _step_search(self, search: BeamSearch) -> None:
        first, slot_of = search.beams[0], self._running.index
        try:
            for beam, source in () if first.done else search.step():
                self._decoder.copy(slot_of(beam), slot_of(source), start=len(first.prompt))
        except Exception as error:
            first.fail(error)

    def _decode(self) -> None:
        try:
            self._speculator.step(self._running)
        except Exception as error:
            for request in self._running:
                if not request.done:
                    request.fail(error)
        for search in self._searches:
            self._step_search(search)

    def _end_finished(self) -> None:
        self._searches = [each for each in self._searches if not each.beams[0].done]
        for request in [each for each in self._waiting if each.done]:
            self._prefixes.let_go(self._waiting.pop(request))
            request.end()
        if (prefill := self._prefill) and prefill.request.done:
            self._prefill = None
            prefill.chunks.close()
            prefill.request.end()
        for slot in reversed(range(len(self._running))):
            if self._running[slot].done:
                self._release(slot)

    def _release(self, slot: int) -> None:
        request, last = self._running[slot], self._running.pop()
        if last is not request:
            self._running[slot] = last
        try:
            if request.group.error is None and request.is_slot_its_answer and self._keeps_answers:
                # A chat's next prompt will include this answer. The last token has no KV entry yet.
                whole = request.prompt.continued(request.token_ids[:-1])
                self._prefixes.keep(block_keys(whole, request.block_keys), slot)
        except Exception as error:
            request.fail(error)
        try:
            self._decoder.release(slot, tainted=request.group.error is not None)
        except Exception as error:  # the last slot's KV cache may not have moved into the gap
            last.fail(error)
        request.end()
