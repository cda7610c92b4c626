"""A bundle loaded on a backend."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from mmexport.runtime import transcription
from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.backends.memory import Array, Tensor
from mmexport.runtime.bundle import TOKENIZER_FILE, Bundle
from mmexport.runtime.decoder import DecoderRunner
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.instructions import instruction_for, lacks_instruction
from mmexport.runtime.manifest import Sampling
from mmexport.runtime.media import embeddings
from mmexport.runtime.media.planning import Media, check_kinds
from mmexport.runtime.messages import Turn
from mmexport.runtime.probes import replay
from mmexport.runtime.prompt import Prompter
from mmexport.runtime.request import Request
from mmexport.runtime.result import Answer
from mmexport.runtime.runner import Runner
from mmexport.runtime.scheduler import Scheduler
from mmexport.runtime.states import StateRunner
from mmexport.runtime.template import load_tokenizer
from mmexport.runtime.tower import TowerRunner


def _prove(runner: Runner, bundle: Bundle, cache: Mapping[str, Tensor] | None = None) -> None:
    check = replay(runner, bundle, f"{runner.component.name} probe", cache)
    if check.failed:
        raise MMExportError(
            f"this bundle gives wrong results on this GPU, so it will not answer: {check}"
        )


def _load_tower(backend: Backend, bundle: Bundle, prove: bool) -> Runner:
    runner = Runner(backend, bundle, bundle.manifest.tower)
    if prove:
        _prove(runner, bundle)
    return runner


class LoadedModel:
    """`prove` makes each component reproduce its probe first: the build may not have run it."""

    def __init__(self, bundle: Bundle, backend: Backend, prove: bool = False) -> None:
        self.manifest = manifest = bundle.manifest
        self.memory = backend.memory
        self.tokenizer = load_tokenizer(bundle.file(TOKENIZER_FILE))
        self.prompter = Prompter(manifest, self.tokenizer)
        load_tower = partial(_load_tower, backend, bundle, prove)
        self.tower = TowerRunner(backend, manifest.tower, load_tower)
        self._bundle, self._backend, self._prove = bundle, backend, prove
        self._lock = threading.Lock()  # held while any graph runs

    @cached_property
    def decoder(self) -> DecoderRunner:
        self.manifest.require_text()
        runners = [Runner(self._backend, self._bundle, each) for each in self.manifest.decoders]
        decoder = DecoderRunner(self.manifest, *runners)
        for runner in runners if self._prove else ():
            _prove(runner, self._bundle, decoder.cache.slots(0))
        return decoder

    @cached_property
    def state_runner(self) -> StateRunner:
        runner = Runner(self._backend, self._bundle, self.manifest.decoder)
        states = StateRunner(runner, self.manifest)
        if self._prove:
            _prove(runner, self._bundle, states.cache.slots(0))
        return states

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.tower, self.decoder, self.manifest.limits.max_batch, self._lock)

    def preload(self, tower: bool, decoder: bool) -> None:
        if tower:
            _ = self.tower.runner
        if decoder:
            _ = self._scheduler if self.manifest.writes_text else self.state_runner

    def request(
        self, turns: Sequence[Turn], sampling: Sampling, template: str | None = None
    ) -> Request:
        """Checks the prompt and starts the request's clock."""
        started = time.perf_counter()
        prompt = self.prompter(turns, template)
        room = self.manifest.limits.max_context - len(prompt)
        return Request(prompt, sampling, self.tokenizer, room, started)

    def answer(
        self,
        turns: Sequence[Turn],
        sampling: Sampling,
        template: str | None = None,
        translate_to: str | None = None,
    ) -> Answer:
        """Audio that comes with no text is transcribed, or translated, piece by piece."""
        scheduler, specs = self._scheduler, self.manifest.media
        *earlier, last = turns
        check_kinds(specs, last.media)
        if specs.audio is None or not lacks_instruction(last):
            if translate_to is not None:
                raise MMExportError("a language to translate to needs audio, and no prompt")
            return scheduler.answer(self.request(turns, sampling, template))
        instruction = instruction_for(specs.audio, translate_to)

        def request_for(audio: Media) -> Request:
            question = replace(last, parts=(audio, instruction))
            return self.request([*earlier, question], sampling, template)

        pieces = transcription.cut(specs.audio, last.media)
        return transcription.transcribe(pieces, request_for, scheduler)

    def encode(self, turns: Sequence[Turn]) -> dict[str, Array]:
        prompt, arrays = self.prompter(turns), {}
        if self.manifest.writes_text and not prompt.media:
            kinds = " or ".join(self.manifest.media.kinds)
            raise MMExportError(f"there is nothing to encode: this model needs {kinds} input")
        with self._lock:
            if (rows := self.tower.encode(prompt.media)) is not None:
                arrays[embeddings.ROWS] = self.memory.read(rows)[0].astype(np.float32)
                arrays |= embeddings.describe(self.manifest.media, prompt.media)
            if not self.manifest.writes_text:
                arrays |= self.state_runner.states(prompt, rows)
        return arrays
