"""`cuda.bindings.runtime`, with the ways that real devices punish mistakes.

Addresses cannot be read from the host, new memory holds NaNs, and work happens only when its
stream is synchronised, or waited for by one that is. A capture records work and allows no waiting.
"""

import ctypes
import threading
import uuid
from collections import Counter
from itertools import count as counter

import numpy as np
from cuda.bindings import driver
from cuda.bindings import runtime as real

Status, Kind = real.cudaError_t, real.cudaMemcpyKind
OK = (Status.cudaSuccess,)


def _host_bytes(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


class Stream:
    def __init__(self, gpu):
        self.gpu = gpu
        self.queue, self.done = [], 0
        self.recording = None
        self.capturer = None  # the thread that is capturing, unless the capture binds every thread
        self.spoilt = False

    def drain(self, until=None):
        assert self.recording is None, "a stream that is capturing cannot be waited for"
        while self.queue and (until is None or self.done < until):
            self.done += 1
            self.queue.pop(0)()


class Streams(dict):
    def __missing__(self, handle):
        """CUDA's legacy stream needs no creating."""
        assert handle == 1
        return self.setdefault(handle, Stream(0))


class Device:
    """All of a machine's GPUs."""

    def __init__(self):
        self.allocations, self.owners, self.pinned = {}, {}, {}
        self.streams, self.events, self.graphs = Streams(), {}, {}
        self.bytes_moved, self.calls = dict.fromkeys(Kind, 0), Counter()
        self.names, self.compute_capability = ["Stand-in GPU"] * 3, (8, 9)
        self.other_capabilities = {}  # by GPU
        self.uuid = uuid.uuid4().bytes
        self.capacity, self.is_integrated = 1 << 32, False
        self.fault = None  # a status that has spoilt the context
        self.misplaced = []  # TensorRT's objects that were destroyed with another GPU current
        self.handles = counter(0x1000)
        self._thread = threading.local()
        self._next_address = 1 << 60

    @property
    def current(self):
        return self.pushed[-1] if self.pushed else 0

    @property
    def pushed(self):
        return vars(self._thread).setdefault("gpus", [])

    @property
    def bound(self):
        """The GPU whose context this thread has. A new thread has none, though its GPU is 0."""
        return self.pushed[-1] if self.pushed else vars(self._thread).get("implied")

    def bind(self):
        """As the runtime does, in any call that needs a context."""
        if not self.pushed:
            self._thread.implied = 0

    def allocate(self, size):
        self.bind()
        self.calls["allocate"] += 1
        self.forbid_capture()
        address = self._next_address
        self._next_address += (size // 256 + 2) * 256
        self.allocations[address] = np.full(size, 0xFF, np.uint8)
        self.owners[address] = self.current
        return address

    def forbid_capture(self):
        """CUDA's rule for unsafe calls: another thread's capture counts only if it is global."""
        for stream in list(self.streams.values()):
            assert stream.recording is None or stream.capturer not in (None, threading.get_ident())

    def bytes_at(self, address, count, gpu=None):
        for start, block in list(self.allocations.items()):
            if start <= address and address + count <= start + len(block):
                assert gpu in (None, self.owners[start]), f"{address:#x} is on another GPU"
                return block[address - start : address - start + count]
        raise AssertionError(f"{count} bytes at {address:#x} are not inside a live allocation")

    def array_at(self, address, shape, dtype, gpu=None):
        count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.bytes_at(address, count, gpu).view(dtype).reshape(shape)

    def is_pinned(self, address):
        return any(0 <= address - start < len(block) for start, block in list(self.pinned.items()))

    def enqueue(self, handle, work):
        stream = self.streams[handle]
        assert stream.gpu == self.current, "the stream is not the current GPU's"
        (stream.queue if stream.recording is None else stream.recording).append(work)


class CudaDriver:
    CUresult = driver.CUresult

    def __init__(self, device):
        self._device = device

    def cuDeviceGet(self, ordinal):
        return self.CUresult.CUDA_SUCCESS, driver.CUdevice(ordinal)

    def cuDevicePrimaryCtxRetain(self, dev):
        return self.CUresult.CUDA_SUCCESS, driver.CUcontext(int(dev) + 1)

    def cuCtxGetCurrent(self):
        bound = self._device.bound
        return self.CUresult.CUDA_SUCCESS, driver.CUcontext(0 if bound is None else bound + 1)

    def cuCtxPushCurrent(self, ctx):
        self._device.pushed.append(int(ctx) - 1)
        return (self.CUresult.CUDA_SUCCESS,)

    def cuCtxPopCurrent(self):
        return self.CUresult.CUDA_SUCCESS, driver.CUcontext(self._device.pushed.pop() + 1)


class CudaRuntime:
    cudaError_t = Status
    cudaEventDisableTiming = real.cudaEventDisableTiming
    cudaHostAllocDefault = real.cudaHostAllocDefault
    cudaMemcpy3DParms = real.cudaMemcpy3DParms
    cudaMemcpyKind = Kind
    cudaStreamCaptureMode = real.cudaStreamCaptureMode
    cudaStreamNonBlocking = real.cudaStreamNonBlocking

    def __init__(self, device):
        self._device = device

    def cudaGetDeviceCount(self):
        return (*OK, len(self._device.names))

    def cudaGetDevice(self):
        return (*OK, self._device.current)

    def cudaGetDeviceProperties(self, device):
        properties = real.cudaDeviceProp()
        properties.name = self._device.names[device].encode().ljust(256, b"\0")
        usual = self._device.compute_capability
        properties.major, properties.minor = self._device.other_capabilities.get(device, usual)
        properties.totalGlobalMem = self._device.capacity
        properties.integrated = int(self._device.is_integrated)
        ctypes.memmove(properties.uuid.getPtr(), bytes([device]) + self._device.uuid[1:], 16)
        return (*OK, properties)

    def cudaDriverGetVersion(self):
        return (*OK, 13000)

    def cudaGetLastError(self):
        return OK

    def cudaStreamCreateWithFlags(self, flags):
        self._device.streams[handle := next(self._device.handles)] = Stream(self._device.current)
        return (*OK, real.cudaStream_t(handle))

    def cudaStreamDestroy(self, stream):
        del self._device.streams[stream]
        return OK

    def cudaStreamSynchronize(self, stream):
        self._device.calls["synchronize"] += 1
        self._device.streams[stream].drain()
        return OK

    def cudaEventCreateWithFlags(self, flags):
        self._device.events[handle := next(self._device.handles)] = (self._device.current, None)
        return (*OK, real.cudaEvent_t(handle))

    def cudaEventDestroy(self, event):
        del self._device.events[int(event)]
        return OK

    def cudaEventQuery(self, event):
        assert int(event) in self._device.events
        return (self._device.fault or Status.cudaSuccess,)

    def cudaEventRecord(self, event, stream):
        gpu, _ = self._device.events[int(event)]
        source = self._device.streams[stream]
        assert source.gpu == gpu, "an event is recorded on a stream of its own GPU"
        position = source.done + len(source.queue)
        self._device.events[int(event)] = (gpu, lambda: source.drain(position))
        return OK

    def cudaStreamWaitEvent(self, stream, event, flags):
        self._device.enqueue(stream, self._device.events[int(event)][1])
        return OK

    def cudaMalloc(self, size):
        if size > self._device.capacity:
            return Status.cudaErrorMemoryAllocation, None
        return (*OK, self._device.allocate(size))

    def cudaMemGetInfo(self):
        used = sum(each.nbytes for each in list(self._device.allocations.values()))
        return (*OK, self._device.capacity - used, self._device.capacity)

    def cudaFree(self, devPtr):
        # Queued work already holds its arrays, which stands for the real call's wait.
        self._device.forbid_capture()
        self._device.calls["free"] += 1
        del self._device.allocations[devPtr]
        return OK

    def cudaHostAlloc(self, size, flags):
        self._device.forbid_capture()
        block = np.full(size, 0xFF, np.uint8)
        self._device.pinned[block.ctypes.data] = block
        return (*OK, block.ctypes.data)

    def cudaFreeHost(self, ptr):
        del self._device.pinned[ptr]
        return OK

    def cudaMemsetAsync(self, devPtr, value, count, stream):
        target = self._device.bytes_at(devPtr, count, self._device.current)
        self._device.enqueue(stream, lambda: target.fill(value))
        return OK

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        device, gpu = self._device, self._device.current
        from_host, to_host = (
            kind == Kind.cudaMemcpyHostToDevice,
            kind == Kind.cudaMemcpyDeviceToHost,
        )
        source = _host_bytes(src, count) if from_host else device.bytes_at(src, count, gpu)
        target = _host_bytes(dst, count) if to_host else device.bytes_at(dst, count, gpu)
        if (from_host or to_host) and not device.is_pinned(src if from_host else dst):
            assert device.streams[stream].recording is None, "pageable memory cannot be captured"
            if from_host and not device.is_integrated:  # or it is read when the stream gets there
                source = source.copy()
        return self._copy(target, source, kind, stream)

    def cudaMemcpyPeerAsync(self, dst, dstDevice, src, srcDevice, count, stream):
        target = self._device.bytes_at(dst, count, dstDevice)
        source = self._device.bytes_at(src, count, srcDevice)
        return self._copy(target, source, Kind.cudaMemcpyDefault, stream)

    def cudaMemcpy3DAsync(self, p, stream):
        width, height, depth = p.extent.width, p.extent.height, p.extent.depth

        def box(pointer, at):
            assert at.x + width <= pointer.pitch
            assert at.y + height <= pointer.ysize
            shape = (at.z + depth, pointer.ysize, pointer.pitch)
            whole = self._device.array_at(pointer.ptr, shape, np.uint8, self._device.current)
            return whole[at.z :, at.y : at.y + height, at.x : at.x + width]

        assert p.kind == Kind.cudaMemcpyDeviceToDevice
        return self._copy(box(p.dstPtr, p.dstPos), box(p.srcPtr, p.srcPos), p.kind, stream)

    def cudaStreamBeginCapture(self, stream, mode):
        assert isinstance(mode, self.cudaStreamCaptureMode)
        source = self._device.streams[stream]
        is_global = mode == self.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal
        source.capturer, source.recording = None if is_global else threading.get_ident(), []
        return OK

    def cudaStreamEndCapture(self, stream):
        source = self._device.streams[stream]
        recorded, spoilt, source.recording, source.spoilt = (
            source.recording,
            source.spoilt,
            None,
            False,
        )
        if spoilt:
            return Status.cudaErrorStreamCaptureInvalidated, None
        self._device.graphs[handle := next(self._device.handles)] = recorded
        return (*OK, real.cudaGraph_t(handle))

    def cudaGraphInstantiate(self, graph, flags):
        device = self._device
        device.calls["instantiate"] += 1
        device.graphs[handle := next(device.handles)] = device.graphs[int(graph)]
        return (*OK, real.cudaGraphExec_t(handle))

    def cudaGraphDestroy(self, graph):
        del self._device.graphs[int(graph)]
        return OK

    def cudaGraphExecDestroy(self, graphExec):
        del self._device.graphs[int(graphExec)]
        return OK

    def cudaGraphLaunch(self, graphExec, stream):
        self._device.calls["launch"] += 1
        for work in self._device.graphs[int(graphExec)]:
            self._device.enqueue(stream, work)
        return OK

    def _copy(self, target, source, kind, stream):
        assert not np.shares_memory(source, target), "overlapping copies are undefined"
        moved = self._device.bytes_moved

        def work():
            moved[kind] += source.size
            np.copyto(target, source)

        self._device.calls["copy"] += 1
        self._device.enqueue(stream, work)
        return OK
