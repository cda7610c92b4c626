"""Runs the app in uvicorn, and closes the connections of clients that keep it waiting.

uvicorn times only the pause after a response. By itself, it waits for good for a first request, for
the rest of the headers and for a client to read, and so does its shutdown.
"""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from mmexport.runtime import heap
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.serving.openai.http import STALL_SECONDS

if sys.platform == "linux":
    import fcntl
    import resource
    import termios

# Waiting is counted in ticks, so that time in which the server was too busy to look costs nothing.
TICK_SECONDS = 1.0
CLOSING_STALL_SECONDS = 5  # during shutdown, which must fit the 10 s that `docker stop` allows
BACKLOG = 2048
ACCEPTED_AT_ONCE = 8  # few, or a burst would use up the files before any connection is closed


class Connection(H11Protocol):
    """An HTTP connection that is dropped once its client stalls. Waiting for the model is free."""

    def __init__(self, is_stopping: Callable[[], bool], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._is_stopping, self._opened_at = is_stopping, self.loop.time()
        self._received = self._stalled = self._shutdown_delay = 0
        self._progress: object = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(TICK_SECONDS, self._tick)
        if len(self.connections) > most_connections():
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._has_request:  # dripping headers, or a refused body, is no progress
            self._received += len(data)
        super().data_received(data)

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _waits_for_client(self) -> bool:
        is_reading = not self._has_request or self.cycle.more_body
        return is_reading or self.transport.get_write_buffer_size() > 0

    def _tick(self) -> None:
        waits, unread = self._waits_for_client, _unread_bytes(self.transport)
        progress = self.cycle, self._has_request, unread or -self._received
        self._stalled = self._stalled + 1 if waits and progress == self._progress else 0
        self._progress = progress
        self._shutdown_delay += waits and self._is_stopping()
        most = CLOSING_STALL_SECONDS if self._is_stopping() else STALL_SECONDS
        # Past the limit and not at it, so that a stalled body gets its 408 first.
        if self._stalled > most or self._shutdown_delay > STALL_SECONDS:
            self.transport.abort()  # `close` would wait for the client to read
        else:
            self._timer = self.loop.call_later(TICK_SECONDS, self._tick)

    def _make_room(self) -> None:
        """Drops the connection that has stalled longest, which may be this new one."""
        others = cast(set[Connection], self.connections)
        slowest = max(
            (each for each in others if each._waits_for_client),
            key=lambda each: (each._stalled, not each._has_request, -each._opened_at),
        )
        others.discard(slowest)  # now, so that the next newcomer picks another
        slowest.transport.abort()


def _unread_bytes(transport: asyncio.Transport) -> int:
    """How much a client that has fallen behind has yet to take, or 0 if it keeps up."""
    unread = transport.get_write_buffer_size()
    if unread and sys.platform == "linux":  # it queues megabytes, which would hide a slow reader
        queued = fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
        unread += int.from_bytes(queued, sys.byteorder)
    return unread


def most_connections() -> int:
    """Half of the files that may be open, since each upload takes another."""
    if sys.platform == "linux":
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    return sys.maxsize


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http=cast(type[Connection], partial(Connection, lambda: self.should_exit)),
            ws="none",
            lifespan="off",
            log_level="warning",
            backlog=ACCEPTED_AT_ONCE,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for each in sockets or ():
            each.listen(BACKLOG)  # asyncio takes one number for this and for its batches
            host, port, *_ = each.getsockname()
            print(
                f"serving on http://{f'[{host}]' if ':' in host else host}:{port}",
                file=sys.stderr,
                flush=True,
            )


def reserve(host: str, port: int) -> socket.socket:
    """Binds the port before the model loads. Connections are refused until `serve` listens."""
    server = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        server.bind((host, port))
    except OSError as error:
        server.close()
        raise MMExportError(
            f"cannot listen on {host}, port {port}: {error.strerror}; change --host or --port"
        ) from error
    return server


def serve(app: ASGIApp, server: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C, and returns once the open requests are answered."""
    if sys.platform == "linux":  # the usual soft limit of 1,024 files is only for `select`
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    heap.unmap_large_blocks()
    runner = Server(app)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn re-raises the signal as it exits
        signal.signal(number, lambda *_: setattr(runner, "should_exit", True))
    runner.run([server])
