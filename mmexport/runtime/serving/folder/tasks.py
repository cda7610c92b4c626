"""Turns each file into tasks, one for each page or for the whole file, and answers them."""

import errno
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.preprocessing import Kind
from mmexport.runtime.disk_cache import digest_of_input
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_messages, single_question
from mmexport.runtime.media.io.audio import load_audio
from mmexport.runtime.media.io.image import UnreadImage, open_pages
from mmexport.runtime.media.io.names import kind_by_name
from mmexport.runtime.media.io.page_ranges import PageRanges
from mmexport.runtime.media.io.pdf import PdfPage, is_pdf
from mmexport.runtime.media.io.sources import unreadable
from mmexport.runtime.result import finish
from mmexport.runtime.sampling.params import SamplingParams
from mmexport.runtime.serving.folder.discovery import Found
from mmexport.runtime.serving.folder.journal import Entry, Journal
from mmexport.runtime.serving.result_keys import digest_of_model, digests_of_adapter
from mmexport.runtime.utils import key_of, stamp_of


@dataclass(frozen=True)
class Question:
    """What is asked about every file."""

    prompt: str | None  # without one, recordings are transcribed
    settings: SamplingParams
    system: str | None = None
    template: str | None = None
    adapter: Path | None = None
    allow_partial: bool = False
    pages: PageRanges = field(default_factory=PageRanges)
    joins_pages: bool = False  # whether a file's pages go into one prompt
    fps: float | None = None
    max_frames: int | None = None
    translate_to: str | None = None
    segment_seconds: float | None = None


@dataclass(eq=False, slots=True)
class Input:
    """A file, with its tasks in order."""

    found: Found
    kind: Kind
    stamp: tuple[int, ...] = ()
    tasks: list["Task"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Task:
    input: Input
    page: int | None = None
    pictures: tuple[UnreadImage | PdfPage, ...] = ()  # not decoded yet
    digest: str = ""  # of all that its answer depends on, but for the limit on its length
    key: str | None = None  # of its answer in the journal, once there is one
    error: str | None = None


class Tasks:
    """Makes and answers the tasks of one question to one bundle."""

    def __init__(self, manifest: Manifest, question: Question, journal: Journal) -> None:
        self._kinds, self._question, self._journal = manifest.media.kinds, question, journal
        settings = question.settings.model_dump_json(
            exclude_defaults=True, exclude={"max_new_tokens", "adapter"}
        )
        shared = key_of(
            digest_of_model(manifest),
            question.adapter and digests_of_adapter(question.adapter),
            (question.prompt, question.system, question.template, settings),
        )
        self._digests: dict[Kind, str] = {
            "image": shared,
            "video": key_of(shared, question.fps, question.max_frames),
            "audio": key_of(shared, question.translate_to, question.segment_seconds),
        }

    def read(self, found: Found) -> Input | None:
        """A file's tasks, or None if the file is not meant for this model."""
        kind = self._kind_of(found.path)
        item = Input(found, kind or self._kinds[0])
        try:
            item.stamp = _stamp_of_readable(found.path)
            if "image" in self._kinds and is_pdf(found.path):
                kind = item.kind = "image"  # whatever its name
            if kind not in (None, *self._kinds):
                raise MMExportError(
                    f"this model takes no {kind}, only {' and '.join(self._kinds)} input"
                )
            item.tasks = self._tasks_of(item)
        except OSError as error:
            item.tasks = [Task(item, error=str(unreadable(str(found.path), error)))]
        except MMExportError as error:
            if kind not in self._kinds and not found.is_named:
                return None
            item.tasks = [Task(item, error=str(error))]
        return item

    def _kind_of(self, path: Path) -> Kind | None:
        kind = "image" if path.suffix.lower() == ".pdf" else kind_by_name(path)
        is_for_its_sound = kind == "video" and kind not in self._kinds and "audio" in self._kinds
        return "audio" if is_for_its_sound else kind

    def _tasks_of(self, item: Input) -> list[Task]:
        path, question = item.found.path, self._question
        tasks = [Task(item)]
        if not path.stat().st_size:
            raise MMExportError(f"{path} is empty")
        if item.kind == "audio":
            load_audio(path, "a file", None, question.allow_partial)  # which checks its header
        elif item.kind == "image":
            pages = tuple(open_pages(path, "a file", question.pages, question.allow_partial))
            tasks = [Task(item, each.number, (each,)) for each in pages]
            tasks = [Task(item, None, pages)] if question.joins_pages else tasks
        content = self._digests[item.kind], digest_of_input(path)
        for task in tasks:
            task.digest = key_of(content, [each.number for each in task.pictures])
            keys = self._key_for(task, is_cut_off=False), self._key_for(task, is_cut_off=True)
            task.key = next((key for key in keys if key in self._journal), None)
        return tasks

    def _key_for(self, task: Task, is_cut_off: bool) -> str:
        """With another limit on their length, only the answers that were cut off are redone."""
        limit = self._question.settings.max_new_tokens
        return f"{task.digest}-{limit}" if is_cut_off else task.digest

    def answer(self, model: Executor, task: Task, ticket: Ticket) -> tuple[Task, Entry | str]:
        """The answer, or else the error. For any thread."""
        question, path = self._question, task.input.found.path
        try:
            messages = single_question(question.prompt, self._parts_of(task), question.system)
            options = question.settings, question.template, question.translate_to
            result = finish(model.answer(read_messages(messages), *options, ticket))
            if stamp_of(path) != task.input.stamp:
                return task, f"{path} changed during the run: run the command again"
        except (MMExportError, OSError) as error:
            return task, str(error)
        except Exception as error:  # even a fault of ours should cost only its own task
            return task, repr(error)
        finally:
            ticket.close()
        segments = [
            {"start": each.start, "end": each.end, "text": each.text} for each in result.segments
        ]
        extras = {"reasoning": result.reasoning, "language": result.language, "segments": segments}
        entry = {"text": result.text, "finish_reason": result.finish_reason}
        return task, entry | {name: value for name, value in extras.items() if value}

    def record(self, task: Task, outcome: Entry | str) -> None:
        """Errors are not kept, so the next run tries again."""
        if isinstance(outcome, str):
            task.error = outcome
            return
        key = self._key_for(task, outcome["finish_reason"] == "length")
        self._journal.add(key, {"file": str(task.input.found.path), "page": task.page, **outcome})
        task.key = key

    def _parts_of(self, task: Task) -> list[dict[str, Any]]:
        question, path = self._question, task.input.found.path
        if task.input.kind == "video":
            frames = {"fps": question.fps, "max_frames": question.max_frames}
            return [{"video": path, "allow_partial": question.allow_partial, **frames}]
        if task.input.kind == "audio":
            recording = load_audio(path, "a file", None, question.allow_partial)
            if question.segment_seconds:
                recording = replace(recording, segment_seconds=question.segment_seconds)
            return [{"audio": recording}]
        return [{"image": picture} for picture in task.pictures]


def _stamp_of_readable(path: Path) -> tuple[int, ...]:
    stamp = stamp_of(path)
    if not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if not path.is_file():  # opening a pipe would wait for its writer
        raise MMExportError(f"{path} is not a regular file: save its content as one")
    return stamp
