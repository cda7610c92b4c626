"""The bounded queue in front of the loop.

A caller holds a ticket until its answer ends. Each of its requests also needs a turn, from when its
media is decoded until it leaves the batch, so waiting callers hold only undecoded bytes.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from mmexport.runtime.errors import CancelledError, QueueFullError

PREPARED_AHEAD = 4  # turns beyond the batch's slots, so that slow media leaves no slot idle
POLL_SECONDS = 0.02  # how often a caller that waits for a lock looks whether it is cancelled


@dataclass(eq=False)
class Ticket:
    """A caller's place in the queue. Any thread may cancel or close it."""

    _admission: "Admission"
    issued_at: float
    waited: float = 0  # seconds spent queueing
    is_cancelled: bool = False
    figures: dict[str, float] = field(default_factory=dict)  # for a server's log

    def wait_for_turn(self) -> None:
        self._admission.wait_for_turn(self)

    def hand_over(self, cancel: Callable[[], None]) -> Callable[[], None]:
        """Passes a turn to a request that `cancel` stops. Returns a function that ends the turn."""
        return self._admission.hand_over(self, cancel)

    def check(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    @contextmanager
    def holding(self, lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
        """Holds a lock, but stops waiting for it once the ticket is cancelled."""
        while not lock.acquire(timeout=POLL_SECONDS):
            self.check()
        try:
            yield
        finally:
            lock.release()

    def cancel(self) -> None:
        self._admission.cancel(self)

    def close(self) -> None:
        self._admission.close(self)


class Admission:
    def __init__(self, max_batch: int, max_queue: int) -> None:
        self._max_batch, self._max_queue = max_batch, max_queue
        # Its lock is reentrant, as the garbage collector may close a ticket at any moment.
        self._changed = threading.Condition()
        self._tickets: set[Ticket] = set()
        self._line: deque[Ticket] = deque()
        self._unused: set[Ticket] = set()  # tickets with a turn, but no request for it yet
        self._in_use: dict[object, tuple[Ticket, Callable[[], None]]] = {}

    def __len__(self) -> int:
        return len(self._tickets)

    def ticket(self) -> Ticket:
        return self.admit(None)

    def unadmitted(self) -> Ticket:
        """A ticket that can be cancelled already, but has no place in the queue until `admit`."""
        return Ticket(self, time.perf_counter())

    def admit(self, ticket: Ticket | None) -> Ticket:
        """Gives a place in the queue to a ticket that has none, or to a new one."""
        ticket = ticket or self.unadmitted()
        with self._changed:
            if ticket in self._tickets:
                return ticket
            ticket.check()
            if len(self._tickets) >= self._max_batch + self._max_queue:
                raise QueueFullError(
                    f"the queue is full, with {self._max_queue} requests waiting for "
                    f"{self._max_batch} slots: try again later, or raise --max-queue"
                )
            self._tickets.add(ticket)
            return ticket

    def wait_for_turn(self, ticket: Ticket) -> None:
        with self._changed:
            ticket.check()
            if ticket in self._unused:
                return
            started = time.perf_counter()
            self._line.append(ticket)
            try:
                self._changed.wait_for(lambda: ticket.is_cancelled or self._is_next(ticket))
            finally:
                self._line.remove(ticket)
                self._changed.notify_all()
            ticket.check()
            ticket.waited += time.perf_counter() - started
            self._unused.add(ticket)

    def hand_over(self, ticket: Ticket, cancel: Callable[[], None]) -> Callable[[], None]:
        with self._changed:
            self.wait_for_turn(ticket)
            self._unused.remove(ticket)
            self._in_use[turn := object()] = ticket, cancel
        return partial(self._end, turn)

    def cancel(self, ticket: Ticket) -> None:
        with self._changed:
            ticket.is_cancelled = True
            for owner, cancel in list(self._in_use.values()):
                if owner is ticket:
                    cancel()
            self._changed.notify_all()

    def close(self, ticket: Ticket) -> None:
        with self._changed:
            self._tickets.discard(ticket)
            self._unused.discard(ticket)
            self.cancel(ticket)

    def _is_next(self, ticket: Ticket) -> bool:
        taken = len(self._unused) + len(self._in_use)
        return self._line[0] is ticket and taken < self._max_batch + PREPARED_AHEAD

    def _end(self, turn: object) -> None:
        with self._changed:
            self._in_use.pop(turn, None)
            self._changed.notify_all()
