"""The executor: a bundle loaded on its backends, which answers requests from any thread."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from tokenizers import Tokenizer

from mmexport.runtime import heap
from mmexport.runtime.adapters.loaded import Adapters
from mmexport.runtime.backends.base import HOST, Backend
from mmexport.runtime.backends.selection import Placement, SelectedBackends, place, select_backends
from mmexport.runtime.bundle.contract import PREFILL
from mmexport.runtime.bundle.folder import TOKENIZER_FILE, Bundle
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor import transcription
from mmexport.runtime.executor.admission import Admission, Ticket
from mmexport.runtime.executor.loop import Loop
from mmexport.runtime.executor.new_request import new_request
from mmexport.runtime.executor.prefix_cache import PrefixCache, block_keys
from mmexport.runtime.executor.request import Group, Request
from mmexport.runtime.executor.scheduler import Scheduler
from mmexport.runtime.executor.speculation import draft_tokens_for
from mmexport.runtime.executor.tower_cache import MediaEncoder
from mmexport.runtime.executor.transcription import instruction_for, lacks_instruction
from mmexport.runtime.inputs.control_tokens import tokenizer_of
from mmexport.runtime.inputs.messages import Turn
from mmexport.runtime.inputs.prompt import Conversation, PromptBuilder, RawPrompt, media_and_prompt
from mmexport.runtime.media.io import embeddings
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.processors.base import Precomputed
from mmexport.runtime.media.processors.registry import Media, Processors, check_kinds
from mmexport.runtime.options import UNCACHED, LoadOptions
from mmexport.runtime.result import Answer
from mmexport.runtime.runners.component import ComponentRunner
from mmexport.runtime.runners.decoder import DecoderRunner
from mmexport.runtime.runners.prefill import StateRunner
from mmexport.runtime.runners.probe import require_probe
from mmexport.runtime.runners.tower import TowerRunner
from mmexport.runtime.sampling.params import SamplingParams
from mmexport.runtime.sampling.vocabulary import Vocabulary
from mmexport.runtime.utils import Array


class Executor:
    """Answers requests with one bundle, whose components load on first use.

    With `probes`, a component on a GPU must reproduce its probe before it is used.
    """

    selected: SelectedBackends  # set by `load_on`

    def __init__(
        self,
        bundle: Bundle,
        placement: Placement,
        probes: bool = False,
        options: LoadOptions = UNCACHED,
        remote_tower: Callable[[], TowerRunner] | None = None,
    ) -> None:
        self.manifest = manifest = bundle.manifest
        reader = placement.decoder[0] if placement.decoder else placement.tower[-1]
        self._bundle, self._backends, self._probes = bundle, placement.decoder, probes
        self.adapters = Adapters(manifest, {})
        if options.adapters:
            self.adapters = Adapters.read(manifest, options.adapters, self.tokenizer)
        load_tower = partial(_load_tower, bundle, placement.tower, probes, self.adapters)
        self.tower = TowerRunner(manifest.tower, load_tower, reader)
        self.admission = Admission(manifest.limits.max_batch, options.max_queue)
        self.loop = Loop()
        heap.keep_images_whole()
        self._encoder = MediaEncoder(self.tower, self.loop, options.tower_cache, remote_tower)
        self._prefix_bytes, self._is_stepping = options.prefix_cache, False
        self.draft_tokens = draft_tokens_for(manifest, placement.decoder, options.draft_tokens)
        self._memories = {backend.memory for backend in (*placement.tower, *placement.decoder)}
        self._is_on_cpu = self._memories <= {HOST}

    @classmethod
    def load(
        cls,
        bundle: Bundle,
        options: LoadOptions,
        turns: Sequence[Turn] | None = None,
        decoder: bool = True,
        remote_tower: Callable[[], TowerRunner] | None = None,
    ) -> "Executor":
        """Selects the backends and loads the bundle on them, as every entry point does."""
        selected = select_backends(bundle, options, decoder, tower=remote_tower is None)
        return cls.load_on(bundle, selected, options, turns, remote_tower)

    @classmethod
    def load_on(
        cls,
        bundle: Bundle,
        selected: SelectedBackends,
        options: LoadOptions = UNCACHED,
        turns: Sequence[Turn] | None = None,
        remote_tower: Callable[[], TowerRunner] | None = None,
    ) -> "Executor":
        """Loads a bundle on chosen backends, without the tower if the given `turns` need none."""
        media = [item for turn in turns or () for item in turn.media]
        check_kinds(bundle.manifest.media, media)
        placement = place(bundle.manifest, selected.tower, selected.decoder, selected.devices)
        executor = cls(bundle, placement, True, options, remote_tower)
        executor.selected = selected
        needs_tower = turns is None or not all(isinstance(item, Embedded) for item in media)
        executor.preload(tower=needs_tower and remote_tower is None)
        return executor

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with self._bundle.loading([TOKENIZER_FILE]):
            return tokenizer_of(self._bundle)

    @cached_property
    def prompt_builder(self) -> PromptBuilder:
        return PromptBuilder(self.manifest, self.tokenizer)

    @cached_property
    def decoder(self) -> DecoderRunner:
        self.manifest.require_text()
        runners = [
            ComponentRunner(self._bundle, each, self._backends, self.adapters)
            for each in self.manifest.decoders
        ]
        drafter, (first, *others) = None, runners
        if self.manifest.drafter and self.draft_tokens:
            last = self._backends[-1:]  # where the hidden states are
            drafter = ComponentRunner(
                self._bundle, self.manifest.drafter, last, first_stage=len(first.stages)
            )
        decoder = DecoderRunner(self.manifest, first, next(iter(others), None), drafter)
        for runner in filter(None, (*runners, drafter) if self._probes else ()):
            require_probe(runner, self._bundle, decoder.cache)
        return decoder

    @cached_property
    def state_runner(self) -> StateRunner:
        runner = ComponentRunner(self._bundle, self.manifest.decoder, self._backends)
        states = StateRunner(runner, self.manifest)
        if self._probes:
            require_probe(runner, self._bundle, states.cache)
        return states

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size = int(self.manifest.decoder.ports["logits"].shape[1])
        return Vocabulary(self.tokenizer, size, self.manifest.sampling.end_token_ids)

    @cached_property
    def scheduler(self) -> Scheduler:
        prefixes = PrefixCache(self.decoder.cache, self._prefix_bytes)
        return Scheduler(self.decoder, prefixes, self.manifest.limits.max_batch, self.draft_tokens)

    def preload(self, tower: bool) -> None:
        if self._backends:
            _ = self.prompt_builder
        # ONNX Runtime packs a session's weights on one core, so on the CPU two load side by side.
        # Quantised models gain little time that way, and their peak memory grows by a tenth.
        if tower and self._backends and self._is_on_cpu and not self.manifest.is_quantized:
            with ThreadPoolExecutor(1) as thread:
                beside = thread.submit(lambda: self.tower.runner)
                self._load_decoder()
                beside.result()
            return
        if tower:
            _ = self.tower.runner
        if self._backends:
            self._load_decoder()

    def prepare(self, tower: bool = True) -> None:
        """Warms up a server's GPU kernels, so that no stream waits on another request's compile."""
        if tower:
            self.tower.prepare()
        if self._backends and not self.manifest.writes_text:
            self.state_runner.runner.open_shared(PREFILL)
        elif self._backends and self._backends[-1].memory is not HOST:
            self.decoder.prepare(self.draft_tokens)

    def check_devices(self) -> None:
        for memory in self._memories:
            memory.check()

    def close(self) -> None:
        """Ends the loop and frees the model. No thread may be using it."""
        self.loop.close()
        # A traceback that the caller keeps refers to these three, and must not keep the weights.
        for owner in (self._encoder, self.tower, self):
            for name in vars(owner).keys() - {"loop"}:  # a stream that is dropped later posts to it
                delattr(owner, name)
        gc.collect()
        heap.trim()

    def _load_decoder(self) -> None:
        _ = self.scheduler if self.manifest.writes_text else self.state_runner

    def request(
        self, conversation: Conversation, settings: SamplingParams, template: str | None = None
    ) -> Request:
        self._check_embeddings(conversation)
        parts = self.manifest, self.prompt_builder, self.vocabulary
        adapter = self.adapters.number_of(settings.adapter)
        request = new_request(*parts, conversation, settings, template, adapter)
        is_encoded = any(isinstance(item, Precomputed) for item in request.prompt.media)
        if is_encoded and self.adapters.changes(adapter, self.manifest.tower):
            raise MMExportError(
                f"the adapter {settings.adapter} changes the tower, and these embeddings were made "
                "without it: give the media itself"
            )
        return request

    def answer(
        self,
        conversation: Conversation,
        settings: SamplingParams,
        template: str | None = None,
        translate_to: str | None = None,
        ticket: Ticket | None = None,
    ) -> Answer:
        """Answers a conversation. Audio with no text is transcribed or translated piece by piece.

        Generation starts when the answer is first read, and stops when the answer is closed.
        """
        self.manifest.require_text()
        audio = Processors(self.manifest.media).audio
        if (
            isinstance(conversation, RawPrompt)
            or not audio
            or not lacks_instruction(conversation[-1])
        ):
            if translate_to is not None:
                raise MMExportError("a language to translate to needs audio, and no prompt")
            return self._single(self.request(conversation, settings, template), ticket)
        if settings.n > 1 or settings.callable_tools:
            raise MMExportError("a transcript is one answer, without tools: leave out n and tools")
        *earlier, last = conversation
        check_kinds(self.manifest.media, last.media)
        instruction = instruction_for(audio, translate_to)

        def request_for(piece: Media) -> Request:
            question = replace(last, parts=(piece, *instruction))
            return self.request([*earlier, question], settings, template)

        pieces = transcription.cut_recordings(audio, last.media, self.manifest.limits.max_context)
        return self._transcript(pieces, request_for, ticket)

    def encode(self, conversation: Conversation, ticket: Ticket | None = None) -> dict[str, Array]:
        """A conversation's media embeddings, and its hidden states if the model gives any."""
        manifest, arrays = self.manifest, {}
        self._check_embeddings(conversation)
        builder = self.prompt_builder if manifest.gives_states else None
        media, prompt = media_and_prompt(manifest, conversation, builder)
        if prompt is None and not media:
            kinds = " or ".join(manifest.media.kinds)
            raise MMExportError(f"there is nothing to encode: this model needs {kinds} input")
        with closing(self.admission.admit(ticket)) as ticket:
            ticket.wait_for_turn()
            if (rows := self._encoder.encode(media, ticket).rows) is not None:
                arrays[embeddings.ROWS] = self.loop.call(rows.read).astype(np.float32)
                arrays |= Processors(manifest.media).describe(media)
                arrays[embeddings.FINGERPRINT] = embeddings.fingerprint_of(manifest, len(media))
            if prompt is not None:
                ticket.check()
                arrays |= self.loop.call(self.state_runner.states, prompt, rows, ticket.check)
        return arrays

    def _check_embeddings(self, conversation: Conversation) -> None:
        holders = [conversation] if isinstance(conversation, RawPrompt) else conversation
        embeddings.check_fingerprints(self.manifest, (m for each in holders for m in each.media))

    def _single(self, request: Request, ticket: Ticket | None) -> Answer:
        with closing(self.admission.admit(ticket)) as ticket:
            self._submit(request, ticket)
            return (yield from request.group.stream())

    def _transcript(
        self,
        pieces: Iterator[transcription.Piece],
        request_for: Callable[[Media], Request],
        ticket: Ticket | None,
    ) -> Answer:
        with closing(self.admission.admit(ticket)) as own:

            def submit(piece: Media) -> Request:
                self._submit(request := request_for(piece), own)
                return request

            batch = self.manifest.limits.max_batch
            return (yield from transcription.transcribe(pieces, submit, batch))

    def _submit(self, request: Request, ticket: Ticket) -> None:
        """Encodes a request's media and schedules the request, which `ticket` can cancel."""
        request.group.on_end = ticket.hand_over(partial(self._cancel, request.group))
        started = time.perf_counter()
        try:
            if self.scheduler.reuses_prefixes:
                request.block_keys = block_keys(request.prompt)
            reused = self.loop.call(self.scheduler.add, request)
            unread = int((request.prompt.merge_index[:reused] >= 0).sum())
            adapter = request.prompt.adapter
            adapter *= self.adapters.changes(
                adapter, self.manifest.tower
            )  # else it shares the base's
            encoded = self._encoder.encode(request.prompt.media, ticket, unread, adapter)
        except BaseException:
            self._cancel(request.group)
            request.group.on_end()
            raise
        request.set_ready(encoded.rows, time.perf_counter() - started, encoded.tower_seconds)
        self.loop.post(self._wake)

    def _cancel(self, group: Group) -> None:
        group.is_cancelled = True
        self.loop.post(self._wake)

    def _wake(self) -> None:
        if not self._is_stepping:
            self._step()

    def _step(self) -> None:
        """Steps the scheduler once and queues the next step, so that towers can run in between."""
        try:
            self.scheduler.step()
        finally:
            self._is_stepping = self.scheduler.has_work
            if self._is_stepping:
                self.loop.post(self._step)


def _load_tower(
    bundle: Bundle, backends: Sequence[Backend], probes: bool, adapters: Adapters
) -> ComponentRunner:
    runner = ComponentRunner(bundle, bundle.manifest.tower, backends, adapters)
    if probes:
        require_probe(runner, bundle)
    return runner
