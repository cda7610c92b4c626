"""`Pipeline`: the public Python interface for running a bundle."""

import os
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from typing_extensions import Unpack

from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.errors import CancelledError, MMExportError
from mmexport.runtime.executor.calls import Call, CancelToken, LoadedModel
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import Messages, read_messages, single_question
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.result import Answer, Delta, Logprob, Result, Segment, ToolCall, finish
from mmexport.runtime.sampling.params import Settings, resolve_params
from mmexport.runtime.utils import Array

__all__ = ["CancelToken", "Logprob", "Pipeline", "Result", "Segment", "ToolCall"]


class Keywords(Settings, total=False):
    """A request's settings, and the two ways to stop it early."""

    timeout: float | None  # in seconds, from the call
    cancel: CancelToken | None


class Pipeline(LoadedModel):
    """Answers chat messages with a bundle. Thread-safe."""

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        target: str | None = None,
        tower_backend: str | None = None,
        decoder_backend: str | None = None,
        devices: Sequence[int] | None = None,
        max_queue: int | None = None,
        prefix_cache: int | str | None = None,
        tower_cache: int | str | None = None,
        draft_tokens: int | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        options = LoadOptions.of(
            target=target,
            tower_backend=tower_backend,
            decoder_backend=decoder_backend,
            devices=devices,
            max_queue=max_queue,
            prefix_cache=prefix_cache,
            tower_cache=tower_cache,
            draft_tokens=draft_tokens,
            adapters=adapters,
        )
        opened = Bundle.open(bundle)
        opened.manifest.require_decoder()
        super().__init__(Executor.load(opened, options))

    @property
    def target(self) -> str:
        """The target that runs the decoder."""
        return str(self._selected.decoder)

    @property
    def tower_backend(self) -> str:
        """The target that runs the tower."""
        return str(self._selected.tower)

    def generate(
        self, messages: Messages, *, template: str | None = None, **settings: Unpack[Keywords]
    ) -> Result:
        """Answer the messages, and return when the answer is complete."""
        with closing(self._call(settings)) as call:
            return call.run(lambda: finish(self._answer(call, messages, settings, template)))

    async def agenerate(
        self, messages: Messages, *, template: str | None = None, **settings: Unpack[Keywords]
    ) -> Result:
        """`generate` for asyncio. Cancelling its task stops the work."""
        with closing(self._call(settings)) as call:
            return await call.arun(lambda: finish(self._answer(call, messages, settings, template)))

    def stream(
        self,
        messages: Messages,
        *,
        template: str | None = None,
        on_reasoning: Callable[[str], object] | None = None,
        **settings: Unpack[Keywords],
    ) -> Generator[str, None, object]:
        """Yield the answer in pieces of whole characters. Any thread may close it, to cancel.

        A thinking model's reasoning goes to `on_reasoning`, piece by piece, before the answer.
        """
        _require_one_text(settings)
        call = self._call(settings)
        try:
            answer = call.run(lambda: self._answer(call, messages, settings, template, waits=False))
        except BaseException:
            call.close()
            raise
        return _Stream(answer, call, on_reasoning)

    async def astream(
        self,
        messages: Messages,
        *,
        template: str | None = None,
        on_reasoning: Callable[[str], object] | None = None,
        **settings: Unpack[Keywords],
    ) -> AsyncGenerator[str, None]:
        """`stream` for asyncio. Closing it, or cancelling its task, stops the work."""
        _require_one_text(settings)
        with closing(self._call(settings)) as call:
            answer = await call.arun(lambda: self._answer(call, messages, settings, template))
            while delta := await call.arun(lambda: next(answer, None)):
                if text := _text_of(delta, on_reasoning):
                    yield text

    def transcribe(
        self,
        audio: object,
        *,
        translate_to: str | None = None,
        sampling_rate: int | None = None,
        allow_partial: bool = False,
        system: str | None = None,
        **settings: Unpack[Keywords],
    ) -> Result:
        """Transcribe a recording of any length. The result's `segments` are its timed pieces."""
        turns = _only_audio(audio, sampling_rate, allow_partial, system)
        with closing(self._call(settings)) as call:
            return call.run(lambda: finish(self._answer(call, turns, settings, None, translate_to)))

    async def atranscribe(
        self,
        audio: object,
        *,
        translate_to: str | None = None,
        sampling_rate: int | None = None,
        allow_partial: bool = False,
        system: str | None = None,
        **settings: Unpack[Keywords],
    ) -> Result:
        """`transcribe` for asyncio. Cancelling its task stops the work."""
        turns = _only_audio(audio, sampling_rate, allow_partial, system)
        with closing(self._call(settings)) as call:
            return await call.arun(
                lambda: finish(self._answer(call, turns, settings, None, translate_to))
            )

    def encode(
        self, messages: Messages, *, timeout: float | None = None, cancel: CancelToken | None = None
    ) -> dict[str, Array]:
        """The embeddings of the messages' media, and hidden states if the model gives them."""
        with closing(Call(self, timeout, cancel)) as call:
            return call.run(lambda: self._encode(call, messages))

    async def aencode(
        self, messages: Messages, *, timeout: float | None = None, cancel: CancelToken | None = None
    ) -> dict[str, Array]:
        """`encode` for asyncio. Cancelling its task stops the work."""
        with closing(Call(self, timeout, cancel)) as call:
            return await call.arun(lambda: self._encode(call, messages))

    def _call(self, settings: Keywords) -> Call:
        """Starts a call, and takes its two keywords out of `settings`."""
        return Call(self, settings.pop("timeout", None), settings.pop("cancel", None))

    def _answer(
        self,
        call: Call,
        messages: Messages,
        settings: Settings,
        template: str | None,
        translate_to: str | None = None,
        waits: bool = True,
    ) -> Answer:
        """Only an answer that is about to be read `waits`: an unread one must not hold a turn."""
        sampling = resolve_params(self._executor.manifest.sampling, settings)
        if waits:
            call.take_turn()
        turns = read_messages(messages)
        return self._executor.answer(turns, sampling, template, translate_to, call.ticket)

    def _encode(self, call: Call, messages: Messages) -> dict[str, Array]:
        call.take_turn()
        return self._executor.encode(read_messages(messages), call.ticket)


