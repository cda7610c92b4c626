"""Executes TensorRT and TensorRT-RTX engines, whose Python APIs agree in all that is used here."""

import importlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from mmexport.runtime.backends.cuda import CudaMemory
from mmexport.runtime.backends.interface import Backend, Program
from mmexport.runtime.backends.memory import Tensor
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Component, Stage

MODULES = {Target.TENSORRT: "tensorrt", Target.TENSORRT_RTX: "tensorrt_rtx"}

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT32": "int32",
    "BOOL": "bool",
}


@cache
def _runtime(trt: Any) -> Any:
    """One for the process: a runtime and its logger must outlive every engine."""
    return trt.Runtime(trt.Logger(trt.Logger.WARNING))


class TensorRTProgram(Program):
    """One execution context per profile, since switching a context's profile is slow."""

    def __init__(
        self, trt: Any, engine: Any, memory: CudaMemory, component: Component, stage: Stage
    ) -> None:
        self._stage = stage
        self._memory = memory
        self._engine = engine
        self._check_engine(trt, component)
        # The contexts run one after another on one stream, so they share their scratch memory.
        self._scratch = memory.allocate((max(engine.device_memory_size_v2, 1),), np.uint8)
        self._contexts = {
            profile: self._create_context(trt, index)
            for index, profile in enumerate(component.profiles)
        }

    def bind(self, profile: str, tensors: Mapping[str, Tensor]) -> None:
        context = self._contexts[profile]
        for port in self._stage.inputs:
            shape = tensors[port.name].shape
            self._require(
                context.set_input_shape(port.name, shape),
                f"shape {shape} of {port.name} is outside the {profile} profile",
            )
        for port in self._stage.ports:
            accepted = context.set_tensor_address(port.name, tensors[port.name].address)
            self._require(accepted, f"the address of {port.name} was refused")
        for port in self._stage.outputs:
            # TensorRT sees only an address, and would write past a buffer that is too small.
            shape, bound = tuple(context.get_tensor_shape(port.name)), tensors[port.name].shape
            self._require(shape == bound, f"{port.name} has shape {shape}, its buffer {bound}")

    def run(self, profile: str) -> None:
        queued = self._contexts[profile].execute_async_v3(self._memory.stream)
        self._require(queued, f"the {profile} run could not be queued")

    def __del__(self) -> None:
        # Contexts must be destroyed before their engine and their scratch memory.
        self._contexts = {}

    def _check_engine(self, trt: Any, component: Component) -> None:
        engine = self._engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        dtypes = {name: _DTYPES.get(engine.get_tensor_dtype(name).name) for name in names}
        self._require(
            dtypes == {port.name: port.dtype for port in self._stage.ports}
            and engine.num_optimization_profiles == len(component.profiles),
            "the engine's tensors or profiles are not the manifest's: rebuild the bundle",
        )
        for name in names:
            on_device = engine.get_tensor_location(name) == trt.TensorLocation.DEVICE
            self._require(on_device, f"the engine expects {name} in host memory")

    def _create_context(self, trt: Any, profile_index: int) -> Any:
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._engine.create_execution_context(strategy)
        self._require(context is not None, "no execution context could be created")
        selected = context.set_optimization_profile_async(profile_index, self._memory.stream)
        self._require(selected, f"profile {profile_index} could not be selected")
        context.set_device_memory(self._scratch.address, self._scratch.nbytes)
        return context

    def _require(self, succeeded: bool, failure: str) -> None:
        if not succeeded:
            raise MMExportError(f"TensorRT failed in {self._stage.name}: {failure}")


class TensorRTBackend(Backend):
    memory: CudaMemory

    def __init__(self, target: Target) -> None:
        self._target = target
        self._trt = importlib.import_module(MODULES[target])
        self.memory = CudaMemory()

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Program:
        record = stage.targets[self._target].engine
        if record is None:
            raise MMExportError(f"{stage.name} has no {self._target} engine: rebuild the bundle")
        path = bundle.file(record.file)
        engine = _runtime(self._trt).deserialize_cuda_engine(path.read_bytes())
        if engine is None:
            raise MMExportError(
                f"{self._target} {self._trt.__version__} cannot load {path}, which "
                f"{record.builder_version} built. An engine needs the version and the kind of GPU "
                f"that it was built for: rebuild here with {bundle.rebuild_command(self._target)}"
            )
        return TensorRTProgram(self._trt, engine, self.memory, component, stage)
