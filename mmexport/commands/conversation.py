"""What `chat` remembers: the turns so far, and the files attached to the next message."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mmexport.runtime.bundle.preprocessing import Kind
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.executor.transcription import lacks_instruction
from mmexport.runtime.inputs.messages import Turn, read_parts, read_text
from mmexport.runtime.media.processors.registry import Media, check_kinds
from mmexport.runtime.result import Delta, Result, finish
from mmexport.runtime.sampling.params import SamplingParams


class Attachments:
    """Files that wait for a message. Each is opened when it is added, so a bad one fails then."""

    def __init__(self, fps: float | None, max_frames: int | None, allow_partial: bool) -> None:
        self._frames, self._allow_partial = {"fps": fps, "max_frames": max_frames}, allow_partial
        self.media: list[Media] = []
        self.names: list[str] = []

    def add(
        self,
        files: Mapping[Kind, Sequence[Path]],
        pages: str | None,
        check: Callable[[Sequence[Media]], None] = lambda _: None,
    ) -> None:
        """Add all of the files or none. `check` sees the media that would then be attached."""
        paths = [(kind, path) for kind, own in files.items() for path in own]
        if pages is not None and not files.get("image"):
            raise MMExportError("--pages is for a PDF or a TIFF: attach one as an image")
        options: dict[str, Mapping[str, object]] = {
            "image": {"pages": pages},
            "video": self._frames,
        }
        parts = {
            f"attachment {number}": {
                kind: path,
                "allow_partial": self._allow_partial,
                **options.get(kind, {}),
            }
            for number, (kind, path) in enumerate(paths, 1)
        }
        media = [*self.media, *(each for each in read_parts(parts) if not isinstance(each, str))]
        check(media)
        self.media, self.names = media, [*self.names, *(path.name for _, path in paths)]

    def clear(self) -> None:
        self.media, self.names = [], []


class Conversation:
    """Sends all turns with each message. The prefix cache spares the work on the earlier ones."""

    def __init__(
        self,
        model: Executor,
        sampling: SamplingParams,
        system: str | None,
        attachments: Attachments,
    ) -> None:
        self.model, self.attachments, self._sampling = model, attachments, sampling
        self._system = [] if system is None else [_text_turn("system", system)]
        self.turns: list[Turn] = []  # questions and answers, in pairs

    def attach(self, kind: Kind, paths: Sequence[Path], pages: str | None) -> None:
        earlier = [item for turn in self.turns for item in turn.media]
        specs = self.model.manifest.media
        self.attachments.add(
            {kind: paths}, pages, lambda media: check_kinds(specs, [*earlier, *media])
        )

    def ask(self, text: str, ticket: Ticket, on_delta: Callable[[Delta], object]) -> Result:
        """Send a message with the attachments. Whatever was written of the answer is kept.

        If nothing was, the conversation and the attachments stay as they were.
        """
        question = _text_turn("user", text)
        if media := self.attachments.media:
            question = Turn("user", (*media, *filter(None, question.parts)))
        # A recording may be far longer than the context, so its transcript stands alone.
        is_transcript = lacks_instruction(question)
        if is_transcript and not self.model.manifest.media.audio:
            raise MMExportError("the attachments need a question: type one, or /detach them")
        turns, pieces = [*self._system, *([] if is_transcript else self.turns), question], []

        def keep(delta: Delta) -> None:
            pieces.append(delta.text)
            on_delta(delta)

        try:
            result = finish(self.model.answer(turns, self._sampling, ticket=ticket), keep)
            if is_transcript:
                self.attachments.clear()
            return result
        finally:
            # Where an answer begins with a space, the template writes that space itself.
            if (answer := "".join(pieces).removeprefix(" ")).strip() and not is_transcript:
                self.turns += [question, _text_turn("assistant", answer)]
                self.attachments.clear()

    def undo(self) -> None:
        if not self.turns:
            raise MMExportError("there is nothing to undo")
        del self.turns[-2:]

    def clear(self) -> None:
        self.turns = []
        self.attachments.clear()


def _text_turn(role: str, text: str) -> Turn:
    return Turn(role, (read_text(text, f"the {role} message"),), is_plain=True)
