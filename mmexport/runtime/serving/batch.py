"""`mmexport run --requests`: answers each line of a JSONL file, resuming an interrupted run."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import PREPARED_AHEAD, Ticket
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.json_requests import Line, read_lines
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.result import finish
from mmexport.runtime.sampling.params import SamplingParams, params_from_json, template_of
from mmexport.runtime.utils import key_of, replacing

ResultLine = dict[str, Any]


class ResultFile:
    """The output file. Answers are appended as they finish, and sorted by line at the end."""

    def __init__(self, path: Path, keys: Mapping[int, str]) -> None:
        """Reads earlier answers. `keys` maps a line number to a hash of request and settings."""
        self._path, self._records = path, dict[int, ResultLine]()
        seen, earlier = Counter[str](), dict[str, list[ResultLine]]()
        for record in self._read():
            if "error" not in record:  # failed requests are tried again
                earlier.setdefault(record["key"], []).append(record)
        for number, key in keys.items():
            if seen[key] < len(answers := earlier.get(key, [])):
                self._records[number] = answers[seen[key]] | {"line": number}
                seen[key] += 1
        if others := sum(map(len, earlier.values())) - len(self._records):
            raise MMExportError(
                f"{path} holds {others} answers to other requests, or with other settings, so it "
                "was left alone: delete it, or choose another -o"
            )

    def __contains__(self, number: int) -> bool:
        return number in self._records

    @property
    def records(self) -> Sequence[ResultLine]:
        return [self._records[number] for number in sorted(self._records)]

    @contextmanager
    def open(self) -> Iterator[None]:
        self._rewrite()
        with self._path.open("ab", buffering=0) as self._file:
            yield
        self._rewrite()

    def add(self, record: ResultLine) -> None:
        self._records[record["line"]] = record
        self._file.write(_encoded(record))

    def _rewrite(self) -> None:
        with replacing(self._path.resolve()) as partial, partial.open("wb") as file:
            file.writelines(map(_encoded, self.records))

    def _read(self) -> Iterator[ResultLine]:
        if not self._path.exists():
            return
        refusal = f"{self._path} is not a file of results, so it was left alone: choose another -o"
        if not self._path.is_file():
            raise MMExportError(refusal)
        for line in filter(bytes.strip, self._path.read_bytes().splitlines(keepends=True)):
            try:
                record = json.loads(line)
            except ValueError:
                if not line.endswith(b"\n") and b'{"line": '.startswith(line[:9]):
                    return  # an interrupted run left this last line unfinished
                record = None
            if not isinstance(record, dict) or not isinstance(record.get("key"), str):
                raise MMExportError(refusal)
            yield record


def _encoded(record: ResultLine) -> bytes:
    return f"{json.dumps(record, ensure_ascii=False)}\n".encode(errors="backslashreplace")


class OfflineBatch:
    """A file of requests and its output. Both are read before the model loads, to fail early."""

    def __init__(
        self,
        requests: Path,
        output: Path,
        manifest: Manifest,
        defaults: SamplingParams,
        template: str | None,
    ) -> None:
        if not requests.is_file():  # it is read twice
            raise MMExportError(f"--requests is {requests}, which is not a file")
        self._requests, self._defaults, self._template = requests, defaults, template
        weights = [each.export.digests.get(each.weights) for each in manifest.components]
        # Defaults are left out, so that a release with one more field still resumes the file.
        rules = (manifest.media, manifest.prompt, defaults)
        settings = [each.model_dump_json(exclude_defaults=True) for each in rules]
        self._run_key = key_of(weights, settings, template)
        keys = {line.number: self._key(line) for line in read_lines(requests)}
        if not keys:
            raise MMExportError(f"{requests} holds no requests")
        self.total, self.results = len(keys), ResultFile(output, keys)

    def run(self, model: Executor, on_answer: Callable[[], object]) -> None:
        workers = model.manifest.limits.max_batch + PREPARED_AHEAD
        pending: dict[Future[ResultLine], Ticket] = {}

        def collect(leaving: int) -> None:
            while len(pending) > leaving:
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    self.results.add(future.result())
                    del pending[future]
                    on_answer()

        with self.results.open(), ThreadPoolExecutor(workers) as threads:
            try:
                for line in self._unanswered():
                    collect(workers - 1)
                    ticket = model.admission.ticket()
                    pending[threads.submit(self._answer, model, line, ticket)] = ticket
                collect(0)
            finally:
                for ticket in pending.values():
                    ticket.cancel()

    def _unanswered(self) -> Iterator[Line]:
        return (line for line in read_lines(self._requests) if line.number not in self.results)

    def _key(self, line: Line) -> str:
        return key_of(self._run_key, sha256(line.content).digest())[:16]

    def _answer(self, model: Executor, line: Line, ticket: Ticket) -> ResultLine:
        record: ResultLine = {"line": line.number}
        try:
            fields = line.request()
            record |= {name: fields[name] for name in ("id", "custom_id") if name in fields}
            settings = params_from_json(fields, self._defaults)
            turns = read_messages(fields["messages"], line.file.parent)
            template = template_of(fields) or self._template
            record |= asdict(finish(model.answer(turns, settings, template, ticket=ticket)))
        except MMExportError as error:
            record["error"] = str(error)
        except Exception as error:  # even a fault of ours should cost only its own line
            record["error"] = repr(error)
        finally:
            ticket.close()
        return record | {"key": self._key(line)}
