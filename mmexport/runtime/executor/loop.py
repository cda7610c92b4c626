"""The one thread that runs a model's graphs."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import ParamSpec, TypeVar

from mmexport.runtime import heap
from mmexport.runtime.errors import MMExportError, as_fault

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Task = Callable[[], object]
IDLE_SECONDS = 1.0  # after this long without work, freed memory goes back to the system

logger = logging.getLogger("mmexport")


class Loop:
    """Runs tasks in order on one thread.

    Unlike a thread pool's tasks, these may be posted from the garbage collector.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        thread = threading.Thread(target=_run, args=[self._tasks], name="mmexport", daemon=True)
        thread.start()
        self._process = os.getpid()
        # Runs at exit too, when a thread still inside a graph would crash the interpreter.
        self._finalize = weakref.finalize(self, _stop, self._tasks, thread)

    def close(self) -> None:
        """Runs the tasks that are queued, and ends the thread."""
        self._finalize()

    def post(self, task: Task) -> None:
        self._tasks.put(task)

    def call(
        self,
        function: Callable[Arguments, Value],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Value:
        """Runs a function on the loop and waits for its result. For other threads only."""
        if os.getpid() != self._process:  # a forked child has none of its parent's threads
            raise MMExportError("this bundle was loaded before a fork: load it in each process")
        outcome: Future[Value] = Future()
        self.post(partial(_settle, outcome, partial(function, *args, **kwargs)))
        return outcome.result()


def _settle(outcome: Future[Value], task: Callable[[], Value]) -> None:
    try:
        outcome.set_result(task())
    except BaseException as error:
        outcome.set_exception(as_fault(error))


def _run(tasks: "SimpleQueue[Task | None]") -> None:
    while task := _next(tasks):
        try:
            task()
        except BaseException:
            logger.exception("a task of the executor's loop failed")
        del task  # or an idle loop would keep its model alive


def _next(tasks: "SimpleQueue[Task | None]") -> Task | None:
    try:
        return tasks.get(timeout=IDLE_SECONDS)
    except Empty:
        heap.trim()
    return tasks.get()


def _stop(tasks: "SimpleQueue[Task | None]", thread: threading.Thread) -> None:
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join()
