"""The ONNX Runtime backend, on its CPU and CUDA providers, with IO binding."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime as ort

from mmexport.runtime.backends import compatibility
from mmexport.runtime.backends.base import (
    HOST,
    LARGE_BYTES,
    Backend,
    ExecutionContext,
    Memory,
    Session,
    Tensor,
    Work,
)
from mmexport.runtime.backends.cpu_kernels import Kernels, find_kernels
from mmexport.runtime.backends.cuda_memory import CudaMemory, capture_or_run
from mmexport.runtime.backends.mapped_files import copying_mappings
from mmexport.runtime.bundle.components import Component, Port, Stage, largest_sizes
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import compute_threads, usable_cores, version_numbers

# Flash, memory-efficient and unfused. From SM90 the default is cuDNN, which plans for each length.
_ATTENTION_KERNELS = 1 | 2 | 16
_HARMFUL_OPTIMIZERS = (
    "GatherToSliceFusion",  # sends the bounds of the slice through the host
    "GroupQueryAttentionFusion",  # in 1.23, aborts the process at ONNX's RotaryEmbedding
    "MatMulNBitsFusion",  # adds a bias, which CUTLASS's kernels do not take
)
_FIRST_FOR_BATCH_GRAPHS = (1, 32)
_OUT_OF_MEMORY = ("Failed to allocate memory", "out of memory", "ALLOC_FAILED")

# ONNX's own type numbers, since ONNX Runtime knows no numpy type for bfloat16.
_ELEMENT_TYPES = {"float32": 1, "int32": 6, "bool": 9, "float16": 10, "bfloat16": 16}
_CPU_SETTINGS: dict[str, Any] = {"providers": [("CPUExecutionProvider", {})]}

logger = logging.getLogger("mmexport")


@dataclass(frozen=True)
class RunMode:
    """How a stage's runs are issued. The defaults are the CPU provider's."""

    options: Any = None  # ONNX Runtime's RunOptions
    waits_first: bool = False
    is_capturable: bool = False


class CudaProvider:
    """The checks, settings and error messages that are specific to the CUDA provider."""

    def __init__(self, memory: CudaMemory) -> None:
        self._memory = memory
        self.gpu = memory.cuda.describe()
        self._stream = memory.stream
        with redirect_stdout(sys.stderr):  # preload_dlls prints, and stdout is for results
            ort.preload_dlls()  # finds CUDA and cuDNN where pip installs them

    def check(self, bundle: Bundle, component: Component, stage: Stage) -> None:
        """Raise if the stage cannot run here, and warn once if its component will be slow."""
        here = component, stage, bundle.manifest.precision, self.gpu, ort.__version__
        if reason := compatibility.cuda_unloadable_reason(*here):
            raise MMExportError(f"the {component.name} cannot run on cuda here, because {reason}")
        reasons = "; ".join(
            compatibility.cuda_slow_reasons(*here, bundle.rebuild_command(Target.CUDA))
        )
        if reasons and stage.first_layer == 0 and component in bundle.manifest.components[:2]:
            logger.warning("the %s will be slow on cuda: %s", component.name, reasons)

    def session_settings(self) -> dict[str, Any]:
        """The keyword arguments for an InferenceSession."""
        settings = {
            "device_id": str(self._memory.device),
            "user_compute_stream": str(self._stream),
            "use_tf32": "0",  # TF32 would silently round fp32 matmuls to 10 bits
            "sdpa_kernel": str(_ATTENTION_KERNELS),
        }
        return {
            "providers": [("CUDAExecutionProvider", settings), ("CPUExecutionProvider", {})],
            "disabled_optimizers": _HARMFUL_OPTIMIZERS,
            "enable_fallback": 0,  # a fallback would print a banner, and load on the CPU
        }

    def configure(self, options: Any, component: Component) -> None:
        # A memory pattern takes one more block, as large as all of the first run's tensors.
        options.enable_mem_pattern = False
        # Keep the weights out of the arena, which grows by powers of two.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        if compatibility.needs_cutlass(component):
            options.add_session_config_entry("ep.cuda.fpa_intb_gemm", "1")
            # Tune CUTLASS's kernels for these row counts while loading, not during a request.
            most = largest_sizes(next(iter(component.profiles.values())))["sequence"]
            rows = range((max(most, compatibility.decode_batch(component)) - 1).bit_length() + 1)
            counts = ",".join(str(1 << power) for power in rows)
            options.add_session_config_entry("ep.cuda.fpa_intb_profile_m", counts)

    def run_mode(self, stage: Stage, captured: bool) -> RunMode:
        """How to run a stage: whether to synchronise first, and whether it can be captured.

        A captured step keeps addresses in its session's arena, which other runs use too. That is
        safe because the addresses hold nothing between runs, all runs are on one stream, and the
        arena never gives memory back.
        """
        if not compatibility.stays_on_device(stage, ort.__version__):
            return RunMode(waits_first=True)
        options = ort.RunOptions()
        if captured:  # other runs end by waiting, which frees the host buffers that they staged
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return RunMode(options, is_capturable=captured)

    def capture(self, work: Work) -> Work:
        return capture_or_run(self._memory, work)

    def explain(self, error: Exception) -> str:
        if not any(sign in str(error) for sign in _OUT_OF_MEMORY):
            return str(error)
        return (
            f"GPU {self._memory.device} is out of memory: free some, or rebuild with a lower "
            "--max-context, --max-batch or --max-image-tokens"
        )


def attach(bind: Any, name: str, tensor: Tensor) -> None:
    """Bind a tensor to a port. `bind` is an IO binding's `bind_input` or `bind_output`."""
    memory = tensor.memory
    device = ("cuda", memory.device) if isinstance(memory, CudaMemory) else ("cpu", 0)
    bind(name, *device, _ELEMENT_TYPES[tensor.dtype.name], tensor.shape, tensor.address)


