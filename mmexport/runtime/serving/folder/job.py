"""Runs one question over many files, resuming an earlier run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from mmexport.runtime import heap
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.serving.batch import answer_all, only_writer_of
from mmexport.runtime.serving.folder.discovery import Found
from mmexport.runtime.serving.folder.journal import Entry, Journal
from mmexport.runtime.serving.folder.outputs import TABLES, Folder, Table, journal_path
from mmexport.runtime.serving.folder.tasks import Input, Question, Task, Tasks
from mmexport.runtime.serving.result_file import check_output


@dataclass
class Summary:
    answered: int = 0
    cut_off: list[Task] = field(default_factory=list)  # among those answered
    failed: list[tuple[Task, str]] = field(default_factory=list)


class FolderJob:
    """Reads the files before the model loads, to fail early, and locks the output until closed."""

    def __init__(
        self, files: Iterable[Found], path: Path, kind: str, manifest: Manifest, question: Question
    ) -> None:
        journal_at, is_table = journal_path(path, kind), kind in TABLES
        if is_table:
            check_output(path)
        journal_at.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(only_writer_of(path, journal_at))
            journal = stack.enter_context(closing(Journal(journal_at, path)))
            schema = question.settings.json_schema
            self.output = (Table if is_table else Folder)(path, kind, journal, schema)
            self._tasks = Tasks(manifest, question, journal)
            self.skipped: list[Path] = []
            inputs = list(self._read(files, journal))
            if not inputs:
                raise MMExportError(
                    f"none of the {len(self.skipped):,} files is for this model, which takes "
                    f"{' and '.join(manifest.media.kinds)} input"
                )
            self.inputs = self.output.plan(inputs)
            self._open = stack.pop_all()

    def close(self) -> None:
        self._open.close()

    @property
    def tasks(self) -> list[Task]:
        return [task for item in self.inputs for task in item.tasks]

    @property
    def unanswered(self) -> list[Task]:
        return [task for task in self.tasks if not task.key and not task.error]

    def run(self, model: Executor | None, on_answer: Callable[[], object]) -> None:
        """Writes the output. `model` is needed only if some task is unanswered."""
        tasks = self.unanswered
        left = Counter(task.input for task in tasks)

        def record(outcome: tuple[Task, Entry | str]) -> None:
            self._tasks.record(*outcome)
            left[item := outcome[0].input] -= 1
            if not left[item]:
                self.output.on_complete(item)
            on_answer()
            heap.trim()

        with closing(self.output):
            for item in self.inputs:
                if not left[item]:
                    self.output.on_complete(item)
            if model is not None:
                answer_all(model, tasks, partial(self._tasks.answer, model), record)

    def summary(self) -> Summary:
        summary = Summary()
        for task in self.tasks:
            row = self.output.row_of(task)
            if row.get("error"):
                summary.failed.append((task, row["error"]))
            elif task.key:
                summary.answered += 1
                summary.cut_off += [task] * (row["finish_reason"] == "length")
        return summary

    def _read(self, files: Iterable[Found], journal: Journal) -> Iterator[Input]:
        for found in files:
            if item := self._tasks.read(found):
                yield item
            elif not journal.is_own(found.path):  # the output may be among the inputs
                self.skipped.append(found.path)
