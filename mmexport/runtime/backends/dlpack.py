"""Sharing tensors with other libraries through DLPack, in both directions and without a copy."""

import ctypes
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from mmexport.runtime.backends.base import Memory, Tensor
from mmexport.runtime.backends.cuda_memory import LEGACY_STREAM, CudaMemory, Lease
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import Array

_CPU, _CUDA, _PINNED = 1, 2, 3
_CODES = {"int32": 0, "float64": 2, "float32": 2, "float16": 2, "bfloat16": 4, "bool": 6}
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _header(capsule: object) -> _Header:
    return _Header.from_address(_pointer_in(capsule, b"dltensor"))


def _raw_view(
    address: int, shape: tuple[int, ...], itemsize: int, owner: object, strides: object = None
) -> Array:
    """An unsigned view that keeps `owner` alive. Nothing is read, so a GPU address will do."""
    layout = {"shape": shape, "strides": strides, "typestr": f"<u{itemsize}", "version": 3}
    holder = SimpleNamespace(__array_interface__=layout | {"data": (address, False)}, owner=owner)
    return np.asarray(holder)


class DLPackTensor:
    """A fully computed tensor, which `torch.from_dlpack` and the like take without a copy."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.shape, self.dtype = tensor.shape, tensor.dtype

    def numpy(self) -> Array:
        """A copy on the host."""
        return self._tensor.read()

    def __dlpack_device__(self) -> tuple[int, int]:
        memory = self._tensor.memory
        return (_CUDA, memory.device) if isinstance(memory, CudaMemory) else (_CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this tensor can only be shared where it is: use numpy() for a copy")
        tensor = self._tensor
        if isinstance(tensor.owner, Lease):
            tensor.owner.readers.add(stream or LEGACY_STREAM)
        # numpy makes the capsule and later frees it. We then correct the device and the dtype.
        capsule = _raw_view(
            tensor.address, tensor.shape, tensor.dtype.itemsize, tensor
        ).__dlpack__()
        header = _header(capsule)
        header.device_type, header.device_id = self.__dlpack_device__()
        header.code = _CODES[tensor.dtype.name]
        return capsule


def borrow(source: Any, memory: Memory) -> Array | Tensor:
    """View a DLPack tensor: as a `Tensor` ready for `memory`'s stream, or as a host array."""
    if isinstance(source, np.ndarray):
        return source
    device = tuple(map(int, source.__dlpack_device__()))
    gpu = memory if isinstance(memory, CudaMemory) and device == (_CUDA, memory.device) else None
    if gpu is None and device[0] not in (_CPU, _PINNED):
        where = f"GPU {memory.device} or " if isinstance(memory, CudaMemory) else ""
        raise MMExportError(f"the tensor is on another device: move it to {where}the CPU")
    try:
        with gpu.cuda.current() if gpu else nullcontext():  # torch needs its GPU current
            capsule = source.__dlpack__(stream=gpu.stream or LEGACY_STREAM if gpu else None)
    except (BufferError, RuntimeError) as error:
        raise MMExportError(f"the tensor cannot be shared: {error}") from error
    layout = _Layout.of(_header(capsule))
    if gpu is None:
        view = _raw_view(
            layout.address, layout.shape, layout.dtype.itemsize, capsule, layout.strides
        )
        return view.view(layout.dtype)
    dense = _raw_view(layout.address, layout.shape, layout.dtype.itemsize, None, layout.strides)
    if not dense.flags.c_contiguous:
        raise MMExportError("a tensor on the GPU must be contiguous: call contiguous() on it")
    return Tensor(layout.address, layout.shape, layout.dtype, capsule, gpu)


@dataclass(frozen=True)
class _Layout:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, header: _Header) -> "_Layout":
        known = {(code, 8 * np.dtype(name).itemsize): name for name, code in _CODES.items()}
        if (header.code, header.bits) not in known or not header.data:
            raise MMExportError("the tensor is empty, or does not hold floating-point values")
        dtype, axes = np.dtype(known[header.code, header.bits]), range(header.ndim)
        strides = (
            tuple(header.strides[n] * dtype.itemsize for n in axes) if header.strides else None
        )
        return cls(
            header.data + header.byte_offset, tuple(header.shape[: header.ndim]), strides, dtype
        )
