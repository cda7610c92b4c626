"""One GPU's memory, the stream that all of our work there is queued on, and CUDA graphs."""

import ctypes
import gc
import logging
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mmexport.runtime.backends.base import Memory, Offset, Tensor
from mmexport.runtime.backends.cuda import Cuda
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import Array

LEGACY_STREAM = 1  # the handle of CUDA's stream 0, which is also DLPack's number for it
SPARE_BLOCKS, LARGEST_SPARE = 8, 32 << 20
# Uploaded arrays are kept until a synchronise. These limits force one on a GPU that runs only
# early stages, since nothing else waits for it.
_MOST_STAGED, _MOST_STAGED_BYTES = 256, 1 << 28

logger = logging.getLogger("mmexport")


class _Allocation:
    """Owns device memory. cudaFree waits for the device, so queued work can still use it."""


@dataclass(eq=False)
class Lease:
    """Owns a block for as long as a recycled tensor lives."""

    readers: set[int] = field(default_factory=set)  # streams that DLPack shared the block with


class CudaMemory(Memory):
    def __init__(self, device: int = 0) -> None:
        self.device = device
        self.cuda = cuda = Cuda(device)
        self._kinds = cuda.api.cudaMemcpyKind
        self.stream = int(cuda("cudaStreamCreateWithFlags", cuda.api.cudaStreamNonBlocking)[0])
        cuda.release_with(self, "cudaStreamDestroy", self.stream)
        self._event, self._idle_event = self._new_event(), self._new_event()
        self._staged: list[Array] = []
        self._spares: deque[tuple[Tensor, set[int]]] = deque(maxlen=SPARE_BLOCKS)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        dtype = np.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            (address,) = self.cuda("cudaMalloc", nbytes)
        except MMExportError as error:
            raise MMExportError(
                f"cannot allocate {nbytes:,} bytes on GPU {self.device} ({error}): free some, or "
                "rebuild with a lower --max-context, --max-batch or --max-image-tokens"
            ) from error
        tensor = Tensor(int(address), shape, dtype, _Allocation(), self)
        self.cuda.release_with(tensor.owner, "cudaFree", tensor.address)
        self.zero(tensor)
        return tensor

    def recycle(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """Allocate from a few spare blocks, since cudaFree waits for every library's work."""
        dtype = np.dtype(dtype)
        size = 1 << (math.prod(shape) * dtype.itemsize - 1).bit_length()
        if size > LARGEST_SPARE:
            return self.allocate(shape, dtype)
        block = self._spare(size) or self.allocate((size,), np.uint8)
        lease = Lease()
        weakref.finalize(lease, self._spares.append, (block, lease.readers)).atexit = False
        return replace(block, shape=shape, dtype=dtype, owner=lease)

    def check(self) -> None:
        """Raise after an illegal address or a failed launch, which last until the process ends."""
        self.cuda("cudaEventQuery", self._idle_event)

    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        array = np.asarray(values, tensor.dtype)
        if array.shape != tensor.shape:
            array = np.broadcast_to(array, tensor.shape)
        self.upload(tensor, array := np.ascontiguousarray(array))
        self._staged.append(array)  # a GPU that shares the host's pages reads them later
        held = sum(each.nbytes for each in self._staged)
        if len(self._staged) > _MOST_STAGED or held > _MOST_STAGED_BYTES:
            self.synchronize()

    def read(self, *tensors: Tensor) -> list[Array]:
        arrays = [np.empty(tensor.shape, tensor.dtype) for tensor in tensors]
        for array, tensor in zip(arrays, tensors, strict=True):
            self.download(array, tensor)
        self.synchronize()
        return arrays

    def copy(self, destination: Tensor, source: Tensor) -> None:
        if destination.nbytes != source.nbytes:
            raise ValueError(f"cannot copy shape {source.shape} to {destination.shape}")
        other = source.memory
        assert isinstance(other, CudaMemory)
        if other is self:
            kind = self._kinds.cudaMemcpyDeviceToDevice
            self._copy(destination.address, source.address, source, kind)
            return
        other.order(other.stream, self.stream, self)
        ends = (destination.address, self.device, source.address, other.device)
        self.cuda("cudaMemcpyPeerAsync", *ends, source.nbytes, self.stream)
        self.order(self.stream, other.stream, other)  # or the source could be overwritten first

    def copy_box(self, destination: Offset, source: Offset, rows: int, columns: int) -> None:
        copy = self.cuda.api.cudaMemcpy3DParms()
        self._locate(copy.dstPtr, copy.dstPos, destination)
        self._locate(copy.srcPtr, copy.srcPos, source)
        extent, tensor = copy.extent, source.tensor
        extent.width = columns * tensor.dtype.itemsize
        extent.height, extent.depth = rows, tensor.shape[0]
        copy.kind = self._kinds.cudaMemcpyDeviceToDevice
        self.cuda("cudaMemcpy3DAsync", copy, self.stream)

    def zero(self, tensor: Tensor) -> None:
        self.cuda("cudaMemsetAsync", tensor.address, 0, tensor.nbytes, self.stream)

    def mirror(self, tensor: Tensor) -> Array:
        (address,) = self.cuda("cudaHostAlloc", tensor.nbytes, self.cuda.api.cudaHostAllocDefault)
        pinned = (ctypes.c_uint8 * tensor.nbytes).from_address(int(address))
        self.cuda.release_with(pinned, "cudaFreeHost", int(address))
        return np.ndarray(tensor.shape, tensor.dtype, memoryview(pinned))

    def upload(self, tensor: Tensor, mirror: Array) -> None:
        self._copy(tensor.address, mirror.ctypes.data, tensor, self._kinds.cudaMemcpyHostToDevice)

    def download(self, mirror: Array, tensor: Tensor) -> None:
        self._copy(mirror.ctypes.data, tensor.address, tensor, self._kinds.cudaMemcpyDeviceToHost)

    def synchronize(self) -> None:
        staged, self._staged = self._staged, []
        self.cuda("cudaStreamSynchronize", self.stream)
        staged.clear()

    def order(self, earlier: int, later: int, waiter: "CudaMemory | None" = None) -> None:
        """Make stream `later`, on `waiter`'s GPU or ours, wait for work now in `earlier`."""
        self.cuda("cudaEventRecord", self._event, earlier)
        (waiter or self).cuda("cudaStreamWaitEvent", later, self._event, 0)

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        """Queue work on a caller's stream, in order with ours since buffers are reused."""
        own = self.stream
        self.order(own, stream)
        self.stream = stream
        try:
            yield
        finally:
            self.stream = own
            self.order(stream, own)

    def _spare(self, size: int) -> Tensor | None:
        """A zeroed spare block, if any. Blocks shared with other streams are left to cudaFree.

        Such a stream cannot be waited for, since it may have been destroyed.
        """
        for _ in range(len(self._spares)):  # rotated, since any thread may append meanwhile
            block, readers = self._spares.popleft()
            if block.nbytes == size and readers <= {self.stream, LEGACY_STREAM}:
                if LEGACY_STREAM in readers:
                    self.order(LEGACY_STREAM, self.stream)
                self.zero(block)
                return block
            self._spares.append((block, readers))
        return None

    def _new_event(self) -> Any:
        (event,) = self.cuda("cudaEventCreateWithFlags", self.cuda.api.cudaEventDisableTiming)
        self.cuda.release_with(self, "cudaEventDestroy", event)
        return event

    def _copy(self, destination: int, source: int, like: Tensor, kind: Any) -> None:
        self.cuda("cudaMemcpyAsync", destination, source, like.nbytes, kind, self.stream)

    @staticmethod
    def _locate(pointer: Any, position: Any, offset: Offset) -> None:
        """Fill in one end of a cudaMemcpy3D. Along a row, CUDA counts in bytes."""
        tensor, row, column = offset
        _, rows, columns = tensor.shape
        pointer.ptr, pointer.ysize = tensor.address, rows
        pointer.pitch = pointer.xsize = columns * tensor.dtype.itemsize
        position.x, position.y = column * tensor.dtype.itemsize, row


class CudaGraph:
    """`work` captured, without running it, for replay. Its addresses must all stay valid."""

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
    with cuda.current(), _NO_COLLECTION:
        cuda("cudaStreamBeginCapture", memory.stream, mode)
        try:
            work()
        except BaseException:
            status, partial = cuda.api.cudaStreamEndCapture(memory.stream)
            if status == cuda.api.cudaError_t.cudaSuccess:
                cuda("cudaGraphDestroy", partial)
            cuda.api.cudaGetLastError()  # clear the error, or another library would report it
            raise
        try:
            return cuda("cudaStreamEndCapture", memory.stream)[0]
        except MMExportError:
            cuda.api.cudaGetLastError()
            raise


class _CollectionPause:
    """Pauses garbage collection: freeing a tensor calls cudaFree, which a capture forbids.

    The collector is the whole process's, so it resumes only once no thread is capturing.
    """

    def __init__(self) -> None:
        self._lock, self._captures, self._was_enabled = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._captures:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._captures += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._captures -= 1
            if not self._captures and self._was_enabled:
                gc.enable()


_NO_COLLECTION = _CollectionPause()
