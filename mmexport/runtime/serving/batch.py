"""`mmexport run --requests`: answers each line of a JSONL file, resuming an earlier run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.disk_cache import digest_of_input
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import PREPARED_AHEAD, Ticket
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.json_requests import Line, read_lines
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.result import finish
from mmexport.runtime.sampling.params import SamplingParams, template_of
from mmexport.runtime.serving.result_file import ResultFile, ResultLine, check_output
from mmexport.runtime.serving.result_keys import IDS, Key, Keys

Item = TypeVar("Item")
Value = TypeVar("Value")


@contextmanager
def only_writer_of(output: Path, beside: Path | None = None) -> Iterator[None]:
    """Lock a file beside the output, which is itself replaced. A killed run's lock is released."""
    real = (beside or output).resolve()
    lock = FileLock(real.with_name(f".{real.name}.lock"), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise MMExportError(
            f"another run is writing {output}: wait for it to end, or choose another -o"
        ) from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release
            Path(lock.lock_file).unlink()
        lock.release()


def answer_all(
    model: Executor,
    items: Iterable[Item],
    answer: Callable[[Item, Ticket], Value],
    on_answer: Callable[[Value], object],
) -> None:
    """Keeps the model's batch full, and calls `on_answer` on the caller's thread."""
    workers = model.manifest.limits.max_batch + PREPARED_AHEAD
    pending: dict[Future[Value], Ticket] = {}

    def collect(leaving: int) -> None:
        while len(pending) > leaving:
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                on_answer(future.result())
                del pending[future]

    with ThreadPoolExecutor(workers) as threads:
        try:
            for item in items:
                collect(workers - 1)
                ticket = model.admission.ticket()
                pending[threads.submit(answer, item, ticket)] = ticket
            collect(0)
        finally:
            for ticket in pending.values():
                ticket.cancel()


class OfflineBatch:
    """A file of requests and its output. Both are read before the model loads, to fail early.

    The output is locked from then on, until `run` ends or the batch is closed.
    """

    def __init__(
        self,
        requests: Path,
        output: Path,
        manifest: Manifest,
        defaults: SamplingParams,
        template: str | None,
        adapters: Mapping[str, Path] = {},
    ) -> None:
        if not requests.is_file():  # it is read twice
            raise MMExportError(f"--requests is {requests}, which is not a file")
        self._requests, self._template = requests, template
        self._keys = Keys(requests, manifest, defaults, template, adapters)
        self._digest = digest_of_input(requests)
        check_output(output)
        with ExitStack() as stack:
            stack.enter_context(only_writer_of(output))
            if not (lines := list(map(self._keys.read, read_lines(requests)))):
                raise MMExportError(f"{requests} holds no requests")
            self.total, self.results = len(lines), ResultFile(output, self._keys, lines)
            self._lock = stack.pop_all()

    def close(self) -> None:
        self._lock.close()

    def run(self, model: Executor, on_answer: Callable[[], object]) -> None:
        def add(record: ResultLine) -> None:
            self.results.add(record)
            on_answer()

        with closing(self), self.results.open():
            answer_all(model, self._unanswered(), partial(self._answer, model), add)
        if digest_of_input(self._requests) != self._digest:
            raise MMExportError(f"{self._requests} changed during the run: run the command again")

    def _unanswered(self) -> Iterator[Line]:
        return (line for line in read_lines(self._requests) if line.number not in self.results)

    def _answer(self, model: Executor, line: Line, ticket: Ticket) -> ResultLine:
        record: ResultLine = {"line": line.number}
        keyed = self._keys.read(line)
        stamps = keyed.media_stamps()
        try:
            fields = line.request()
            record |= {name: fields[name] for name in IDS if name in fields}
            settings = self._keys.settings_of(fields)
            turns = read_messages(fields["messages"], line.file.parent)
            template = template_of(fields) or self._template
            record |= asdict(finish(model.answer(turns, settings, template, ticket=ticket)))
        except MMExportError as error:
            record["error"] = str(error)
        except Exception as error:  # even a fault of ours should cost only its own line
            record["error"] = repr(error)
        finally:
            ticket.close()
        # Only an answer's media is hashed: a file that was refused may be of any size.
        key = Key(keyed.request) if "error" in record else self._keys.key(keyed)
        if keyed.media_stamps() != stamps:  # replaced meanwhile, so the next run answers again
            key = key._replace(inputs="changed")
        return record | {"key": str(key)}