def _on_device(memory: Memory) -> AbstractContextManager[None]:
    """Restore the thread's current GPU afterwards, since ONNX Runtime changes it."""
    return memory.cuda.current() if isinstance(memory, CudaMemory) else nullcontext()


def _check_is_beside(weights: Path, graph: Path) -> None:
    folders = graph.parent.resolve(), graph.resolve().parent
    if not any(map(weights.resolve().is_relative_to, folders)):
        raise MMExportError(
            f"{weights} links to another folder, which ONNX Runtime does not allow: copy the "
            "file here, or link the whole bundle"
        )


def _explain(error: Exception, cuda: CudaProvider | None) -> str:
    return cuda.explain(error) if cuda else str(error)


def _cpu_mode(inputs: Iterable[Tensor]) -> RunMode:
    """After a large image the session's arena shrinks, or it would keep gigabytes for good."""
    if all(tensor.nbytes < LARGE_BYTES for tensor in inputs):
        return RunMode()
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return RunMode(options)


class OrtContext(ExecutionContext):
    def __init__(
        self, session: Any, memory: Memory, stage: Stage, cuda: CudaProvider | None, captured: bool
    ) -> None:
        self._session = session
        self._memory = memory
        self._stage = stage
        self._cuda = cuda
        self._mode = cuda.run_mode(stage, captured) if cuda else RunMode()
        self._binding = session.io_binding()
        self._fresh_inputs = [port for port in stage.inputs if not port.is_in_slot]

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        with _on_device(self._memory):
            self._attach(self._binding.bind_input, self._stage.inputs)
            self._attach(self._binding.bind_output, self._stage.outputs)
        if not self._cuda:
            self._mode = _cpu_mode([tensors[port.name] for port in self._fresh_inputs])

    def run(self) -> None:
        with _on_device(self._memory):
            if self._mode.waits_first:
                # An input that a node on the CPU reads is copied there when it is bound, so it is
                # bound again once its values have arrived. They may also be on a caller's stream.
                self._memory.synchronize()
                self._attach(self._binding.bind_input, self._fresh_inputs)
            try:
                self._session.run_with_iobinding(self._binding, self._mode.options)
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                name, cause = self._stage.name, _explain(error, self._cuda)
                raise MMExportError(f"ONNX Runtime failed in {name}: {cause}") from error

    def is_capturable(self) -> bool:
        return self._mode.is_capturable

    def _attach(self, bind: Any, ports: Iterable[Port]) -> None:
        for port in ports:
            attach(bind, port.name, self._tensors[port.name])


class OrtSession(Session):
    def __init__(
        self, session: Any, memory: Memory, stage: Stage, cuda: CudaProvider | None = None
    ) -> None:
        self._session, self._memory, self._stage, self._cuda = session, memory, stage, cuda

    def open(self, profile: str, captured: bool) -> ExecutionContext:
        return OrtContext(self._session, self._memory, self._stage, self._cuda, captured)


