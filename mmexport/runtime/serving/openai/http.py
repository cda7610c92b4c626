"""What every route shares: API key and body size checks, error bodies, and streamed replies."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmexport.runtime.errors import ContextLengthError, MMExportError, UnknownModelError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.result import Answer, Delta, Result
from mmexport.runtime.serving.service import Service, outcome_of

STALL_SECONDS = 30  # the longest that a client may keep the server waiting
LEAST_BODY_RATE = 500  # bytes a second: a slower body counts as stalled
_STATUSES = {"invalid": 400, "rejected": 429, "cancelled": 499, "failed": 500}
_CODES = {
    401: "invalid_api_key",
    403: "origin_not_allowed",
    413: "request_too_large",
    429: "queue_full",
}

Event = Delta | Result
_watchers: set[asyncio.Task[None]] = set()  # asyncio keeps only weak references


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """A JSON response, escaped to ASCII since an error may quote half of a surrogate pair."""
    return Response(json.dumps(content), status, headers, "application/json")


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """An error's HTTP status, and its body in OpenAI's format."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = _STATUSES[outcome_of(error)], str(error)
    kinds = {429: "rate_limit_error", 500: "server_error"}
    kind = kinds.get(status, "invalid_request_error")
    # Clients look for this code, to shorten the conversation and try again.
    is_too_long = isinstance(error, ContextLengthError)
    code = "context_length_exceeded" if is_too_long else _CODES.get(status)
    if isinstance(error, UnknownModelError):
        status, code = 404, "model_not_found"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


async def refuse(_: Request | None, error: Exception) -> Response:
    status, body = describe_error(error)
    headers = {"Retry-After": "1"} if status == 429 else getattr(error, "headers", None)
    return json_response(body, status, headers)


class Guards:
    """ASGI middleware that checks the API key, and refuses a body that is too large or stalls."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_body: int) -> None:
        self._app, self._api_key, self._max_body = app, api_key, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, received, is_whole = Headers(scope=scope), 0, False
        patience: float = STALL_SECONDS  # waiting uses it up, and each byte earns some back

        async def counted() -> Message:
            nonlocal received, is_whole, patience
            started = time.monotonic()
            try:
                # No timeout once the body is complete: this then only waits for a disconnect.
                message = await asyncio.wait_for(receive(), None if is_whole else patience)
            except asyncio.TimeoutError:
                problem = (
                    f"the body stalled for {STALL_SECONDS} s, or came at under {LEAST_BODY_RATE} "
                    "bytes a second: send it again"
                )
                raise HTTPException(408, problem, {"Connection": "close"}) from None
            is_whole, size = not message.get("more_body"), len(message.get("body", b""))
            patience += size / LEAST_BODY_RATE - (time.monotonic() - started)
            patience, received = min(patience, STALL_SECONDS), received + size
            self._check_size(received)
            return message

        try:
            if scope["path"] != "/health":
                self._check_key(headers.get("authorization", ""))
            self._check_size(int(headers.get("content-length", 0)))
        except HTTPException as error:
            return await (await refuse(None, error))(scope, receive, send)
        return await self._app(scope, counted, send)

    def _check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        if self._api_key is not None and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(key, self._api_key.encode())
        ):
            message = "the API key is missing or wrong: send Authorization: Bearer KEY"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise HTTPException(
                413,
                f"the body is over {self._max_body:,} bytes: send less, or raise --max-body-size",
            )


class Reply:
    """Runs one request, cancelled if the client leaves. Create it only after reading the body."""

    def __init__(
        self,
        service: Service,
        request: Request,
        ask: Callable[[Ticket], Answer],
        streams: bool,
        identity: str = "",
    ) -> None:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event | MMExportError]()

        def put(event: Event | MMExportError) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(events.put_nowait, event)

        def work(ticket: Ticket) -> Result:
            return service.read(ask(ticket), ticket, put if streams else None)

        self._events = events
        watcher = asyncio.create_task(
            _cancel_when_gone(request, service.start(work, put, identity))
        )
        _watchers.add(watcher)
        watcher.add_done_callback(_watchers.discard)

    async def result(self) -> Result:
        """Waits for the result of a reply that does not stream."""
        result = await self._next()
        assert isinstance(result, Result)
        return result

    async def stream(self, payloads_of: Callable[[Event], list[object]]) -> Response:
        """Streams each event's payloads as data lines, and then a last line that says so."""

        def text_of(event: Event | MMExportError) -> str:
            payloads = (
                [describe_error(event)[1]] if isinstance(event, Exception) else payloads_of(event)
            )
            last = "" if isinstance(event, Delta) else "data: [DONE]\n\n"
            return "".join(map(_data_line, payloads)) + last

        return await self.stream_text(text_of)

    async def stream_text(self, text_of: Callable[[Event | MMExportError], str]) -> Response:
        """Headers wait for the first token, so that a bad request gets its status."""

        async def lines(event: Event | MMExportError) -> AsyncIterator[str]:
            while True:
                if text := text_of(event):
                    yield text
                if not isinstance(event, Delta):
                    return
                event = await self._events.get()

        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(lines(await self._next()), 200, headers, "text/event-stream")

    async def _next(self) -> Event:
        if isinstance(event := await self._events.get(), MMExportError):
            raise copy(event)  # `event` itself would form a cycle with frames that hold the body
        return event


def _data_line(payload: object) -> str:
    return f"data: {json.dumps(payload)}\n\n"


async def _cancel_when_gone(request: Request, ticket: Ticket) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    ticket.cancel()
