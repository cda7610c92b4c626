"""What both servers share: a thread for each request, and the metrics that they report."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from mmexport.runtime.errors import CancelledError, MMExportError, ModelFault, QueueFullError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.result import Answer, Delta, Result, finish

REQUESTS = "requests_total", "Requests, by how they ended"
OUTCOMES = ("ok", "invalid", "rejected", "cancelled", "failed")
COUNTERS = {
    "prompt_tokens_total": "Prompt tokens of answered requests, media included",
    "cached_tokens_total": "Those of them that came from the prefix cache",
    "generated_tokens_total": "Tokens that were generated",
    "drafted_tokens_total": "Draft tokens that were checked, in answered requests",
    "accepted_tokens_total": "Those of them that were accepted",
}
GAUGES = {
    "requests_running": "Requests that have a slot in the batch",
    "requests_waiting": "Requests that are queued, or whose media is being prepared",
}
HISTOGRAMS = {
    "queue_seconds": "Time that a request waited for its turn and for a slot",
    "first_token_seconds": "Time from a request's arrival to its first token",
    "request_seconds": "Time from a request's arrival to its end",
}
BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 300.0]

Value = TypeVar("Value")

logger = logging.getLogger("mmexport")


class Metrics(Protocol):
    def count_request(self, outcome: str) -> None: ...
    def add(self, counter: str, amount: int) -> None: ...
    def observe(self, histogram: str, seconds: float) -> None: ...


def outcome_of(error: Exception) -> str:
    if isinstance(error, QueueFullError):
        return "rejected"
    if isinstance(error, CancelledError):
        return "cancelled"
    is_callers = isinstance(error, MMExportError) and not isinstance(error, ModelFault)
    return "invalid" if is_callers else "failed"


class Service:
    def __init__(self, model: Executor, metrics: Metrics) -> None:
        self.model, self.metrics = model, metrics

    def gauges(self) -> dict[str, int]:
        model = self.model
        callers = len(model.admission)
        running = model.scheduler.slots_in_use if model.manifest.writes_text else min(callers, 1)
        return {"requests_running": running, "requests_waiting": max(callers - running, 0)}

    @contextmanager
    def counting_refusals(self) -> Iterator[None]:
        """Counts in the metrics any request that the enclosed checks refuse."""
        try:
            yield
        except MMExportError as error:
            self.metrics.count_request(outcome_of(error))
            raise

    def start(
        self, work: Callable[[Ticket], Value], on_end: Callable[[Value | MMExportError], None]
    ) -> Ticket:
        """Runs `work` on a new thread, then always calls `on_end` once. Raises if overloaded."""
        with self.counting_refusals():
            ticket = self.model.admission.ticket()
        try:
            threading.Thread(target=self._run, args=[work, ticket, on_end], daemon=True).start()
        except RuntimeError as error:
            ticket.close()
            self.metrics.count_request("rejected")
            raise QueueFullError(f"the server is out of threads ({error}): try later") from error
        return ticket

    def read(
        self, answer: Answer, ticket: Ticket, on_delta: Callable[[Delta], object] | None
    ) -> Result:
        """Reads an answer to its end and records its metrics. For the `work` given to `start`."""
        tokens = 0

        def count(delta: Delta) -> None:
            nonlocal tokens
            if not tokens:
                self.metrics.observe("first_token_seconds", time.perf_counter() - ticket.issued_at)
            tokens += 1
            if on_delta:
                on_delta(delta)

        try:
            result = finish(answer, count)
        finally:
            self.metrics.add("generated_tokens_total", tokens)
        self.metrics.add("prompt_tokens_total", result.prompt_tokens)
        self.metrics.add("cached_tokens_total", result.cached_tokens)
        self.metrics.add("drafted_tokens_total", result.drafted_tokens)
        self.metrics.add("accepted_tokens_total", result.accepted_tokens)
        ticket.waited += result.queue_seconds
        return result

    def _run(
        self,
        work: Callable[[Ticket], Value],
        ticket: Ticket,
        on_end: Callable[[Value | MMExportError], None],
    ) -> None:
        end: Value | MMExportError
        try:
            ticket.wait_for_turn()
            end, outcome = work(ticket), "ok"
            self.metrics.observe("queue_seconds", ticket.waited)
            self.metrics.observe("request_seconds", time.perf_counter() - ticket.issued_at)
        except BaseException as caught:
            # Keep only a copy: the traceback holds the request's media, and this frame in a cycle.
            end = _without_frames(caught)
            if (outcome := outcome_of(end)) == "failed":
                logger.exception("a request failed")
        finally:
            ticket.close()
        self.metrics.count_request(outcome)
        on_end(end)


def _without_frames(error: BaseException) -> MMExportError:
    if isinstance(error, MMExportError):
        return type(error)(*error.args)
    return ModelFault("the server failed on this request: its log says why")