def _only_audio(
    audio: object, sampling_rate: int | None, allow_partial: bool, system: str | None
) -> Messages:
    part = {"type": "audio", "audio": audio, "sampling_rate": sampling_rate}
    return single_question(None, [part | {"allow_partial": allow_partial}], system)


def _require_one_text(settings: Settings) -> None:
    if (settings.get("n") or 1) != 1 or (
        settings.get("tools") and settings.get("tool_choice") != "none"
    ):
        raise MMExportError("a stream is the text of one answer: use generate for n and tools")


def _text_of(delta: Delta, on_reasoning: Callable[[str], object] | None) -> str:
    if delta.reasoning and on_reasoning:
        on_reasoning(delta.reasoning)
    return delta.text


class _Stream(Generator[str, None, None]):
    """An answer's text. Unlike a plain generator, it can be closed while a thread waits on it."""

    def __init__(
        self, answer: Answer, call: Call, on_reasoning: Callable[[str], object] | None
    ) -> None:
        self._answer: Answer | None = answer
        self._call, self._on_reasoning = call, on_reasoning

    def send(self, _: None) -> str:
        try:
            while self._answer and (delta := self._call.run(self._next)):
                if text := _text_of(delta, self._on_reasoning):
                    return text
        except BaseException as error:
            if self._answer or not isinstance(error, CancelledError):  # else `close` cancelled it
                self.close()
                raise
        self.close()
        raise StopIteration

    def throw(self, *error: Any) -> str:
        self.close()
        return super().throw(*error)

    def close(self) -> None:
        self._answer = None  # Python closes it, once no thread is reading it
        self._call.close()

    def __del__(self) -> None:
        self.close()

    def _next(self) -> Delta | None:
        return next(self._answer or iter(()), None)
