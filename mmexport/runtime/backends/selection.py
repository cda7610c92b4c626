"""Which targets can run on this machine, and the backend for each."""

import importlib
from collections.abc import Sequence

from mmexport.runtime.backends import cuda, tensorrt
from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.backends.engine_fit import unsupported_reason
from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.backends.memory import HOST
from mmexport.runtime.choices import Target
from mmexport.runtime.errors import MMExportError, install_hint


def missing_library_reason(target: Target) -> str | None:
    modules = [tensorrt.MODULES.get(target, "onnxruntime")]
    if target != Target.CPU:
        modules.append(cuda.CUDA_MODULE)
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            return f"{error}: {install_hint(target.value)}"
    return None


def unusable_reason(target: Target) -> str | None:
    """Why `target` cannot run here, or None if it can."""
    if (reason := missing_library_reason(target)) or target == Target.CPU:
        return reason
    if reason := cuda.missing_gpu_reason():
        return reason
    if target == Target.CUDA:
        providers = importlib.import_module("onnxruntime").get_available_providers()
        if "CUDAExecutionProvider" not in providers:
            return f"onnxruntime is the CPU build: uninstall it and {install_hint('cuda')}"
    return unsupported_reason(target, cuda.Cuda(0).describe())


def first_usable(targets: Sequence[Target]) -> Target:
    reasons = []
    for target in targets:
        if (reason := unusable_reason(target)) is None:
            return target
        reasons.append(f"{target} cannot run here: {reason}")
    raise MMExportError("; ".join(reasons))


class Backends:
    """Opens each target once on each GPU. Those on one GPU share its stream."""

    def __init__(self) -> None:
        self._memories: dict[int, CudaMemory] = {}
        self._opened: dict[tuple[Target, int], Backend] = {}

    def on(self, target: Target, device: int = 0) -> Backend:
        if (target, device) not in self._opened:
            self._opened[target, device] = self._open(target, device)
        return self._opened[target, device]

    def _open(self, target: Target, device: int) -> Backend:
        if target != Target.CPU and device not in self._memories:
            self._memories[device] = CudaMemory(device)
        if target.has_engines:
            return tensorrt.TensorRTBackend(target, self._memories[device])
        from mmexport.runtime.backends.ort import OrtBackend  # a TensorRT install may lack it

        return OrtBackend(target, HOST if target == Target.CPU else self._memories[device])
