"""A bundle loaded on a backend."""

import time
from collections.abc import Generator

from mmexport.runtime.backends import first_usable, open_backend
from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.bundle import TOKENIZER_FILE, Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.decoder import DecoderRunner
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Sampling
from mmexport.runtime.messages import Messages, read_messages
from mmexport.runtime.probes import replay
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


def built_targets(bundle: Bundle, wanted: str | None) -> list[Target]:
    """The wanted target alone, or else all of the bundle's, fastest first."""
    built = bundle.manifest.targets
    if targets := [target for target in built if wanted in (None, target)]:
        return targets
    raise MMExportError(
        f"this bundle was built for {', '.join(built)}, not {wanted}: "
        "choose one of those, or rebuild with that --target"
    )


def choose_target(bundle: Bundle, wanted: str | None) -> Target:
    """A wanted target never falls back to another."""
    return first_usable(built_targets(bundle, wanted))


def load_model(bundle: Bundle, target: Target) -> LoadedModel:
    """A GPU must reproduce the probes before it answers: the build may never have seen it."""
    model = LoadedModel(bundle, open_backend(target))
    if target != Target.CPU:
        for check in (
            replay(model.tower.runner, bundle, "tower probe"),
            replay(model.decoder.runner, bundle, "decoder probe", model.decoder.cache_of(0)),
        ):
            if check.failed:
                raise MMExportError(
                    f"{target} gives wrong results on this GPU, so it will not answer: {check}"
                )
    return model
