"""ONNX Runtime with IO binding. `cpu` and `cuda` differ only in provider and memory."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from mmexport.runtime.backends.cuda import CudaMemory
from mmexport.runtime.backends.interface import Backend, Program
from mmexport.runtime.backends.memory import HostMemory, Memory, Tensor
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Component, Port, Stage

# ONNX's own type numbers, since ONNX Runtime knows no numpy type for bfloat16.
_ELEMENT_TYPES = {"float32": 1, "int32": 6, "bool": 9, "float16": 10, "bfloat16": 16}


def attach(bind: Any, device: str, name: str, tensor: Tensor) -> None:
    """`bind` is an IO binding's `bind_input` or `bind_output`."""
    bind(name, device, 0, _ELEMENT_TYPES[tensor.dtype.name], tensor.shape, tensor.address)


class OrtProgram(Program):
    def __init__(self, session: Any, memory: Memory, component: Component, stage: Stage) -> None:
        self._session = session
        self._memory = memory
        self._device = "cuda" if isinstance(memory, CudaMemory) else "cpu"
        self._stage = stage
        self._bindings = {profile: session.io_binding() for profile in component.profiles}
        self._tensors: dict[str, Mapping[str, Tensor]] = {}
        caches = component.cache_ports
        self._fresh_inputs = [port for port in stage.inputs if port not in caches]

    def bind(self, profile: str, tensors: Mapping[str, Tensor]) -> None:
        self._tensors[profile] = tensors
        self._attach(self._bindings[profile].bind_input, self._stage.inputs, tensors)
        self._attach(self._bindings[profile].bind_output, self._stage.outputs, tensors)

    def run(self, profile: str) -> None:
        binding = self._bindings[profile]
        if isinstance(self._memory, CudaMemory):
            # ONNX Runtime moves small integer ops to the CPU, and copies their inputs there at the
            # moment of binding. So inputs are bound again, once their new values have arrived.
            self._memory.synchronize()
            self._attach(binding.bind_input, self._fresh_inputs, self._tensors[profile])
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise MMExportError(f"ONNX Runtime failed in {self._stage.name}: {error}") from error

    def _attach(self, bind: Any, ports: Iterable[Port], tensors: Mapping[str, Tensor]) -> None:
        for port in ports:
            attach(bind, self._device, port.name, tensors[port.name])


class OrtBackend(Backend):
    """Runs the graphs lowered for `target`, on the CPU unless `on_gpu`."""

    def __init__(self, target: Target, on_gpu: bool = False) -> None:
        self.target = target
        self._providers: list[tuple[str, dict[str, str]]] = [("CPUExecutionProvider", {})]
        if on_gpu:
            ort.preload_dlls()  # finds CUDA and cuDNN where pip installs them
            self.memory = memory = CudaMemory()
            # TF32 would quietly round fp32 matmuls to 10 bits.
            settings = {"user_compute_stream": str(memory.stream), "use_tf32": "0"}
            self._providers.insert(0, ("CUDAExecutionProvider", settings))
        else:
            self.memory = HostMemory()

    def load(self, bundle: Bundle, component: Component, stage: Stage) -> Program:
        bundle.file(component.weights)
        graph = bundle.file(stage.targets[self.target].graph)
        session = self.open_session(bundle, graph, str(graph))
        return OrtProgram(session, self.memory, component, stage)

    def open_session(self, bundle: Bundle, graph: Path, model: str | bytes) -> Any:
        options = self.session_options(bundle)
        try:
            session = ort.InferenceSession(model, options, providers=self._providers)
        except Exception as error:
            raise MMExportError(f"ONNX Runtime cannot load {graph}: {error}") from error
        provider = self._providers[0][0]
        if session.get_providers()[0] != provider:
            raise MMExportError(f"ONNX Runtime could not start {provider}: its log above says why")
        return session

    def session_options(self, bundle: Bundle) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        # Each session has its own threads: an idle tower's would spin on the decoder's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Smaller pieces of work, so that a step does not wait for its slowest core.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        return options
