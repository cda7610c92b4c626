"""The interface that every backend implements: memory and tensors, sessions and their runs."""

import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mmexport.runtime.bundle.components import Component, Port, Stage
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.utils import Array

Work = Callable[[], None]

# A run on the CPU with a tensor this large gives its memory back. It is slow enough to afford that.
LARGE_BYTES = 32 << 20


@dataclass(frozen=True)
class Tensor:
    """A dense view of part of an allocation."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object  # the allocation lives as long as any view of it
    memory: "Memory"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def front(self, shape: tuple[int, ...]) -> "Tensor":
        """A view of the start of this buffer, with another shape."""
        if math.prod(shape) > math.prod(self.shape):
            raise ValueError(f"shape {shape} does not fit a buffer of shape {self.shape}")
        return Tensor(self.address, shape, self.dtype, self.owner, self.memory)

    def rows(self, start: int, count: int) -> "Tensor":
        return self._from_row(start, count, (count, *self.shape[1:]))

    def __getitem__(self, index: int) -> "Tensor":
        return self._from_row(index, 1, self.shape[1:])

    def read(self) -> Array:
        return self.memory.read(self)[0]

    def fill(self, values: "ArrayLike | Tensor") -> None:
        """Overwrite this tensor with host values, or with a tensor in any memory."""
        if not isinstance(values, Tensor):
            self.memory.write(self, values)
        elif type(values.memory) is type(self.memory) and values.dtype == self.dtype:
            self.memory.copy(self, values)
        else:
            self.memory.write(self, values.read().reshape(self.shape))

    def _from_row(self, start: int, count: int, shape: tuple[int, ...]) -> "Tensor":
        if start < 0 or start + count > self.shape[0]:
            raise IndexError(f"rows {start} to {start + count} are outside shape {self.shape}")
        address = self.address + start * (self.nbytes // self.shape[0])
        return Tensor(address, shape, self.dtype, self.owner, self.memory)


class Offset(NamedTuple):
    """A row and column, the same in every plane of a [planes, rows, columns] tensor."""

    tensor: Tensor
    row: int
    column: int


class Memory(ABC):
    """One device's memory. Its operations and the backend's runs take effect in call order."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """A zeroed tensor, on the 256-byte alignment that TensorRT requires."""

    def recycle(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """Allocate a tensor that lives no longer than a request, perhaps reusing a block."""
        return self.allocate(shape, dtype)

    def discard(self, tensor: Tensor) -> None:  # noqa: B027
        """Allow the memory behind a tensor's whole allocation to be freed until it is written."""

    def check(self) -> None:  # noqa: B027
        """Raise if the device has failed permanently. Any thread may call this."""

    @abstractmethod
    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        """Fill `tensor` with `values`, converted to its dtype and broadcast to its shape."""

    @abstractmethod
    def read(self, *tensors: Tensor) -> list[Array]:
        """Wait for earlier work, and return host copies that the caller owns."""

    @abstractmethod
    def copy(self, destination: Tensor, source: Tensor) -> None:
        """Copy a tensor. `source` may be on another device of the same kind."""

    @abstractmethod
    def copy_box(self, destination: Offset, source: Offset, rows: int, columns: int) -> None: ...

    @abstractmethod
    def zero(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def mirror(self, tensor: Tensor) -> Array:
        """A host array at a fixed address, for the asynchronous `upload` and `download`."""

    @abstractmethod
    def upload(self, tensor: Tensor, mirror: Array) -> None: ...

    @abstractmethod
    def download(self, mirror: Array, tensor: Tensor) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...


def host_view(tensor: Tensor) -> Array:
    """The numpy array over a tensor of `HOST`."""
    assert isinstance(tensor.owner, np.ndarray)
    offset = tensor.address - tensor.owner.ctypes.data
    return np.ndarray(tensor.shape, tensor.dtype, tensor.owner.data, offset)


class _HostMemory(Memory):
    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        dtype = np.dtype(dtype)
        # Small pages, mapped on first use, so an unused KV cache costs no RAM. With np.zeros,
        # a huge page would be filled for the first token of every head.
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        block = np.frombuffer(pages, np.uint8)
        return Tensor(block.ctypes.data, shape, dtype, block, self)

    def discard(self, tensor: Tensor) -> None:
        if sys.platform == "linux":
            block: Any = tensor.owner
            block.base.obj.madvise(mmap.MADV_DONTNEED)

    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        host_view(tensor)[...] = values

    def read(self, *tensors: Tensor) -> list[Array]:
        return [host_view(tensor).copy() for tensor in tensors]

    def copy(self, destination: Tensor, source: Tensor) -> None:
        host_view(destination)[...] = host_view(source).reshape(destination.shape)

    def copy_box(self, destination: Offset, source: Offset, rows: int, columns: int) -> None:
        target, values = (
            host_view(tensor)[:, row : row + rows, column : column + columns]
            for tensor, row, column in (destination, source)
        )
        target[...] = values

    def zero(self, tensor: Tensor) -> None:
        host_view(tensor)[...] = 0

    def mirror(self, tensor: Tensor) -> Array:
        return host_view(tensor)

    def upload(self, tensor: Tensor, mirror: Array) -> None:
        """A mirror is the tensor itself."""

    def download(self, mirror: Array, tensor: Tensor) -> None:
        """A mirror is the tensor itself."""

    def synchronize(self) -> None:
        """Nothing is ever queued."""


HOST = _HostMemory()


class ExecutionContext(ABC):
    """A loaded stage in one profile. It remembers its tensors between runs."""

    @abstractmethod
    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Attach a tensor to every port. The caller keeps the tensors alive."""

    @abstractmethod
    def run(self) -> None:
        """Queue one run. `Memory.read` waits for it."""

    def is_capturable(self) -> bool:
        return False


class Session(ABC):
    """A loaded stage."""

    @abstractmethod
    def open(self, profile: str, captured: bool) -> ExecutionContext:
        """Create an execution context. A context that will be `captured` is bound only once."""


class Backend(ABC):
    """Loads and runs stages with one library on one device."""

    memory: Memory
    identity: str  # the library and the device; a passed probe holds only for this identity
    remedy = ""  # what to try when its results are wrong
    compiles_eagerly = False  # for benchmarks: a new shape waits for its specialised kernels
    rounds_inputs = False  # whether kernels for quantised weights also quantise their inputs

    @abstractmethod
    def stages_of(self, component: Component) -> tuple[Stage, ...]: ...

    @abstractmethod
    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Session: ...

    def capture(self, work: Work) -> Work:
        """A faster way to repeat `work`, which has run once and uses capturable contexts."""
        return work

    def verifies_batches(self, stage: Stage) -> bool:
        """Whether one run can add several tokens to each of several sequences."""
        return True

    def is_batch_invariant(self, component: Component) -> bool:
        """Whether a token's results have the same bits, whatever other tokens share its run."""
        return False

    def identity_for(self, component: Component) -> str:
        return self.identity

    def dtype_of(self, port: Port) -> np.dtype[Any]:
        """A port's dtype in memory. The reference backends compute 16-bit graphs in fp32."""
        return np.dtype(port.dtype)


def magnifies_differences(component: Component, backend: Backend) -> bool:
    """Whether the other tokens in a run could change a token's answer.

    Most kernels differ in the last bit with the number of rows. One that then rounds its inputs to
    8 bits magnifies that.
    """
    is_rounded = backend.rounds_inputs and component.export.quantization is not None
    return is_rounded and not backend.is_batch_invariant(component)


@dataclass(frozen=True)
class LoadedStage:
    stage: Stage
    backend: Backend
    session: Session
