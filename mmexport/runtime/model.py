"""A bundle loaded on a backend."""

import time
from collections.abc import Generator

from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.bundle import TOKENIZER_FILE, Bundle
from mmexport.runtime.decoder import DecoderRunner
from mmexport.runtime.manifest import Sampling
from mmexport.runtime.messages import Messages, read_messages
from mmexport.runtime.prompt import Prompter
from mmexport.runtime.request import Request, Result
from mmexport.runtime.runner import Runner
from mmexport.runtime.scheduler import Scheduler
from mmexport.runtime.template import load_tokenizer
from mmexport.runtime.tower import TowerRunner


class LoadedModel:
    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.manifest = manifest = bundle.manifest
        self.memory = backend.memory
        self.tokenizer = load_tokenizer(bundle.file(TOKENIZER_FILE))
        self.prompter = Prompter(manifest, self.tokenizer)
        self.tower = TowerRunner(Runner(backend, bundle, manifest.tower))
        self.decoder = DecoderRunner(Runner(backend, bundle, manifest.decoder), manifest)
        self._scheduler = Scheduler(self.tower, self.decoder, manifest.limits.max_batch)

    def request(self, messages: Messages, sampling: Sampling) -> Request:
        """Checks the messages and starts the request's clock."""
        started = time.perf_counter()
        prompt = self.prompter(read_messages(messages))
        room = self.manifest.limits.max_context - len(prompt)
        return Request(prompt, sampling, self.tokenizer, room, started)

    def stream(self, request: Request) -> Generator[str, None, None]:
        return self._scheduler.stream(request)

    def complete(self, request: Request) -> Result:
        for _ in self.stream(request):
            pass
        assert request.result is not None
        return request.result
