"""Capturing what is queued on a stream, to launch it again with one call."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.errors import MMExportError

logger = logging.getLogger("mmexport")


class CudaGraph:
    """`work` is recorded, not executed. Every address that it uses must stay valid."""

    def __init__(self, memory: CudaMemory, work: Callable[[], None]) -> None:
        self._memory = memory
        graph = _record(memory, work)
        try:
            (self._executable,) = memory.cuda("cudaGraphInstantiate", graph, 0)
        finally:
            memory.cuda("cudaGraphDestroy", graph)
        memory.cuda.release_with(self, "cudaGraphExecDestroy", self._executable)

    def __call__(self) -> None:
        self._memory.cuda("cudaGraphLaunch", self._executable, self._memory.stream)


def capture_or_run(memory: CudaMemory, work: Callable[[], None]) -> Callable[[], None]:
    try:
        return CudaGraph(memory, work)
    except MMExportError as error:
        logger.warning("decoding without CUDA graphs, which is slower: %s", error)
        return work


def _record(memory: CudaMemory, work: Callable[[], None]) -> Any:
    cuda = memory.cuda
    # In the default mode, an allocation by any other thread would spoil the capture.
    mode = cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
    with cuda.current(), _no_collection():
        cuda("cudaStreamBeginCapture", memory.stream, mode)
        try:
            work()
        except BaseException:
            status, partial = cuda.api.cudaStreamEndCapture(memory.stream)
            if status == cuda.api.cudaError_t.cudaSuccess:
                cuda("cudaGraphDestroy", partial)
            cuda.api.cudaGetLastError()  # or the next library to ask would take it for its own
            raise
        try:
            return cuda("cudaStreamEndCapture", memory.stream)[0]
        except MMExportError:
            cuda.api.cudaGetLastError()
            raise


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a tensor calls cudaFree, which is not allowed during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
