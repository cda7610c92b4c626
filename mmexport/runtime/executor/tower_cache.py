"""A request's media, prepared in its caller's thread and taken through the tower by the loop."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cachetools import LRUCache

from mmexport.runtime.backends.base import HOST, Tensor
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.loop import Loop
from mmexport.runtime.media.processors.base import PlannedMedia, Precomputed
from mmexport.runtime.runners.tower import TowerRunner
from mmexport.runtime.utils import Array


@dataclass
class TowerResult:
    rows: Tensor | None = None
    tower_seconds: float = 0  # waiting for the loop included


class TowerCache:
    """Tower outputs by their media's content."""

    def __init__(self, nbytes: int) -> None:
        self._rows: LRUCache[bytes, Array] = LRUCache(nbytes, lambda rows: rows.nbytes)
        self._claims: WeakValueDictionary[bytes, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def takes(self, rows: Tensor) -> bool:
        return rows.nbytes <= self._rows.maxsize

    @contextmanager
    def claim(self, key: bytes) -> Iterator[Array | None]:
        """Others with the same media wait, and then find what was put here."""
        with self._lock:
            claim = self._claims.setdefault(key, threading.Semaphore())
        with claim:
            with self._lock:
                known = self._rows.get(key)
            yield known

    def put(self, key: bytes, rows: Array) -> None:
        with self._lock:
            self._rows[key] = rows


class MediaEncoder:
    """`remote_tower` makes each caller a runner for a tower in another process."""

    def __init__(
        self,
        tower: TowerRunner,
        loop: Loop,
        cache_bytes: int,
        remote_tower: Callable[[], TowerRunner] | None = None,
    ) -> None:
        self._tower, self._loop, self._remote_tower = tower, loop, remote_tower
        self._cache = TowerCache(cache_bytes)
        self._one_batch = threading.Lock()  # so that a decode step comes between any two

    def encode(self, media: Sequence[PlannedMedia], ticket: Ticket, unread: int = 0) -> TowerResult:
        """The first `unread` rows will not be read, so items within them are skipped."""
        if unread >= sum(item.tokens for item in media):
            return TowerResult()
        self._tower.check_sizes(media)
        rows, start = self._loop.call(self._tower.new_rows, media), 0
        encoded = TowerResult(rows)
        for item in media:
            if start + item.tokens > unread:
                self._fill(item, rows.rows(start, item.tokens), ticket, encoded)
            start += item.tokens
        return encoded

    def _fill(self, item: PlannedMedia, rows: Tensor, ticket: Ticket, encoded: TowerResult) -> None:
        if isinstance(item, Precomputed):
            self._loop.call(rows.fill, item.rows)
        elif not self._cache.takes(rows):
            self._run(item, rows, ticket, encoded)
        else:
            with self._cache.claim(item.digest) as known:
                if known is None:
                    self._run(item, rows, ticket, encoded)
                    self._cache.put(item.digest, self._loop.call(rows.read))
                else:
                    self._loop.call(rows.fill, known)

    def _run(self, item: PlannedMedia, rows: Tensor, ticket: Ticket, encoded: TowerResult) -> None:
        tower = self._remote_tower() if self._remote_tower else self._tower
        own = tower.new_rows([item]) if self._remote_tower else rows
        # A batch is no faster on a CPU, and would hold up every stream for as long.
        is_slow = not self._remote_tower and self._loop.call(
            lambda: tower.runner.last_memory is HOST
        )
        done = 0
        for inputs in item.tower_batches(1 if is_slow else tower.max_items):
            ticket.check()
            started = time.perf_counter()
            if self._remote_tower:
                done = tower.run(item, inputs, own, done)
            else:
                with self._one_batch:
                    ticket.check()
                    done = self._loop.call(tower.run, item, inputs, own, done)
            encoded.tower_seconds += time.perf_counter() - started
        if own is not rows:
            self._loop.call(rows.fill, own)
