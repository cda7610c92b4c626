"""Buffers addressed the same way on the host and on a GPU."""

import math
import mmap
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy the name "bfloat16")
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Tensor:
    """A dense view of part of an allocation."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object  # the allocation lives as long as any view of it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def front(self, shape: tuple[int, ...]) -> "Tensor":
        """The start of this buffer, seen with another shape."""
        if math.prod(shape) > math.prod(self.shape):
            raise ValueError(f"shape {shape} does not fit a buffer of shape {self.shape}")
        return replace(self, shape=shape)

    def rows(self, start: int, count: int) -> "Tensor":
        if start < 0 or start + count > self.shape[0]:
            raise IndexError(f"rows {start} to {start + count} are outside shape {self.shape}")
        address = self.address + start * (self.nbytes // self.shape[0])
        return replace(self, address=address, shape=(count, *self.shape[1:]))

    def __getitem__(self, index: int) -> "Tensor":
        return replace(self.rows(index, 1), shape=self.shape[1:])


class Memory(ABC):
    """Operations take effect in the order of the calls, together with the backend's runs."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """Zeros, on the 256-byte alignment that TensorRT requires."""

    @abstractmethod
    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        """Fill `tensor` with `values`, converted to its dtype and broadcast to its shape."""

    @abstractmethod
    def read(self, *tensors: Tensor) -> list[Array]:
        """Copies on the host, which the caller owns. Waits for earlier work."""

    @abstractmethod
    def copy(self, destination: Tensor, source: Tensor) -> None: ...

    @abstractmethod
    def zero(self, tensor: Tensor) -> None: ...


def host_view(tensor: Tensor) -> Array:
    """The numpy array over a tensor of `HostMemory`."""
    assert isinstance(tensor.owner, np.ndarray)
    offset = tensor.address - tensor.owner.ctypes.data
    return np.ndarray(tensor.shape, tensor.dtype, tensor.owner.data, offset)


class HostMemory(Memory):
    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        dtype = np.dtype(dtype)
        # Small pages, mapped on first use, so an unused context costs no RAM. With np.zeros,
        # a huge page would be filled for the first row of every head.
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        block = np.frombuffer(pages, np.uint8)
        return Tensor(block.ctypes.data, shape, dtype, block)

    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        host_view(tensor)[...] = values

    def read(self, *tensors: Tensor) -> list[Array]:
        return [host_view(tensor).copy() for tensor in tensors]

    def copy(self, destination: Tensor, source: Tensor) -> None:
        host_view(destination)[...] = host_view(source).reshape(destination.shape)

    def zero(self, tensor: Tensor) -> None:
        host_view(tensor)[...] = 0
