"""The journal of a batch: every answer so far, from which its outputs are written.

It is only appended to, so a run that is killed loses no answer. Answers are found by a digest of
all that they depend on, and stay on disk until they are needed.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmexport.runtime.disk_cache import digest_of
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import copy_permissions, overwriting

Entry = dict[str, Any]

_HEADER = b'{"mmexport_journal": 1}\n'


class Journal:
    def __init__(self, path: Path, output: Path) -> None:
        """The caller holds the lock on `output`."""
        self.path = path
        self._answers: dict[str, int] = {}  # where each key's line starts
        self._written: dict[str, dict[str, int]] = {}  # the same, by an output's name and digest
        is_new = not path.exists()
        self._file = path.open("a+b")
        try:
            if is_new and output.is_file():
                copy_permissions(output, path)
            self._index()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def __contains__(self, key: str) -> bool:
        return key in self._answers

    def __getitem__(self, key: str) -> Entry:
        return self._entry_at(self._answers[key])

    def add(self, key: str, answer: Entry) -> None:
        self._append({"key": key, **answer})

    def is_own(self, path: Path) -> bool:
        """Whether a file is this journal, or one of its outputs."""
        return (name := self._name_of(path)) == self.path.name or name in self._written

    def keys_in(self, path: Path) -> list[str] | None:
        """The answers that an output holds, or None if it is not as this journal wrote it."""
        versions = self._written.get(self._name_of(path), {})
        start = versions.get(digest_of(path)) if versions and path.is_file() else None
        return None if start is None else self._entry_at(start)["keys"]

    def write(self, path: Path, content: Iterable[bytes], keys: list[str]) -> None:
        """Replaces an output. It is recorded first, in case the run is killed in between."""
        with overwriting(path) as file:
            file.writelines(content)
            file.flush()
            name, digest = self._name_of(path), digest_of(Path(file.name), afresh=True)
            start = self._written.get(name, {}).get(digest)
            if start is None or self._entry_at(start)["keys"] != keys:
                self._append({"output": name, "digest": digest, "keys": keys})

    def _name_of(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.path.parent)).as_posix()

    def _entry_at(self, start: int) -> Entry:
        self._file.seek(start)
        entry: Entry = json.loads(self._file.readline())
        return entry

    def _append(self, entry: Entry) -> None:
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(f"{json.dumps(entry)}\n".encode())
        self._file.flush()
        os.fsync(self._file.fileno())
        self._note(entry, start)

    def _note(self, entry: object, start: int) -> None:
        match entry:
            case {"key": str(key), "text": str()}:
                self._answers[key] = start
            case {"output": str(name), "digest": str(digest), "keys": list()}:
                self._written.setdefault(name, {})[digest] = start

    def _index(self) -> None:
        self._file.seek(0)
        if not _HEADER.startswith(self._file.readline(len(_HEADER))):
            raise MMExportError(
                f"{self.path} is not a journal of this mmexport, so it was left alone: choose "
                "another -o"
            )
        start = self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):  # a killed run left it unfinished
                break
            with suppress(ValueError):  # a line that a power cut damaged is answered again
                self._note(json.loads(line), start)
            start += len(line)
        self._file.truncate(start)
        if not start:
            self._file.write(_HEADER)
            self._file.flush()
