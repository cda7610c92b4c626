"""What `Pipeline` and `Tower` share: timeouts, cancelling, closing, and calls from asyncio."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from numbers import Real
from queue import Empty, SimpleQueue
from typing import TypeVar

from typing_extensions import Self

from mmexport.runtime.errors import CancelledError, MMExportError, RequestTimeoutError
from mmexport.runtime.executor.executor import Executor

Value = TypeVar("Value")
# Makes the error that a stopped call raises. A stored error would keep its frames, and their media.
Reason = Callable[[], MMExportError]


class CancelToken:
    """Cancels the calls that are given it as `cancel`. Any thread may use it."""

    def __init__(self) -> None:
        self._reason: Reason | None = None
        # There is no lock, since the garbage collector may end a call at any moment.
        self._calls: set[Call] = set()

    @property
    def cancelled(self) -> bool:
        return self._reason is not None

    def cancel(self) -> None:
        """Stop those calls after the step under way, and any later ones at once. Does not wait."""
        self._stop(CancelledError)

    def _stop(self, reason: Reason) -> None:
        self._reason = reason
        for call in self._calls.copy():
            call.stop(reason)

    def _watch(self, call: "Call") -> None:
        self._calls.add(call)
        if self._reason:
            call.stop(self._reason)


class Call:
    """One use of a model, from the public method to the end of its answer. It must be closed."""

    def __init__(self, model: "LoadedModel", timeout: float | None, cancel: CancelToken | None):
        _check_arguments(timeout, cancel)
        model._require_open()
        self.ticket, self._model = model._admission.unadmitted(), model
        self._reason: Reason | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._ended: SimpleQueue[None] = SimpleQueue()
        self._timeout = timeout  # until its timer is started
        self._tokens = [model._closing, *filter(None, [cancel])]
        for token in self._tokens:
            token._watch(self)

    def run(self, work: Callable[[], Value]) -> Value:
        """Do work that needs the model. If the call is stopped, raise the error that says why."""
        if seconds := self._timeout:
            self._timeout = None
            threading.Thread(target=self._expire, args=[float(seconds)], daemon=True).start()
        try:
            with self._model._in_use():
                if self._reason is None:
                    return work()
        except CancelledError:
            pass
        raise (self._reason or self._model._closing._reason or CancelledError)()

    async def arun(self, work: Callable[[], Value]) -> Value:
        # Not asyncio's own pool, whose few threads would limit the batch and hold up other users.
        if self._thread:
            return await asyncio.wrap_future(self._thread.submit(self.run, work))
        self._thread = ThreadPoolExecutor(1, "mmexport-call")
        started = self._model._starter.submit(self._thread.submit, self.run, work)
        return await asyncio.wrap_future(await asyncio.wrap_future(started))

    def take_turn(self) -> None:
        """Wait for the model before any media is decoded, so that a queue takes little memory."""
        self._model._admission.admit(self.ticket).wait_for_turn()

    def stop(self, reason: Reason) -> None:
        self._reason = self._reason or reason
        self.ticket.close()  # a stream may never be read again

    def close(self) -> None:
        """Stop any work that is left, and give up the place in the queue."""
        self._reason = self._reason or CancelledError
        self.ticket.close()
        self._ended.put(None)
        self._thread = None  # a pool's thread ends once the pool is dropped
        for token in self._tokens:
            token._calls.discard(self)

    def _expire(self, seconds: float) -> None:
        try:
            left = self.ticket.issued_at + seconds - time.perf_counter()
            self._ended.get(timeout=min(max(left, 0), threading.TIMEOUT_MAX))
        except Empty:
            message = (
                f"the request took over its timeout of {seconds:g} s: raise it, or ask for less"
            )
            self.stop(partial(RequestTimeoutError, message))


def _check_arguments(timeout: object, cancel: object) -> None:
    is_seconds = isinstance(timeout, Real) and not isinstance(timeout, bool) and float(timeout) > 0
    if not (timeout is None or is_seconds):
        raise MMExportError(
            f"timeout is {timeout!r:.80}: give seconds above 0, or None for no limit"
        )
    if not isinstance(cancel, CancelToken | None):
        raise MMExportError(f"cancel is {cancel!r:.80}: give an mmexport.CancelToken")


class LoadedModel:
    """Owns an executor, which it frees once it is closed and no thread is using it."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._admission = executor, executor.admission
        self._selected = executor.selected
        self._closing, self._is_freed = CancelToken(), False
        self._changed = threading.Condition()
        self._users: list[int] = []  # the threads that are in `Call.run`
        # Starting a thread waits until it runs, which would hold up an event loop.
        self._starter = ThreadPoolExecutor(1, "mmexport-starter")

    def close(self) -> None:
        """Cancel every call, wait for the step under way, and free the model's memory."""
        self._closing._stop(partial(CancelledError, f"the {type(self).__name__} was closed"))
        with self._changed:
            self._free_if_unused()
            # A signal handler may have interrupted a call, which then frees the model as it ends.
            if threading.get_ident() not in self._users:
                self._changed.wait_for(lambda: self._is_freed)

    async def aclose(self) -> None:
        """`close`, without blocking the event loop."""
        await asyncio.shield(asyncio.to_thread(self.close))

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _require_open(self) -> None:
        if self._closing.cancelled:
            raise MMExportError(f"this {type(self).__name__} is closed: load the bundle again")

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._changed:
            self._users.append(threading.get_ident())
        try:
            if self._closing.cancelled:
                raise CancelledError
            yield
        finally:
            with self._changed:
                self._users.remove(threading.get_ident())
                self._free_if_unused()

    def _free_if_unused(self) -> None:
        if self._closing.cancelled and not self._users and not self._is_freed:
            self._is_freed = True
            self._changed.notify_all()  # they wake when the lock is let go
            self._starter = ThreadPoolExecutor(1)  # the old one's thread ends; late calls get this
            self._executor.close()
