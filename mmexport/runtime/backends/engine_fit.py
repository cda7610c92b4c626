"""What an engine is tied to: the version that built it, and a kind of GPU."""

import re
from collections.abc import Iterable

from mmexport.runtime.backends.cuda import ADA, TURING, Gpu
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Precision, Scheme, Target
from mmexport.runtime.components import Engine
from mmexport.runtime.errors import MMExportError

# The compute capabilities that TensorRT-RTX supports. One engine serves all but the first.
RTX_CAPABILITIES = (TURING, 80, 86, ADA, 120, 121)
# How the first release of format 1 recorded them.
_NAMED_KINDS = {"Turing GPUs": RTX_CAPABILITIES[:1], "Ampere and later GPUs": RTX_CAPABILITIES[1:]}
# For the variable __LUNOWUD. NVIDIA's LLM runtime turns these off, and calls the second broken.
FAULTY_FUSIONS = "-peep:fc_h_fusion=off -peep:match_dual_gemm=off"


def _listed(capabilities: Iterable[int]) -> str:
    return ", ".join(f"SM{each}" for each in capabilities)


def unsupported_reason(target: Target, gpu: Gpu) -> str | None:
    """Why no engine of this target runs on this GPU."""
    if target == Target.TENSORRT_RTX and gpu.capability not in RTX_CAPABILITIES:
        others = "tensorrt or cuda" if gpu.capability >= TURING else "cpu"
        return (
            f"{gpu.name} is SM{gpu.capability}, and TensorRT-RTX supports only "
            f"{_listed(RTX_CAPABILITIES)}: use --target {others}"
        )
    return None


def rtx_capabilities(scheme: Scheme, gpu: Gpu | None) -> tuple[int, ...]:
    """Those that a TensorRT-RTX engine is built for, on a machine with this GPU or none."""
    if gpu and gpu.capability == TURING:
        return (TURING,)
    return tuple(each for each in RTX_CAPABILITIES[1:] if scheme != Scheme.FP8 or each >= ADA)


def gpu_kind(target: Target, gpu: Gpu | None, scheme: Scheme = Scheme.NONE) -> str:
    """TensorRT tunes for one model. TensorRT-RTX compiles on loading, and needs no GPU to build."""
    if target == Target.TENSORRT:
        assert gpu is not None
        return f"{gpu.name} (SM{gpu.capability})"
    return _listed(rtx_capabilities(scheme, gpu))


def check_scheme(scheme: Scheme, gpu: Gpu | None) -> None:
    if scheme == Scheme.FP8 and gpu and gpu.capability < ADA:
        raise MMExportError(
            f"fp8 needs a GPU of SM89 or later, and {gpu.name} is SM{gpu.capability}: "
            "build the checkpoint with --quantize w8a8"
        )


def check_buildable(scheme: Scheme, gpu: Gpu | None) -> None:
    """Turing has no kernel for quantised weights: they fail, or are restored for every token."""
    if scheme != Scheme.NONE and gpu and gpu.capability <= TURING:
        raise MMExportError(
            f"{scheme} engines need a GPU of SM80 or later, and {gpu.name} is SM{gpu.capability}: "
            "build the checkpoint without --quantize, or use int8 or int4 with --target cuda"
        )
    check_scheme(scheme, gpu)


def unfused_note(precision: Precision) -> str:
    is_wide = precision == Precision.FP32
    cause = "fp32 has no such kernel" if is_wide else "the builder has no such kernel for this GPU"
    return f"attention is not fused, which is slower and takes more memory: {cause}"


def check_fit(bundle: Bundle, target: Target, engine: Engine, version: str, gpu: Gpu) -> None:
    if reason := unsupported_reason(target, gpu):
        raise MMExportError(f"{target} cannot run here: {reason}")
    if engine.builder_version != version or not _suits(target, engine, gpu):
        raise misfit(bundle, target, engine, version, gpu)


def _suits(target: Target, engine: Engine, gpu: Gpu) -> bool:
    if target == Target.TENSORRT:
        return engine.gpu == gpu_kind(target, gpu)
    listed = map(int, re.findall(r"SM(\d+)", engine.gpu))
    return gpu.capability in _NAMED_KINDS.get(engine.gpu, listed)


def misfit(bundle: Bundle, target: Target, engine: Engine, version: str, gpu: Gpu) -> MMExportError:
    return MMExportError(
        f"{bundle.folder / engine.file} was built by {target} {engine.builder_version} for "
        f"{engine.gpu}, and cannot be loaded by {version} on {gpu.name} (SM{gpu.capability}): "
        f"rebuild it here with {bundle.rebuild_command(target)}"
    )
