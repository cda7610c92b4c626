"""Sample requests: a user's folder or JSONL file to calibrate on, or a built-in one."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import TypeVar

from mmexport.runtime.bundle.preprocessing import MediaSpecs
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.transcription import (
    cut_recordings,
    instruction_for,
    lacks_instruction,
)
from mmexport.runtime.inputs.json_requests import Line, read_lines
from mmexport.runtime.inputs.messages import Messages, Turn, read_messages, single_question
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.io.image import open_images
from mmexport.runtime.media.io.names import kind_by_name
from mmexport.runtime.media.processors.image_ops import sample_image
from mmexport.runtime.media.processors.mel import sample_audio
from mmexport.runtime.media.processors.registry import Processors, check_kinds

HELD_OUT_SHARE, MOST_HELD_OUT = 1 / 4, 16
QUESTIONS = (
    "Describe this {} in detail.",
    "What is in this {}? Read out any text, and explain what is going on.",
    "List the things that you see in this {}, with their colours and positions.",
    "Write a short story about this {}.",
)
Item = TypeVar("Item")

AUDIO_TOKENS = 512  # the room for a recording, of which only the start is used
PROMPT = "Describe this image in detail."


@dataclass(frozen=True)
class Sample:
    """One calibration request. Its media is decoded on each use rather than kept in memory."""

    label: str
    messages: Callable[[], Messages]
    folder: Path | None = None  # the base of relative media paths

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except MMExportError as error:
            raise MMExportError(f"bad calibration sample at {self.label}: {error}") from error

    @property
    def has_media(self) -> bool:
        with self.named_in_errors():
            return any(turn.media for turn in read_messages(self.messages(), self.folder))

    def turns(self, specs: MediaSpecs) -> list[Turn]:
        """The conversation without any final answer, since the model generates its own."""
        turns = read_messages(self.messages(), self.folder)
        if turns[-1].role == "assistant" and len(turns) > 1:
            turns.pop()
        media = [item for turn in turns for item in turn.media]
        check_kinds(specs, media)
        if any(isinstance(item, Embedded) for item in media):
            raise MMExportError("embeddings skip the tower: give the media itself")
        if (audio := Processors(specs).audio) and lacks_instruction(turns[-1]):
            first = next(cut_recordings(audio, turns[-1].media, AUDIO_TOKENS))
            turns[-1] = replace(turns[-1], parts=(first.audio, *instruction_for(audio, None)))
        return turns


def read_samples(path: Path, specs: MediaSpecs, most: int) -> list[Sample]:
    """Read up to `most` samples, evenly spaced through the folder or file."""
    if path.is_dir():
        files = _spread(
            [file for file in sorted(path.rglob("*")) if _kind(file, path, specs)], most
        )
        if not files:
            raise MMExportError(f"{path} holds no {' or '.join(specs.kinds)} files to calibrate on")
        return [
            _ask_about(file, _kind(file, path, specs), question)
            for file, question in zip(files, cycle(QUESTIONS))
        ]
    if not path.exists() or kind_by_name(path):
        raise MMExportError(f"--calibration is {path}: give a folder of media, or a JSONL file")
    count = 0
    for line in read_lines(path):
        with _sample_at(line).named_in_errors():
            line.request()
        count += 1
    if not count:
        raise MMExportError(f"{path} holds no requests to calibrate on")
    chosen = set(_spread(range(count), most))
    return [_sample_at(line) for index, line in enumerate(read_lines(path)) if index in chosen]


def hold_out(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Split into calibration and held-out samples. The latter have media, to test the tower."""
    with_media = [sample for sample in samples if sample.has_media]
    if len(with_media) == 1:
        raise MMExportError("there is one calibration sample with media: the report needs another")
    count = min(max(round(len(with_media) * HELD_OUT_SHARE), 1), MOST_HELD_OUT, len(with_media))
    # Chosen at random: evenly spaced samples could all have the same built-in question.
    held = random.Random(0).sample(with_media, count)
    return [sample for sample in samples if sample not in held], held


def _spread(items: Sequence[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def _sample_at(line: Line) -> Sample:
    return Sample(str(line), lambda: line.request()["messages"], line.file.parent)


def _ask_about(file: Path, kind: str | None, question: str) -> Sample:
    prompt = None if kind == "audio" else question.format(kind)

    def messages() -> Messages:
        # Only a scan's first page, since the model may take one image, or have no room for all.
        media = next(open_images(file, "a folder")).read() if kind == "image" else file
        return single_question(prompt, [{str(kind): media}])

    return Sample(str(file), messages)


def _kind(file: Path, root: Path, specs: MediaSpecs) -> str | None:
    """A file's kind of media, or None if the file is hidden or the model cannot take it."""
    if not file.is_file() or any(part.startswith(".") for part in file.relative_to(root).parts):
        return None
    kind = kind_by_name(file)
    kind = "audio" if kind == "video" and specs.audio else kind
    return kind if kind in specs.kinds else None


def request_or_sample(
    specs: MediaSpecs,
    prompt: str | None,
    media: Sequence[Mapping[str, object]],
    system: str | None = None,
) -> Messages:
    if prompt is not None:
        return single_question(prompt, media, system)
    if (audio := Processors(specs).audio) is None:
        return single_question(PROMPT, media or [{"image": sample_image()}], system)
    samples = sample_audio(audio.spec.sampling_rate)
    return single_question(audio.transcribe, media or [{"audio": samples}], system)
