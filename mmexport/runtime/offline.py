"""`mmexport run --requests`: answering each line of a JSONL file."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

from mmexport.runtime.admission import PREPARED_AHEAD, Ticket
from mmexport.runtime.cache_folder import key_of
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Manifest
from mmexport.runtime.messages import read_messages
from mmexport.runtime.model import LoadedModel
from mmexport.runtime.request_fields import settings_of, template_of
from mmexport.runtime.request_file import Line, lines_of
from mmexport.runtime.result import finish
from mmexport.runtime.result_file import Record, ResultFile
from mmexport.runtime.sampling import RequestSettings


class OfflineBatch:
    """Reads both files at once, so that a mistake shows before the model is loaded."""

    def __init__(
        self,
        requests: Path,
        output: Path,
        manifest: Manifest,
        defaults: RequestSettings,
        template: str | None,
    ) -> None:
        if not requests.is_file():  # it is read twice
            raise MMExportError(f"--requests is {requests}, which is not a file")
        self._requests, self._defaults, self._template = requests, defaults, template
        weights = [each.export.digests.get(each.weights) for each in manifest.components]
        # Without defaults, so that a release with one more field still resumes the file.
        rules = (manifest.media, manifest.prompt, defaults)
        settings = [each.model_dump_json(exclude_defaults=True) for each in rules]
        self._run_key = key_of(weights, settings, template)
        keys = {line.number: self._key(line) for line in lines_of(requests)}
        if not keys:
            raise MMExportError(f"{requests} holds no requests")
        self.total, self.results = len(keys), ResultFile(output, keys)

    def run(self, model: LoadedModel, on_answer: Callable[[], object]) -> None:
        workers = model.manifest.limits.max_batch + PREPARED_AHEAD
        pending: dict[Future[Record], Ticket] = {}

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
        return (line for line in lines_of(self._requests) if line.number not in self.results)

    def _key(self, line: Line) -> str:
        return key_of(self._run_key, sha256(line.content).digest())[:16]

    def _answer(self, model: LoadedModel, line: Line, ticket: Ticket) -> Record:
        record: Record = {"line": line.number}
        try:
            fields = line.request()
            record |= {name: fields[name] for name in ("id", "custom_id") if name in fields}
            settings = settings_of(fields, self._defaults)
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
