"""Which targets can run on this machine, and the backend for each."""

import importlib
from collections.abc import Sequence

from mmexport.runtime.backends import cuda, tensorrt
from mmexport.runtime.backends.interface import Backend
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
    return None


def first_usable(targets: Sequence[Target]) -> Target:
    reasons = []
    for target in targets:
        if (reason := unusable_reason(target)) is None:
            return target
        reasons.append(f"{target} cannot run here: {reason}")
    raise MMExportError("; ".join(reasons))


def open_backend(target: Target) -> Backend:
    if target.has_engines:
        return tensorrt.TensorRTBackend(target)
    from mmexport.runtime.backends.ort import OrtBackend  # a TensorRT install may lack it

    return OrtBackend(target, on_gpu=target == Target.CUDA)
