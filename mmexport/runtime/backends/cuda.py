"""Device memory and one stream, through cuda-bindings."""

import importlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mmexport.runtime.backends.memory import Array, Memory, Tensor
from mmexport.runtime.errors import MMExportError

CUDA_MODULE = "cuda.bindings.runtime"


def missing_gpu_reason() -> str | None:
    cudart = importlib.import_module(CUDA_MODULE)
    try:
        status, count = cudart.cudaGetDeviceCount()
    except RuntimeError as error:  # CUDA 12's bindings raise when there is no driver
        return f"no NVIDIA GPU ({error})"
    if status != cudart.cudaError_t.cudaSuccess:
        return f"no NVIDIA GPU ({status.name})"
    return None if count else "no NVIDIA GPU"


def compute_capability() -> int | None:
    """The first GPU's, as 75 for Turing. None where there is no GPU."""
    try:
        cudart = importlib.import_module(CUDA_MODULE)
    except ImportError:
        return None
    if missing_gpu_reason():
        return None
    attributes = cudart.cudaDeviceAttr
    (major,), (minor,) = (
        _call(cudart, "cudaDeviceGetAttribute", attribute, 0)
        for attribute in (
            attributes.cudaDevAttrComputeCapabilityMajor,
            attributes.cudaDevAttrComputeCapabilityMinor,
        )
    )
    return int(major * 10 + minor)


def _call(cudart: Any, function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(cudart, function)(*arguments)
    if status != cudart.cudaError_t.cudaSuccess:
        raise MMExportError(f"{function} failed with {status.name}")
    return list(results)


def _release_with(owner: object, release: Callable[[], object]) -> None:
    weakref.finalize(owner, release).atexit = False  # the driver may be gone by then


class _Allocation:
    """Owns device memory. cudaFree waits for the device, so work in flight keeps it."""


class CudaMemory(Memory):
    """Uses the first visible GPU, which is every thread's default device."""

    def __init__(self) -> None:
        self._cudart = importlib.import_module(CUDA_MODULE)
        self._call = partial(_call, self._cudart)
        self._kinds = self._cudart.cudaMemcpyKind
        (stream,) = self._call("cudaStreamCreateWithFlags", self._cudart.cudaStreamNonBlocking)
        self.stream = int(stream)
        _release_with(self, partial(self._call, "cudaStreamDestroy", self.stream))

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        dtype = np.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            (address,) = self._call("cudaMalloc", nbytes)
        except MMExportError as error:
            raise MMExportError(
                f"cannot allocate {nbytes:,} bytes on the GPU ({error}): free some, or rebuild "
                "with a lower --max-context, --max-batch or --max-image-tokens"
            ) from error
        tensor = Tensor(int(address), shape, dtype, _Allocation())
        _release_with(tensor.owner, partial(self._call, "cudaFree", tensor.address))
        self.zero(tensor)
        return tensor

    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        array = np.ascontiguousarray(np.broadcast_to(values, tensor.shape), tensor.dtype)
        # CUDA stages pageable memory before this returns, so `array` may then be dropped.
        self._copy(tensor.address, array.ctypes.data, tensor, self._kinds.cudaMemcpyHostToDevice)

    def read(self, *tensors: Tensor) -> list[Array]:
        arrays = [np.empty(tensor.shape, tensor.dtype) for tensor in tensors]
        kind = self._kinds.cudaMemcpyDeviceToHost
        for array, tensor in zip(arrays, tensors, strict=True):
            self._copy(array.ctypes.data, tensor.address, tensor, kind)
        self.synchronize()
        return arrays

    def synchronize(self) -> None:
        self._call("cudaStreamSynchronize", self.stream)

    def copy(self, destination: Tensor, source: Tensor) -> None:
        if destination.nbytes != source.nbytes:
            raise ValueError(f"cannot copy shape {source.shape} to {destination.shape}")
        kind = self._kinds.cudaMemcpyDeviceToDevice
        self._copy(destination.address, source.address, source, kind)

    def zero(self, tensor: Tensor) -> None:
        self._call("cudaMemsetAsync", tensor.address, 0, tensor.nbytes, self.stream)

    def _copy(self, destination: int, source: int, like: Tensor, kind: Any) -> None:
        self._call("cudaMemcpyAsync", destination, source, like.nbytes, kind, self.stream)
