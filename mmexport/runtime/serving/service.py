"""What both servers share: a thread for each request, and the metrics that they report."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

from mmexport.runtime.errors import (
    CancelledError,
    MMExportError,
    ModelFault,
    QueueFullError,
    UnknownModelError,
)
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.result import Answer, Delta, Result, finish
from mmexport.runtime.sampling.params import SamplingParams, params_from_json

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
    def __init__(self, model: Executor, metrics: Metrics, name: str) -> None:
        """`name` is the model's, without an adapter."""
        self.model, self.metrics, self.name = model, metrics, name
        if name in model.adapters.names:
            raise MMExportError(f"{name} names both the model and an adapter: rename one")

    def settings_of(self, fields: Mapping[str, Any]) -> SamplingParams:
        """A request's settings. Without adapters it may name any model, and with them only ours."""
        named, adapters = fields.get("model"), self.model.adapters.names
        if adapters and named not in (None, "", self.name, *adapters):
            known = ", ".join([self.name, *adapters])
            raise UnknownModelError(f"there is no model {named!r:.80}: those here are {known}")
        return params_from_json(fields, self.model.manifest.sampling, adapters)

    def gauges(self) -> dict[str, int]:
        model = self.model
        callers = len(model.admission)
        running = model.scheduler.slots_in_use if model.manifest.writes_text else min(callers, 1)
        return {"requests_running": running, "requests_waiting": max(callers - running, 0)}

    @contextmanager
    def counting_refusals(self, identity: str = "") -> Iterator[None]:
        """Counts in the metrics any request that the enclosed checks refuse."""
        try:
            yield
        except MMExportError as error:
            self._record(identity, outcome_of(error))
            raise

    def start(
        self,
        work: Callable[[Ticket], Value],
        on_end: Callable[[Value | MMExportError], None],
        identity: str = "",
    ) -> Ticket:
        """Runs `work` on a new thread, then always calls `on_end` once. Raises if overloaded."""
        with self.counting_refusals(identity):
            ticket = self.model.admission.ticket()
        try:
            threading.Thread(
                target=self._run, args=[work, ticket, on_end, identity], daemon=True
            ).start()
        except RuntimeError as error:
            ticket.close()
            self._record(identity, "rejected")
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
                waited = time.perf_counter() - ticket.issued_at
                self.metrics.observe("first_token_seconds", waited)
                ticket.figures |= {
                    "prompt_tokens": delta.prompt_tokens,
                    "first_token_seconds": waited,
                }
            tokens += 1
            if on_delta:
                on_delta(delta)

        try:
            result = finish(answer, count)
        finally:
            self.metrics.add("generated_tokens_total", tokens)
            ticket.figures["generated_tokens"] = tokens
        counts = {
            "prompt_tokens": result.prompt_tokens,
            "cached_tokens": result.cached_tokens,
            "drafted_tokens": sum(each.drafted_tokens for each in result.answers),
            "accepted_tokens": sum(each.accepted_tokens for each in result.answers),
        }
        for name, value in counts.items():
            self.metrics.add(f"{name}_total", value)
        ticket.figures |= counts
        ticket.waited += result.queue_seconds
        return result

    def _run(
        self,
        work: Callable[[Ticket], Value],
        ticket: Ticket,
        on_end: Callable[[Value | MMExportError], None],
        identity: str,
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
        seconds = {
            "queue_seconds": ticket.waited,
            "seconds": time.perf_counter() - ticket.issued_at,
        }
        self._record(identity, outcome, ticket.figures | seconds)
        on_end(end)

    def _record(self, identity: str, outcome: str, figures: Mapping[str, float] = {}) -> None:
        """Counts a request and logs its one line. An error's text may quote it, so is left out."""
        self.metrics.count_request(outcome)
        shown = "".join(f" {name}={round(value, 3)}" for name, value in figures.items())
        level = logging.WARNING if outcome in ("rejected", "failed") else logging.INFO
        # A Triton client chooses its own id, which must not be able to forge a line.
        identity = quote(identity[:80], safe="") or f"req-{uuid.uuid4().hex}"
        logger.log(level, "request id=%s outcome=%s%s", identity, outcome, shown)


def _without_frames(error: BaseException) -> MMExportError:
    if isinstance(error, MMExportError):
        return type(error)(*error.args)
    return ModelFault("the server failed on this request: its log says why")