class OrtBackend(Backend):
    """Runs the graphs lowered for `target`, wherever `memory` is."""

    def __init__(self, target: Target, memory: Memory = HOST, uses_kernels: bool = True) -> None:
        self.target = target
        self._uses_kernels = uses_kernels
        self.memory = memory
        self.rounds_inputs = target == Target.CPU
        self.identity = f"onnxruntime {ort.__version__}"
        self._cuda = CudaProvider(memory) if isinstance(memory, CudaMemory) else None
        if self._cuda:
            self.identity += f" on {self._cuda.gpu}"

    def stages_of(self, component: Component) -> tuple[Stage, ...]:
        return component.targets[self.target]

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Session:
        if self._cuda:
            self._cuda.check(bundle, component, stage)
        else:
            compatibility.check_cpu_version(stage, ort.__version__)
        graph, kernels = bundle.file(self.graph_of(stage)), self.kernels_for(stage)
        weights = list(filter(None, (component.weights, stage.own_weights)))
        paths = list(map(bundle.whole_file, weights))
        for path in paths:
            _check_is_beside(path, graph)
        reading = kernels.reading(paths[0]) if kernels else nullcontext()
        with ThreadPoolExecutor(1) as thread:  # hashing a new copy takes as long as loading it
            hashed = thread.map(bundle.file, weights)
            try:
                with copying_mappings(paths), reading:
                    session = self.open_session(bundle, component, graph, str(graph), kernels)
            finally:
                list(hashed)
        return OrtSession(session, self.memory, stage, self._cuda)

    def kernels_for(self, stage: Stage) -> Kernels | None:
        """Our own CPU kernels, if the stage has a graph for them and they can run here."""
        found = self._kernels if self._uses_kernels and stage.kernel_graph else None
        return found if isinstance(found, Kernels) else None

    @cached_property
    def _kernels(self) -> Kernels | str:
        return find_kernels()

    def identity_for(self, component: Component) -> str:
        kernels = self.kernels_for(self.stages_of(component)[0])
        return f"{self.identity} with kernels {kernels.digest}" if kernels else self.identity

    def is_batch_invariant(self, component: Component) -> bool:
        return all(s.is_batch_invariant and self.kernels_for(s) for s in self.stages_of(component))

    def verifies_batches(self, stage: Stage) -> bool:
        is_recent = version_numbers(ort.__version__) >= _FIRST_FOR_BATCH_GRAPHS
        return is_recent or not stage.batch_graph or self.kernels_for(stage) is not None

    def graph_of(self, stage: Stage) -> str:
        if stage.kernel_graph and self.kernels_for(stage):
            return stage.kernel_graph
        return (self.verifies_batches(stage) and stage.batch_graph) or stage.graph

    def capture(self, work: Work) -> Work:
        return self._cuda.capture(work) if self._cuda else work

    def open_session(
        self,
        bundle: Bundle,
        component: Component,
        graph: Path,
        model: str | bytes,
        kernels: Kernels | None = None,
    ) -> Any:
        options = self.session_options(bundle, component)
        settings = self._cuda.session_settings() if self._cuda else _CPU_SETTINGS
        try:
            if kernels:
                options.register_custom_ops_library(kernels.path)
            with _on_device(self.memory):
                session = ort.InferenceSession(model, options, **settings)
        except Exception as error:
            cause = _explain(error, self._cuda)
            raise MMExportError(f"ONNX Runtime cannot load {graph}: {cause}") from error
        provider = settings["providers"][0][0]
        if session.get_providers()[0] != provider:
            raise MMExportError(f"ONNX Runtime could not start {provider}: its log above says why")
        return session

    def session_options(self, bundle: Bundle, component: Component) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        if usable_cores() != os.cpu_count():  # ONNX Runtime would pin threads to barred cores too
            options.intra_op_num_threads = compute_threads()
        # Each session has its own threads: an idle tower's would spin on the decoder's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Level 4 quantises activations to int8 in blocks, and level 1 computes in fp32.
        accuracy = "4" if self.rounds_inputs else "1"
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", accuracy)
        block = bundle.manifest.kernel_block(component, component.scheme)
        options.add_session_config_entry("session.qdq_matmulnbits_block_size", str(block))
        if self._cuda:
            self._cuda.configure(options, component)
        return options
