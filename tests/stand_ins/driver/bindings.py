"""`cuda.bindings.runtime` over the stand-in library. The real one has a runtime of its own."""

import ctypes
from contextlib import contextmanager

from cuda.bindings import runtime as real

# These take a pointer to their result first.
_RESULTS = {
    **dict.fromkeys(("cudaGetDeviceCount", "cudaGetDevice", "cudaDriverGetVersion"), ctypes.c_int),
    **dict.fromkeys(("cudaMalloc", "cudaHostAlloc", "cudaGraphInstantiate"), ctypes.c_size_t),
    **dict.fromkeys(("cudaStreamCreateWithFlags", "cudaEventCreateWithFlags"), ctypes.c_size_t),
}


class Bindings:
    def __init__(self):
        self._library = ctypes.CDLL("libcudart.so")
        self._library.end_log.restype = ctypes.c_char_p
        self.capability = ctypes.c_int.in_dll(self._library, "capability")
        self.capacity = ctypes.c_size_t.in_dll(self._library, "capacity")
        self.held = ctypes.c_size_t.in_dll(self._library, "held")

    def __getattr__(self, name):
        member = getattr(real, name)
        if isinstance(member, type) or not callable(member):
            return member

        def call(*arguments):
            results = [_RESULTS[name]()] if name in _RESULTS else []
            numbers = (ctypes.c_size_t(int(each)) for each in arguments)
            status = getattr(self._library, name)(*map(ctypes.byref, results), *numbers)
            return real.cudaError_t(status), *(each.value for each in results)

        return call

    def cudaGetDeviceProperties(self, device):
        properties = real.cudaDeviceProp()
        properties.name = b"Stand-in GPU".ljust(256, b"\0")
        properties.major, properties.minor = divmod(self.capability.value, 10)
        return real.cudaError_t.cudaSuccess, properties

    def cudaStreamEndCapture(self, stream):
        graph = ctypes.c_size_t()
        status = self._library.cudaStreamEndCapture(ctypes.c_size_t(stream), ctypes.byref(graph))
        return real.cudaError_t(status), graph.value

    def cudaMemcpy3DAsync(self, p, stream):
        return (real.cudaError_t.cudaSuccess,)

    @contextmanager
    def logged(self, lines):
        """Adds a line to `lines` for each call: its kind, and then a name or a size."""
        self._library.start_log()
        try:
            yield
        finally:
            lines += self._library.end_log().decode().splitlines()
