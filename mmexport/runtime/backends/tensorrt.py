"""Loads and executes TensorRT and TensorRT-RTX engines."""

import importlib
import mmap
import weakref
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from mmexport.runtime.backends.cuda_graph import capture_or_run
from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.backends.engine_fit import check_fit, check_scheme, misfit
from mmexport.runtime.backends.interface import Backend, Execution, Program, Work
from mmexport.runtime.backends.memory import Tensor
from mmexport.runtime.backends.tensorrt_contexts import Contexts, RtxContexts
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.cache_folder import Memo
from mmexport.runtime.choices import Target
from mmexport.runtime.components import Component, Stage
from mmexport.runtime.errors import MMExportError

MODULES = {Target.TENSORRT: "tensorrt", Target.TENSORRT_RTX: "tensorrt_rtx"}

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT32": "int32",
    "BOOL": "bool",
}


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first that it is given, for the whole process."""
    return trt.Logger(trt.Logger.WARNING)


@cache
def _runtime(trt: Any, device: int) -> Any:
    return trt.Runtime(_logger(trt))


def _require(succeeded: bool, stage: Stage, failure: str) -> None:
    if not succeeded:
        raise MMExportError(f"TensorRT failed in {stage.name}: {failure}")


class _Scratch:
    """Activation memory for engines that run in turn. Its size is fixed by its first use."""

    def __init__(self, memory: CudaMemory) -> None:
        self._memory = memory
        self._nbytes = 1

    def reserve(self, nbytes: int) -> bool:
        if "tensor" not in vars(self):
            self._nbytes = max(self._nbytes, nbytes)
        return nbytes <= self._nbytes

    @cached_property
    def tensor(self) -> Tensor:
        return self._memory.allocate((self._nbytes,), np.uint8)


class TensorRTExecution(Execution):
    """Has a context of its own: changing a profile is slow, and a capture freezes the shapes."""

    def __init__(
        self, program: "TensorRTProgram", profile: str, context: Any, captured: bool
    ) -> None:
        self._context = context  # first, so that it is destroyed before all that it uses
        self._program, self._profile, self._captured = program, profile, captured
        self._stage, self._memory = program.stage, program.memory
        self._runs = 0

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        context, stage = self._context, self._stage
        with self._memory.cuda.current():
            for port in stage.inputs:
                shape = tensors[port.name].shape
                failure = f"shape {shape} of {port.name} is outside the {self._profile} profile"
                _require(context.set_input_shape(port.name, shape), stage, failure)
            for port in stage.inputs + stage.outputs:
                accepted = context.set_tensor_address(port.name, tensors[port.name].address)
                _require(accepted, stage, f"the address of {port.name} was refused")
            for port in stage.outputs:
                # TensorRT sees only an address, and would write past a buffer that is too small.
                shape, own = tuple(context.get_tensor_shape(port.name)), tensors[port.name].shape
                _require(shape == own, stage, f"{port.name} has shape {shape}, its buffer {own}")

    def run(self) -> None:
        with self._memory.cuda.current():
            queued = self._context.execute_async_v3(self._memory.stream)
            _require(queued, self._stage, f"the {self._profile} run could not be queued")
            self._runs += 1
            # Ever more seldom, as compiling dies down, and never during a capture.
            if self._runs == 1 or (not self._captured and self._runs.bit_count() == 1):
                self._program.contexts.save()

    def is_capturable(self) -> bool:
        with self._memory.cuda.current():
            return self._program.contexts.is_capturable(self._context, self._memory.stream)


class TensorRTProgram(Program):
    def __init__(
        self,
        contexts: Contexts,
        scratch: _Scratch,
        memory: CudaMemory,
        component: Component,
        stage: Stage,
    ) -> None:
        self.contexts, self.memory, self.stage = contexts, memory, stage
        self._scratch = scratch
        self._profiles = list(component.profiles)

    def open(self, profile: str, captured: bool) -> Execution:
        scratch, index = self._scratch.tensor, self._profiles.index(profile)
        with self.memory.cuda.current():
            context = self.contexts.create(captured)
            _require(context is not None, self.stage, "no execution context could be created")
            try:
                selected = context.set_optimization_profile_async(index, self.memory.stream)
            except RuntimeError:  # the bindings raise where the C++ call returns false
                selected = False
            _require(selected, self.stage, f"profile {index} could not be selected")
            context.set_device_memory(scratch.address, scratch.nbytes)
        self.memory.synchronize()  # the context may be run on a caller's stream
        return TensorRTExecution(self, profile, context, captured)


class TensorRTBackend(Backend):
    memory: CudaMemory

    def __init__(self, target: Target, memory: CudaMemory) -> None:
        self._target = target
        self._trt = importlib.import_module(MODULES[target])
        self._gpu = memory.cuda.describe()
        self._scratches: weakref.WeakSet[_Scratch] = weakref.WeakSet()
        self.memory = memory
        self.identity = f"{target} {self._trt.__version__} on {self._gpu}"

    def stages_of(self, component: Component) -> tuple[Stage, ...]:
        return component.targets[self._target]

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Program:
        trt, record = self._trt, stage.engine
        assert record is not None
        here = (bundle, self._target, record, trt.__version__, self._gpu)
        check_scheme(component.scheme, self._gpu)
        check_fit(*here)
        with self.memory.cuda.current():
            # Mapped, since a copy would count twice where host and GPU share their memory.
            with (
                bundle.file(record.file).open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                engine = _runtime(trt, self.memory.device).deserialize_cuda_engine(content)
            if engine is None:
                raise MMExportError(f"{misfit(*here)}, or free GPU memory if the log asks for it")
            self._check_engine(engine, component, stage)
            contexts = Contexts(trt, engine)
            if self._target == Target.TENSORRT_RTX:
                kernels = Memo("kernels", record.digest, self._gpu.name, self._gpu.driver)
                contexts = RtxContexts(trt, engine, kernels)
            scratch = self._scratch_for(engine.device_memory_size_v2)
        return TensorRTProgram(contexts, scratch, self.memory, component, stage)

    def capture(self, work: Work) -> Work:
        return capture_or_run(self.memory, work)

    def _scratch_for(self, nbytes: int) -> _Scratch:
        scratch = next((each for each in self._scratches if each.reserve(nbytes)), None)
        if scratch is None:
            scratch = _Scratch(self.memory)
            scratch.reserve(nbytes)
            self._scratches.add(scratch)
        return scratch

    def _check_engine(self, engine: Any, component: Component, stage: Stage) -> None:
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        dtypes = {name: _DTYPES.get(engine.get_tensor_dtype(name).name) for name in names}
        _require(
            dtypes == {name: port.dtype for name, port in stage.ports.items()}
            and engine.num_optimization_profiles == len(component.profiles),
            stage,
            "the engine's tensors or profiles are not the manifest's: rebuild the bundle",
        )
        for name in names:
            on_device = engine.get_tensor_location(name) == self._trt.TensorLocation.DEVICE
            _require(on_device, stage, f"the engine expects {name} in host memory")
