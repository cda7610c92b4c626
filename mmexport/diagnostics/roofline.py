"""The least work that a request needs, and what the machine can do at best."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import psutil

from mmexport.runtime.backends.base import HOST, Memory
from mmexport.runtime.backends.cuda import Cuda
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.contract import ENCODE
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.runners.tower import layer_rows
from mmexport.runtime.utils import usable_cores

_STREAMED_BYTES = 1 << 29  # more than a cache holds
_MATRIX_SIDE = 2048
_SAMPLE_SECONDS = 0.005


def bytes_per_token(manifest: Manifest, context: int) -> int:
    """The decoder's weights but for the embedding table, and so many rows of its cache."""
    decoder, itemsize = manifest.decoder, np.dtype(manifest.precision.dtype).itemsize
    table = int(decoder.ports["logits"].shape[1]) * decoder.dimensions.width
    weights = sum(decoder.dimensions.layer_bytes)  # in which a tied table counts twice
    weights -= table * (1 if decoder.export.quantization else itemsize)
    sizes = {"batch": 1, "context": context}
    return weights + itemsize * sum(math.prod(p.shape_at(sizes)) for p in decoder.cache_ports)


def tower_flops(manifest: Manifest, prompt: Prompt) -> float:
    """Of its layers. Attention within windows is next to nothing, and is left out."""
    tower, total = manifest.tower, 0.0
    sides, has_windows = tower.dimensions, "windows" in tower.profiles[ENCODE]
    for item in prompt.media:
        for inputs in item.tower_batches(1):
            rows = layer_rows(tower, item, inputs)
            attention = 0 if has_windows else 2 * rows * sides.width
            total += 2 * rows * (_layer_weights(manifest, tower) + attention)
    return total * len(sides.layer_bytes)


def _layer_weights(manifest: Manifest, component: Component) -> float:
    quantization, sizes = component.export.quantization, component.dimensions.layer_bytes
    itemsize = np.dtype(manifest.precision.dtype).itemsize
    return min(sizes) / (quantization.layer_bits / 8 if quantization else itemsize)


@dataclass
class Peak:
    bytes: int = 0


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def gpu_bytes(cuda: Cuda) -> int:
    """In use on the whole GPU."""
    free, total = cuda("cudaMemGetInfo")
    return int(total - free)


@contextmanager
def peak_memory(in_use: Callable[[], int]) -> Iterator[Peak]:
    """The most that the block adds. Sampling disturbs a timing."""
    before, peak, ended = in_use(), Peak(), threading.Event()

    def watch() -> None:
        has_ended = False
        while not has_ended:
            has_ended = ended.wait(_SAMPLE_SECONDS)
            peak.bytes = max(peak.bytes, in_use() - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        ended.set()
        watcher.join()


def bandwidth(memory: Memory) -> float:
    """Bytes a second: read by every core of the host, or read and written by a GPU."""
    if memory is HOST:
        parts = np.array_split(np.ones(_STREAMED_BYTES // 8, np.int64), cores := usable_cores())
        with ThreadPoolExecutor(cores) as threads:
            return _STREAMED_BYTES / _seconds(lambda: list(threads.map(np.max, parts)))
    source, destination = (memory.allocate((_STREAMED_BYTES // 2,), np.uint8) for _ in "ab")

    def copy() -> None:
        memory.copy(destination, source)
        memory.synchronize()

    return _STREAMED_BYTES / _seconds(copy)


def host_flops() -> float:
    """Of a large fp32 matmul."""
    matrix = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    return 2 * _MATRIX_SIDE**3 / _seconds(partial(np.matmul, matrix, matrix, matrix.copy()))


def _seconds(work: Callable[[], object], runs: int = 5) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
