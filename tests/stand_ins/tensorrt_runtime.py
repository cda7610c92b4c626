"""TensorRT's runtime API, held to the rules in NvInferRuntime.h and NvInfer.h.

What TensorRT reports by a return value is reported so here. What it leaves undefined, or ignores
silently, is an AssertionError.
"""

import enum
from types import SimpleNamespace

import numpy as np

from tests.stand_ins.graph import Graph

DataType = enum.Enum("DataType", "FLOAT HALF BF16 INT32 BOOL")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")
Strategy = enum.Enum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")

DATA_TYPES = dict(zip(["float32", "float16", "bfloat16", "int32", "bool"], DataType, strict=True))
SCRATCH_BYTES = 4096


class Logger:
    WARNING = 2

    def __init__(self, min_severity):
        pass


class Runtime:
    _device = None
    _engines = None  # an engine file's bytes, to the graph and the profiles that it was built from

    def __init__(self, logger):
        assert isinstance(logger, Logger)

    def deserialize_cuda_engine(self, serialized_engine):
        built_from = self._engines.get(serialized_engine)
        return built_from and ICudaEngine(self._device, *built_from)


class ICudaEngine:
    def __init__(self, device, graph_path, profiles):
        self._device = device
        self._graph = Graph(graph_path)
        self._profiles = profiles

    @property
    def num_io_tensors(self):
        return len(self._graph.dtypes)

    @property
    def num_optimization_profiles(self):
        return len(self._profiles)

    @property
    def device_memory_size_v2(self):
        return SCRATCH_BYTES

    def get_tensor_name(self, index):
        return sorted(self._graph.dtypes)[index]  # no order is promised

    def get_tensor_dtype(self, name):
        return DATA_TYPES[self._graph.dtypes[name].name]

    def get_tensor_location(self, name):
        assert name in self._graph.dtypes
        return TensorLocation.DEVICE

    def create_execution_context(self, strategy):
        return IExecutionContext(self, strategy)


class IExecutionContext:
    def __init__(self, engine, strategy):
        self._graph, self._device, self._profiles = engine._graph, engine._device, engine._profiles
        self._needs_scratch = strategy == Strategy.USER_MANAGED
        self._scratch = self._profile_stream = None
        self._profile = 0
        self._shapes, self._addresses = {}, {}

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if not 0 <= profile_index < len(self._profiles):
            return False
        self._profile, self._profile_stream, self._shapes = profile_index, stream_handle, {}
        return True

    def set_device_memory(self, memory, size):
        assert memory % 256 == 0
        assert size >= SCRATCH_BYTES
        self._scratch = (memory, size)

    def set_input_shape(self, name, shape):
        """A refused shape leaves the old one in force."""
        if name not in self._graph.inputs:
            return False
        low, _, high = self._profiles[self._profile][name]
        if len(shape) != len(low) or not all(map(lambda a, b, c: a <= b <= c, low, shape, high)):
            return False
        self._shapes[name] = tuple(shape)
        return True

    def set_tensor_address(self, name, memory):
        if name not in self._graph.dtypes:
            return False
        assert memory % 256 == 0, f"{name} is not aligned to 256 bytes"
        self._addresses[name] = memory
        return True

    def get_tensor_shape(self, name):
        if name in self._shapes:
            return self._shapes[name]
        sizes = self._axis_sizes() or {}
        # The one axis that a graph derives from others.
        if "patches" in sizes:
            sizes["tokens"] = sizes["patches"] // 4
        if "bands" in sizes:
            *_, height, width = self._shapes["pixels"]
            sizes["tokens"] = sizes["bands"] * width // height + 2
        declared = self._graph.shapes[name]
        return tuple(sizes.get(axis, -1) if isinstance(axis, str) else axis for axis in declared)

    def execute_async_v3(self, stream_handle):
        graph = self._graph
        if self._axis_sizes() is None or not all(map(self._addresses.get, graph.dtypes)):
            return False
        if self._needs_scratch:
            if self._scratch is None:
                return False
            self._device.bytes_at(*self._scratch)
        assert self._profile_stream in (None, stream_handle), (
            "the profile's stream is unsynchronised"
        )
        arrays = {
            name: self._device.array_at(self._addresses[name], self.get_tensor_shape(name), dtype)
            for name, dtype in graph.dtypes.items()
        }
        self._check_aliasing(arrays)
        self._device.enqueue(stream_handle, lambda: self._compute(arrays))
        return True

    def _axis_sizes(self):
        """None unless every input has a shape, and axes of one name agree."""
        sizes = {}
        for name in self._graph.inputs:
            if name not in self._shapes:
                return None
            for axis, size in zip(self._graph.shapes[name], self._shapes[name], strict=True):
                if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                    return None
        return sizes

    def _check_aliasing(self, arrays):
        aliases = self._graph.aliases
        for output, source in aliases.items():
            same = self._addresses[output] == self._addresses[source]
            assert same, f"{output} must have the address of {source}"
        for output in self._graph.outputs:
            for other in arrays.keys() - {output, aliases.get(output)}:
                overlap = np.may_share_memory(arrays[output], arrays[other])
                assert not overlap, f"{output} overlaps {other}"

    def _compute(self, arrays):
        for cache in self._graph.aliases.values():
            end = arrays["past_lengths"].max() + arrays["merge_index"].shape[1]
            assert end <= arrays[cache].shape[2], "rows past the cache's end are dropped silently"
        self._graph.compute_into(arrays)


class Module(SimpleNamespace):
    __hash__ = object.__hash__


def module(device, engines):
    return Module(
        __version__="0.0-stand-in",
        Logger=Logger,
        Runtime=type("Runtime", (Runtime,), {"_device": device, "_engines": engines}),
        TensorLocation=TensorLocation,
        ExecutionContextAllocationStrategy=Strategy,
    )
