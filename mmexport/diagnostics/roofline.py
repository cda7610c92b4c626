"""For `bench`: a request's minimum work, the machine's bandwidth and FLOP/s, and peak memory."""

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

_STREAMED_BYTES = 1 << 29  # more than a processor's cache holds
_MATRIX_SIDE = 2048
_SAMPLE_SECONDS = 0.005


def bytes_per_token(manifest: Manifest, context: int) -> int:
    """Bytes read per decoded token: weights but the embedding, states and `context` KV rows."""
    decoder, itemsize = manifest.decoder, np.dtype(manifest.precision.dtype).itemsize
    table = int(decoder.ports["logits"].shape[1]) * decoder.dimensions.width
    weights = sum(decoder.dimensions.layer_bytes)  # a tied embedding table counts twice here
    weights -= table * (1 if decoder.export.quantization and not decoder.is_imported else itemsize)
    sizes = {"batch": 1, "context": context}
    states = sum(4 * math.prod(port.shape_at(sizes)) for port in decoder.state_ports)
    return (
        weights + states + itemsize * sum(math.prod(p.shape_at(sizes)) for p in decoder.cache_ports)
    )


def tower_flops(manifest: Manifest, prompt: Prompt) -> float:
    """FLOPs of the tower's layers for a prompt. Windowed attention is negligible, and left out."""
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
    """Memory in use on the whole GPU, by all processes."""
    free, total = cuda("cudaMemGetInfo")
    return int(total - free)


@contextmanager
def peak_memory(in_use: Callable[[], int]) -> Iterator[Peak]:
    """Track the peak rise of `in_use()` during the `with` block. The polling disturbs timings."""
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
    """Memory bandwidth in bytes a second: reads by all host cores, or a GPU's reads and writes."""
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
    """The host's FLOP/s on a large fp32 matmul."""
    matrix = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    return 2 * _MATRIX_SIDE**3 / _seconds(partial(np.matmul, matrix, matrix, matrix.copy()))


def _seconds(work: Callable[[], object], runs: int = 5) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)
