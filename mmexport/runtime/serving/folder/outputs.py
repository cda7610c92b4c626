"""Where a batch's answers go: into one table, or into a file for each input."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.serving.folder.journal import Journal
from mmexport.runtime.serving.folder.tables import (
    CUT_OFF,
    Row,
    csv_lines,
    encoded,
    exceeds,
    fields_of,
    jsonl_lines,
)
from mmexport.runtime.serving.folder.tasks import Input, Task
from mmexport.runtime.serving.subtitles import SUBTITLES, subtitles

TABLES = ("csv", "jsonl")
# A form feed is how pdftotext and printers mark a new page.
_BETWEEN_PAGES = {"txt": "\f", "md": "\n"}
FORMATS = (*TABLES, *_BETWEEN_PAGES, *SUBTITLES)


def format_of(path: Path, given: str | None) -> str:
    """The format to write, from --format or else from the output's name."""
    suffix = "" if path.is_dir() else path.suffix.lower().removeprefix(".")
    if given not in (None, *FORMATS):
        raise MMExportError(f"--format is {given!r:.80}: use one of {', '.join(FORMATS)}")
    kind = given or (suffix if suffix in TABLES else "txt")
    if kind in TABLES and path.is_dir():
        raise MMExportError(f"-o is the folder {path}, and {kind} is one file: name that file")
    is_file_name = suffix in (*FORMATS, "json", "tsv", "xls", "xlsx", "pdf", "html", "docx")
    if kind not in TABLES and (is_file_name or path.is_file()):
        raise MMExportError(
            f"-o is {path}: name a .csv or .jsonl file for a table, or a folder for a file for "
            f"each input, in the --format {', '.join(FORMATS[len(TABLES) :])}"
        )
    return kind


def journal_path(path: Path, kind: str) -> Path:
    return path.with_name(f"{path.name}.journal") if kind in TABLES else path / "mmexport.journal"


class Output(ABC):
    def __init__(
        self, path: Path, kind: str, journal: Journal, schema: Mapping[str, Any] | None
    ) -> None:
        self._path, self._kind, self._journal, self._schema = path, kind, journal, schema
        self.notes: list[str] = []  # for the user

    def row_of(self, task: Task) -> Row:
        row: Row = {"file": str(task.input.found.path), "page": task.page}
        if task.error or task.key is None:
            return row | {"error": task.error}
        row = row | self._journal[task.key] | row  # the file may have had another name then
        del row["key"]
        if self._schema is not None:
            try:
                row["data"] = json.loads(row["text"])
            except ValueError as error:
                is_cut = row["finish_reason"] == "length"
                row["error"] = CUT_OFF if is_cut else f"the answer is not JSON: {error}"
        return row

    def _set_aside(self, path: Path, held: Sequence[str], coming: Sequence[str]) -> None:
        """Copies an output that holds answers which its new content will lack."""
        # An answer that was cut off, whose key has a second part, is improved and not lost.
        earlier, now = ({key.partition("-")[0] for key in keys} for keys in (held, coming))
        if gone := len(earlier - now):
            names = (path.with_stem(f"{path.stem}.replaced-{n}") for n in count(1))
            copy = shutil.copy2(path, next(name for name in names if not name.exists()))
            self.notes.append(f"{gone:,} earlier answers no longer apply, and are kept in {copy}")

    @abstractmethod
    def plan(self, inputs: Sequence[Input]) -> list[Input]:
        """Returns the inputs that are to be answered."""

    @abstractmethod
    def on_complete(self, item: Input) -> None:
        """Called when each of a file's tasks has an answer or an error."""

    @abstractmethod
    def close(self) -> None:
        """Called when a run ends, or is interrupted."""


class Table(Output):
    def plan(self, inputs: Sequence[Input]) -> list[Input]:
        self._inputs = inputs
        self._earlier_keys()
        return list(inputs)

    def on_complete(self, item: Input) -> None:
        pass

    def close(self) -> None:
        tasks = [task for item in self._inputs for task in item.tasks if task.key or task.error]
        if not tasks:
            return
        keys = [task.key for task in tasks if task.key]
        self._set_aside(self._path, self._earlier_keys(), keys)
        rows, fields = map(self.row_of, tasks), fields_of(self._schema)
        if self._kind == "csv":
            with_text = not fields or exceeds(map(self.row_of, tasks), fields)
            lines = csv_lines(rows, fields, with_text)
        else:
            lines = jsonl_lines(rows)
        self._journal.write(self._path, lines, keys)

    def _earlier_keys(self) -> list[str]:
        if not self._path.exists() or not self._path.stat().st_size:
            return []
        if (keys := self._journal.keys_in(self._path)) is None:
            raise MMExportError(
                f"{self._path} was edited, or not written by this command, so it was left alone: "
                "rename or delete it, and run the command again"
            )
        return keys


class Folder(Output):
    """A file appears only once it is whole, and one that the user has edited is left alone."""

    def plan(self, inputs: Sequence[Input]) -> list[Input]:
        self._paths = dict(zip(inputs, self._paths_for(inputs), strict=True))
        return [item for item in inputs if self._is_wanted(item)]

    def on_complete(self, item: Input) -> None:
        keys = [task.key for task in item.tasks if task.key and "error" not in self.row_of(task)]
        if len(keys) < len(item.tasks) or not self._is_wanted(item):
            return
        path = self._paths[item]
        try:
            if (held := self._journal.keys_in(path)) != keys:
                self._set_aside(path, held or (), keys)
                self._journal.write(path, map(encoded, self._texts_of(item)), keys)
        except OSError as error:
            item.tasks[0].error = f"cannot write {path}: {error.strerror}"

    def close(self) -> None:
        pass

    def _is_wanted(self, item: Input) -> bool:
        path = self._paths[item]
        if not os.path.exists(path) or self._journal.keys_in(path) is not None:  # noqa: PTH110
            return True
        if self._journal.is_own(path):
            self.notes.append(
                f"{path} was edited, so it is kept: delete it to have it written anew"
            )
            return False
        reason = f"{path} was not written by this command, so it was left alone: move or delete it"
        item.tasks = [Task(item, error=reason)]
        return True

    def _texts_of(self, item: Input) -> Iterator[str]:
        for index, row in enumerate(map(self.row_of, item.tasks)):
            if self._kind in SUBTITLES:
                cues = (
                    (each["start"], each["end"], each["text"]) for each in row.get("segments", ())
                )
                yield subtitles(cues, self._kind)
            else:
                text = row["text"].strip().replace("\f", "\n")
                yield f"{_BETWEEN_PAGES[self._kind] if index else ''}{text}\n"

    def _paths_for(self, inputs: Sequence[Input]) -> Iterator[Path]:
        """talk.mp4 gives talk.srt, as players expect. a.pdf beside a.png gives a.pdf.txt."""
        names = [item.found.relative for item in inputs]
        stems = Counter(str(name.with_suffix("")).casefold() for name in names)
        taken: set[str] = set()  # some file systems ignore case
        for name in names:
            short = str(name.with_suffix(""))
            stem = short if stems[short.casefold()] == 1 else str(name)
            numbered = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
            free = next(each for each in numbered if each.casefold() not in taken)
            taken.add(free.casefold())
            before = self._path / f"{short}.{self._kind}"
            if stem != short and self._journal.is_own(before) and before.exists():
                self.notes.append(f"{before} is kept, but {name} now gives {free}.{self._kind}")
            yield self._path / f"{free}.{self._kind}"
