"""`Pipeline`: the public Python interface for running a bundle."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from typing_extensions import Unpack

from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.errors import CancelledError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import Messages, read_messages, single_question
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.result import Answer, Logprob, Result, Segment, finish
from mmexport.runtime.sampling.params import Settings, resolve_params
from mmexport.runtime.utils import Array

__all__ = ["Logprob", "Pipeline", "Result", "Segment"]


class Pipeline:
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
        )
        opened = Bundle.open(bundle)
        opened.manifest.require_decoder()
        self._executor = Executor.load(opened, options)

    @property
    def target(self) -> str:
        """The target that runs the decoder."""
        return str(self._executor.selected.decoder)

    @property
    def tower_backend(self) -> str:
        """The target that runs the tower."""
        return str(self._executor.selected.tower)

    def generate(
        self, messages: Messages, *, template: str | None = None, **settings: Unpack[Settings]
    ) -> Result:
        """Answer the messages, and return when the answer is complete."""
        return finish(self._answer(messages, settings, template))

    def stream(
        self,
        messages: Messages,
        *,
        template: str | None = None,
        on_reasoning: Callable[[str], object] | None = None,
        **settings: Unpack[Settings],
    ) -> Generator[str, None, object]:
        """Yield the answer in pieces of whole characters. Any thread may close it, to cancel.

        A thinking model's reasoning goes to `on_reasoning`, piece by piece, before the answer.
        """
        ticket = self._executor.admission.unadmitted()
        return _Stream(
            self._answer(messages, settings, template, ticket=ticket), ticket, on_reasoning
        )

    def transcribe(
        self,
        audio: object,
        *,
        translate_to: str | None = None,
        sampling_rate: int | None = None,
        allow_partial: bool = False,
        system: str | None = None,
        **settings: Unpack[Settings],
    ) -> Result:
        """Transcribe a recording of any length. The result's `segments` are its timed pieces."""
        part = {"type": "audio", "audio": audio, "sampling_rate": sampling_rate}
        part["allow_partial"] = allow_partial
        return finish(
            self._answer(single_question(None, [part], system), settings, None, translate_to)
        )

    def encode(self, messages: Messages) -> dict[str, Array]:
        """The embeddings of the messages' media, and hidden states if the model gives them."""
        return self._executor.encode(read_messages(messages))

    def _answer(
        self,
        messages: Messages,
        settings: Settings,
        template: str | None,
        translate_to: str | None = None,
        ticket: Ticket | None = None,
    ) -> Answer:
        sampling = resolve_params(self._executor.manifest.sampling, settings)
        turns = read_messages(messages)
        return self._executor.answer(turns, sampling, template, translate_to, ticket)


def _texts_of(answer: Answer, on_reasoning: Callable[[str], object] | None) -> Iterator[str]:
    with closing(answer):
        for delta in answer:
            if delta.reasoning and on_reasoning:
                on_reasoning(delta.reasoning)
            if delta.text:
                yield delta.text


class _Stream(Generator[str, None, None]):
    """An answer's text. Unlike a plain generator, it can be closed while a thread waits on it."""

    def __init__(
        self, answer: Answer, ticket: Ticket, on_reasoning: Callable[[str], object] | None
    ) -> None:
        self._texts = _texts_of(answer, on_reasoning)
        self._ticket = ticket

    def send(self, _: None) -> str:
        try:
            return next(self._texts)
        except CancelledError:
            raise StopIteration from None

    def throw(self, *error: Any) -> str:
        self.close()
        return super().throw(*error)

    def close(self) -> None:
        # Python closes the answer itself, once no thread is reading it.
        self._texts = iter(())
        self._ticket.close()
