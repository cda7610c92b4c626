"""The TensorRT and TensorRT-RTX backend: loads engines and runs them."""

import importlib
import logging
import mmap
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from mmexport.runtime.backends import compatibility
from mmexport.runtime.backends.base import Backend, ExecutionContext, Session, Tensor, Work
from mmexport.runtime.backends.cuda import Cuda
from mmexport.runtime.backends.cuda_memory import CudaMemory, capture_or_run
from mmexport.runtime.bundle.components import Component, Profile, Stage, has_few_shapes
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.disk_cache import DiskCacheEntry
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError

# Every prompt length adds kernels, and NVIDIA warns that a cache of 100 MB is slow to load.
MOST_KERNEL_BYTES = 64 << 20

MODULES = {Target.TENSORRT: "tensorrt", Target.TENSORRT_RTX: "tensorrt_rtx"}

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT32": "int32",
    "BOOL": "bool",
}

logger = logging.getLogger("mmexport")


@cache
def log_of(trt: Any) -> Any:
    """The process's one TensorRT logger, since TensorRT keeps the first that it is given."""

    class Log(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._last_error = ""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self._last_error = message.strip()
            is_routine = int(severity) > int(trt.ILogger.WARNING)
            logger.log(logging.DEBUG if is_routine else logging.WARNING, "TensorRT: %s", message)

        def with_cause(self, failure: str) -> str:
            """Append TensorRT's last error to `failure`, and forget that error."""
            cause, self._last_error = self._last_error, ""
            return f"{failure} ({cause})" if cause else failure

    return Log()


class _Engine:
    """Owns an engine. Activation memory is always ours, so that contexts can share it."""

    def __init__(self, trt: Any, cuda: Cuda, engine: Any) -> None:
        self._cuda, self._engine = cuda, engine
        self._allocation = trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def create(self, eager: bool) -> Any:
        return self._engine.create_execution_context(self._allocation)

    def is_capturable(self, context: Any, stream: int) -> bool:
        return True

    def count_run(self) -> None:
        """Note a run that may have compiled kernels. Only TensorRT-RTX compiles at run time."""

    def save(self) -> None:
        """Save any kernels compiled at run time, for the next process."""

    def close(self) -> None:
        """Destroy the engine with its GPU current: destructors free memory on the current GPU."""
        with self._cuda.current():
            del self._engine


class _RtxEngine(_Engine):
    """A TensorRT-RTX engine, which compiles kernels for the local GPU into a runtime cache.

    An eager context waits for each shape's specialised kernels. A lazy context runs general kernels
    until they are ready.
    """

    def __init__(self, trt: Any, cuda: Cuda, engine: Any, kernels: DiskCacheEntry) -> None:
        super().__init__(trt, cuda, engine)
        self._kernels, self._runs = kernels, 0
        self._configs = {eager: engine.create_runtime_config() for eager in (False, True)}
        self._cache = self._configs[False].create_runtime_cache()
        stored = kernels.read()
        self._saved_bytes = len(stored) if stored and self._cache.deserialize(stored) else 0
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        for eager, config in self._configs.items():
            config.set_execution_context_allocation_strategy(self._allocation)
            strategy = strategies.EAGER if eager else strategies.LAZY
            config.dynamic_shapes_kernel_specialization_strategy = strategy
            if not config.set_runtime_cache(self._cache):
                logger.warning("TensorRT-RTX refused its runtime cache, so loading is slower")

    def create(self, eager: bool) -> Any:
        return self._engine.create_execution_context(self._configs[eager])

    def is_capturable(self, context: Any, stream: int) -> bool:
        if not (capturable := bool(context.is_stream_capturable(stream))):
            logger.warning("decoding without CUDA graphs, which TensorRT-RTX cannot use here")
        return capturable

    def count_run(self) -> None:
        """Save the kernel cache after runs 1, 2, 4, 8 and so on, in case the process is killed."""
        self._runs += 1
        if self._runs.bit_count() == 1:
            self.save()

    def save(self) -> None:
        if self._saved_bytes > MOST_KERNEL_BYTES:
            return
        with suppress(MMExportError), self._cuda.current():  # at exit, the GPU may have failed
            serialized = self._cache.serialize()
            if serialized is not None and len(content := bytes(serialized)) != self._saved_bytes:
                if len(content) <= MOST_KERNEL_BYTES:
                    self._kernels.write(content)
                self._saved_bytes = len(content)

    def close(self) -> None:
        with self._cuda.current():
            del self._configs, self._cache, self._engine


@cache
def _runtime(trt: Any, device: int) -> Any:
    try:
        return trt.Runtime(log_of(trt))
    except (TypeError, RuntimeError) as error:  # how the bindings report a null pointer
        failure = log_of(trt).with_cause(f"TensorRT {trt.__version__} cannot start on GPU {device}")
        raise MMExportError(f"{failure}: mmexport doctor says which install fits") from error


def _require(trt: Any, stage: Stage, succeeded: bool, failure: str) -> None:
    if not succeeded:
        raise MMExportError(f"TensorRT failed in {stage.name}: {log_of(trt).with_cause(failure)}")


def _destroy(held: list[Any], session: "TensorRTSession") -> None:
    """Destroy an execution context. Holding `session` keeps the engine alive until then."""
    with session.memory.cuda.current():
        held.clear()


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


class TensorRTContext(ExecutionContext):
    """One TensorRT context per binding: switching profile is slow, and capture fixes shapes."""

    def __init__(self, session: "TensorRTSession", profile: str, captured: bool) -> None:
        self._session, self._profile, self._captured = session, profile, captured
        self._stage, self._memory, self._require = session.stage, session.memory, session.require
        self._held = [session.new_context(profile, captured)]  # the only reference to it
        weakref.finalize(self, _destroy, self._held, session).atexit = False
        self._has_run = False

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        (context,), stage = self._held, self._stage
        with self._memory.cuda.current():
            for port in stage.inputs:
                shape = tensors[port.name].shape
                failure = f"shape {shape} of {port.name} is outside the {self._profile} profile"
                self._require(context.set_input_shape(port.name, shape), failure)
            for port in stage.inputs + stage.outputs:
                accepted = context.set_tensor_address(port.name, tensors[port.name].address)
                self._require(accepted, f"the address of {port.name} was refused")
            for port in stage.outputs:
                # TensorRT sees only an address, and would write past a buffer that is too small.
                shape, own = tuple(context.get_tensor_shape(port.name)), tensors[port.name].shape
                self._require(shape == own, f"{port.name} has shape {shape}, its buffer {own}")

    def run(self) -> None:
        with self._memory.cuda.current():
            queued = self._held[0].execute_async_v3(self._memory.stream)
        self._require(queued, f"the {self._profile} run could not be queued")
        if not (self._captured and self._has_run):  # that second run is the capture itself
            self._session.loaded.count_run()
        self._has_run = True

    def is_capturable(self) -> bool:
        with self._memory.cuda.current():
            return self._session.loaded.is_capturable(self._held[0], self._memory.stream)


class TensorRTSession(Session):
    def __init__(
        self,
        backend: "TensorRTBackend",
        loaded: _Engine,
        scratch: _Scratch,
        profiles: Mapping[str, Profile],
        stage: Stage,
    ) -> None:
        self.loaded, self.memory, self.stage = loaded, backend.memory, stage
        self.require = partial(_require, backend.trt, stage)
        self._backend, self._scratch, self._profiles = backend, scratch, profiles
        weakref.finalize(self, loaded.close).atexit = False  # the driver may be gone
        weakref.finalize(self, loaded.save)  # finalisers run in reverse, so this precedes close

    def open(self, profile: str, captured: bool) -> ExecutionContext:
        return TensorRTContext(self, profile, captured)

    def new_context(self, profile: str, captured: bool) -> Any:
        scratch, index = self._scratch.tensor, list(self._profiles).index(profile)
        # Capturing a lazy context would keep its general kernels permanently.
        eager = captured or self._backend.compiles_eagerly
        with self.memory.cuda.current():
            context = self.loaded.create(eager or has_few_shapes(self._profiles[profile]))
            self.require(context is not None, "no execution context could be created")
            # Engines list their layers in detail, and naming each one slows every run.
            context.nvtx_verbosity = self._backend.trt.ProfilingVerbosity.NONE
            try:
                selected = context.set_optimization_profile_async(index, self.memory.stream)
            except RuntimeError:  # the bindings raise where the C++ call returns false
                selected = False
            self.require(selected, f"profile {index} could not be selected")
            context.set_device_memory(scratch.address, scratch.nbytes)
        self.memory.synchronize()  # the context may be run on a caller's stream
        return context


class TensorRTBackend(Backend):
    memory: CudaMemory
    remedy = (
        f"try a build with __LUNOWUD='{compatibility.FAULTY_FUSIONS}', which turns off two fusions"
    )

    def __init__(self, target: Target, memory: CudaMemory) -> None:
        self._target = target
        self.trt = importlib.import_module(MODULES[target])
        self._gpu = memory.cuda.describe()
        self._scratches: weakref.WeakSet[_Scratch] = weakref.WeakSet()
        self.memory = memory
        self.identity = f"{target} {self.trt.__version__} on {self._gpu}"

    def stages_of(self, component: Component) -> tuple[Stage, ...]:
        return component.targets[self._target]

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Session:
        trt, record, cuda = self.trt, stage.engine, self.memory.cuda
        assert record is not None
        compatibility.check_scheme(component.scheme, self._gpu)
        compatibility.check_fit(bundle, self._target, record, trt.__version__, self._gpu)
        with cuda.current():
            # Mapped, since a copy would count twice where host and GPU share their memory.
            with (
                bundle.file(record.file).open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                engine = _runtime(trt, self.memory.device).deserialize_cuda_engine(content)
            if engine is None:
                failure = log_of(trt).with_cause(f"{bundle.folder / record.file} cannot be loaded")
                raise MMExportError(
                    f"{failure}: free the GPU's memory if that ran out, or else rebuild it here "
                    f"with {bundle.rebuild_command(self._target)}"
                )
            self._check_engine(engine, component, stage)
            if self._target == Target.TENSORRT_RTX:
                kernels = DiskCacheEntry("kernels", record.digest, self._gpu.name, self._gpu.driver)
                loaded: _Engine = _RtxEngine(trt, cuda, engine, kernels)
            else:
                loaded = _Engine(trt, cuda, engine)
            scratch = self._scratch_for(engine.device_memory_size_v2)
        if record.fused_attention is False and stage.first_layer == 0:
            logger.warning(
                "the %s's %s", component.name, compatibility.unfused_note(bundle.manifest.precision)
            )
        return TensorRTSession(self, loaded, scratch, component.profiles_of(stage), stage)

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
        require = partial(_require, self.trt, stage)
        require(
            dtypes == {name: port.dtype for name, port in stage.ports.items()}
            and engine.num_optimization_profiles == len(component.profiles_of(stage)),
            "the engine's tensors or profiles are not the manifest's: rebuild the bundle",
        )
        for name in names:
            on_device = engine.get_tensor_location(name) == self.trt.TensorLocation.DEVICE
            require(on_device, f"the engine expects {name} in host memory")
