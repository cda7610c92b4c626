"""Encodes a request's media, and caches the embeddings by content.

Preprocessing runs in the caller's thread, and the tower on the loop.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

from mmexport.runtime.backends.base import HOST, Tensor
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.loop import Loop
from mmexport.runtime.media.processors.base import PlannedMedia
from mmexport.runtime.runners.tower import Call, TowerRunner
from mmexport.runtime.utils import Array


@dataclass
class TowerResult:
    rows: Tensor | None = None
    tower_seconds: float = 0  # includes waiting for the loop


class TowerCache:
    """An LRU cache of media embeddings, keyed by the media's digest and the adapter."""

    def __init__(self, nbytes: int) -> None:
        self._rows: LRUCache[bytes, Array] = LRUCache(nbytes, lambda rows: rows.nbytes)
        self._claims: WeakValueDictionary[bytes, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def takes(self, rows: Tensor) -> bool:
        return rows.nbytes <= self._rows.maxsize

    @contextmanager
    def claim(self, key: bytes, ticket: Ticket) -> Iterator[Array | None]:
        """Locks a key and yields any cached embeddings. Callers with the same media wait."""
        with self._lock:
            claim = self._claims.setdefault(key, threading.Semaphore())
        with ticket.holding(claim):
            with self._lock:
                known = self._rows.get(key)
            yield known

    def put(self, key: bytes, rows: Array) -> None:
        with self._lock:
            self._rows[key] = rows


class MediaEncoder:
    """Gets media embeddings from the cache or the tower.

    `remote_tower` gives each caller its own runner for a tower in another process.
    """

    def __init__(
        self,
        tower: TowerRunner,
        loop: Loop,
        cache_bytes: int,
        remote_tower: Callable[[], TowerRunner] | None = None,
    ) -> None:
        self._tower, self._loop, self._remote_tower = tower, loop, remote_tower
        self._cache = TowerCache(cache_bytes)
        self._one_batch = threading.Lock()  # lets a decode step run between any two tower batches

    def encode(
        self, media: Sequence[PlannedMedia], ticket: Ticket, unread: int = 0, adapter: int = 0
    ) -> TowerResult:
        """Encodes the media, skipping items that lie within the first `unread` media tokens."""
        ticket.check()
        result = TowerResult()
        encode_item = partial(self._from_cache_or_tower, ticket, result, adapter)
        result.rows = self._tower.encode(media, unread, self._loop.call, encode_item)
        return result

    def _from_cache_or_tower(
        self, ticket: Ticket, result: TowerResult, adapter: int, item: PlannedMedia, rows: Tensor
    ) -> None:
        ticket.check()
        if not self._cache.takes(rows):
            self._run(ticket, result, adapter, item, rows)
            return
        with self._cache.claim(key := item.digest + str(adapter).encode(), ticket) as known:
            if known is None:
                self._run(ticket, result, adapter, item, rows)
                self._cache.put(key, self._loop.call(rows.read))
            else:
                self._loop.call(rows.fill, known)

    def _run(
        self, ticket: Ticket, result: TowerResult, adapter: int, item: PlannedMedia, rows: Tensor
    ) -> None:
        def timed(run: Call, *arguments: object) -> Any:
            ticket.check()
            started = time.perf_counter()
            if self._remote_tower:
                done = run(*arguments)
            else:
                with ticket.holding(self._one_batch):
                    # The ticket may be cancelled while the batch waits behind a decode step.
                    done = self._loop.call(lambda: None if ticket.is_cancelled else run(*arguments))
                if done is None:
                    ticket.check()
            result.tower_seconds += time.perf_counter() - started
            return done

        if self._remote_tower:
            remote = self._remote_tower()
            remote.encode_item(item, own := remote.new_rows([item]), call=timed)
            self._loop.call(rows.fill, own)
        else:
            # On a CPU, batching is no faster, and would hold up every stream for the whole batch.
            is_on_cpu = self._loop.call(lambda: self._tower.runner.last_memory is HOST)
            self._tower.encode_item(item, rows, 1 if is_on_cpu else None, timed, adapter=adapter)
