"""`cuda.bindings.runtime`, with the ways that a real device punishes mistakes.

Addresses cannot be read from the host, new memory holds NaNs, and work happens only when its
stream is synchronised.
"""

import ctypes

import numpy as np
from cuda.bindings import runtime as real

Status = real.cudaError_t
OK = (Status.cudaSuccess,)


def _host_bytes(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


class Device:
    def __init__(self):
        self.allocations = {}
        self.streams = {}
        self.bytes_moved = dict.fromkeys(real.cudaMemcpyKind, 0)
        self.compute_capability = (8, 9)
        self.capacity = 1 << 32
        self._next_address = 1 << 60

    def allocate(self, size):
        address = self._next_address
        self._next_address += (size // 256 + 2) * 256
        self.allocations[address] = np.full(size, 0xFF, np.uint8)
        return address

    def bytes_at(self, address, count):
        for start, block in list(self.allocations.items()):
            if start <= address and address + count <= start + len(block):
                return block[address - start : address - start + count]
        raise AssertionError(f"{count} bytes at {address:#x} are not inside a live allocation")

    def array_at(self, address, shape, dtype):
        count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.bytes_at(address, count).view(dtype).reshape(shape)

    def enqueue(self, stream, work):
        assert stream in self.streams, "not a stream that the program created"
        self.streams[stream].append(work)

    def drain(self, stream):
        queue = self.streams[stream]
        while queue:
            queue.pop(0)()


class CudaRuntime:
    cudaError_t = Status
    cudaDeviceAttr = real.cudaDeviceAttr
    cudaMemcpyKind = real.cudaMemcpyKind
    cudaStreamNonBlocking = real.cudaStreamNonBlocking

    def __init__(self, device):
        self._device = device

    def cudaGetDeviceCount(self):
        return (*OK, 1)

    def cudaDeviceGetAttribute(self, attr, device):
        major, minor = self._device.compute_capability
        known = {
            "cudaDevAttrComputeCapabilityMajor": major,
            "cudaDevAttrComputeCapabilityMinor": minor,
        }
        return (*OK, known[attr.name])

    def cudaStreamCreateWithFlags(self, flags):
        stream = 0x1000 + len(self._device.streams)
        self._device.streams[stream] = []
        return (*OK, real.cudaStream_t(stream))

    def cudaStreamDestroy(self, stream):
        self._device.streams[stream] = None
        return OK

    def cudaStreamSynchronize(self, stream):
        self._device.drain(stream)
        return OK

    def cudaMalloc(self, size):
        if size > self._device.capacity:
            return Status.cudaErrorMemoryAllocation, None
        return (*OK, self._device.allocate(size))

    def cudaFree(self, devPtr):
        # Queued work already holds its arrays, which stands for the real call's wait.
        del self._device.allocations[devPtr]
        return OK

    def cudaMemsetAsync(self, devPtr, value, count, stream):
        target = self._device.bytes_at(devPtr, count)
        self._device.enqueue(stream, lambda: target.fill(value))
        return OK

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        device, kinds = self._device, self.cudaMemcpyKind
        from_host, to_host = (
            kind == kinds.cudaMemcpyHostToDevice,
            kind == kinds.cudaMemcpyDeviceToHost,
        )
        source = _host_bytes(src, count).copy() if from_host else device.bytes_at(src, count)
        target = _host_bytes(dst, count) if to_host else device.bytes_at(dst, count)
        assert not np.shares_memory(source, target), "overlapping copies are undefined"
        device.bytes_moved[kind] += count
        device.enqueue(stream, lambda: np.copyto(target, source))
        return OK
