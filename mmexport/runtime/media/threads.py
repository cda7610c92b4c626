"""Sharing the preparation of one large item among the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import psutil

Part = TypeVar("Part")
Value = TypeVar("Value")
MOST_THREADS = 8  # beyond these, memory is what they wait for
LEAST_PIXELS = 1 << 18  # that are worth a thread


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compute_threads() -> int:
    """Matmuls gain nothing from a core's second thread."""
    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def shares_of(count: int, pixels: int) -> list[range]:
    """`count` rows or columns that have so many pixels in all, cut into one run for each thread."""
    threads = max(min(usable_cores(), MOST_THREADS, pixels // LEAST_PIXELS, count), 1)
    return [range(count * n // threads, count * (n + 1) // threads) for n in range(threads)]


def in_parallel(work: Callable[[Part], Value], parts: Sequence[Part]) -> list[Value]:
    if len(parts) == 1:
        return [work(parts[0])]
    with ThreadPoolExecutor(min(len(parts), usable_cores(), MOST_THREADS)) as threads:
        return list(threads.map(work, parts))
