"""Which GPUs and library versions can run an engine or a `cuda` graph, and which run it slowly."""

import re
from collections.abc import Iterable, Iterator

from mmexport.runtime.backends.cuda import ADA, AMPERE, BLACKWELL, TURING, Gpu
from mmexport.runtime.bundle.components import Component, Engine, Stage
from mmexport.runtime.bundle.contract import CACHE_ROWS
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Precision, Scheme, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import version_numbers

# The compute capabilities that TensorRT-RTX supports. One engine serves all but the first.
RTX_CAPABILITIES = (TURING, 80, 86, ADA, 120, 121)
# The names that the first release of format 1 wrote in `Engine.gpu`.
_NAMED_KINDS = {"Turing GPUs": RTX_CAPABILITIES[:1], "Ampere and later GPUs": RTX_CAPABILITIES[1:]}
# The first compute capability with each float format.
_FIRST_WITH = {Scheme.FP8: ADA, Scheme.NVFP4: BLACKWELL}
# For the variable __LUNOWUD. NVIDIA's LLM runtime turns these off, and calls the second broken.
FAULTY_FUSIONS = "-peep:fc_h_fusion=off -peep:match_dual_gemm=off"

# The first ONNX Runtime known to load graphs of every precision. Python 3.10 stops at 1.23.
_FIRST_WITH_ALL_PRECISIONS = (1, 25)
# The first ONNX Runtime known to have a CUDA kernel for every op. CUDA 12's wheels stop at 1.26.
_FIRST_COMPLETE = (1, 28)
_FIRST_WITH_DELTA_NETS = (1, 26)
DIRECT_BATCH = 4  # above this, MatMulNBits needs CUTLASS or it dequantises each 8-bit matrix
_HEAD_MULTIPLE = 8  # fused attention needs a head size that is a multiple of this
_UPGRADE = (
    "install onnxruntime-gpu 1.32 or later, which needs Python 3.11 and a CUDA 13 driver, and has "
    "no code for V100 or B200"
)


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
    """The compute capabilities that a TensorRT-RTX build targets, given the local GPU if any."""
    if gpu and gpu.capability == TURING:
        return (TURING,)
    return tuple(each for each in RTX_CAPABILITIES[1:] if each >= _FIRST_WITH.get(scheme, 0))


def gpu_kind(target: Target, gpu: Gpu | None, scheme: Scheme = Scheme.NONE) -> str:
    """The GPUs that an engine is built for, as `Engine.gpu` records them.

    TensorRT tunes for one GPU model. TensorRT-RTX compiles on loading, and needs no GPU to build.
    """
    if target == Target.TENSORRT:
        assert gpu is not None
        return f"{gpu.name} (SM{gpu.capability})"
    return _listed(rtx_capabilities(scheme, gpu))


def check_scheme(scheme: Scheme, gpu: Gpu | None) -> None:
    if gpu and gpu.capability < (first := _FIRST_WITH.get(scheme, 0)):
        other = Scheme.W8A8 if scheme == Scheme.FP8 else Scheme.INT4
        raise MMExportError(
            f"{scheme} needs a GPU of SM{first} or later, and {gpu.name} is SM{gpu.capability}: "
            f"build the checkpoint with --quantize {other}, or with --quantize none if it is "
            f"{scheme} already"
        )


def check_buildable(scheme: Scheme, gpu: Gpu | None) -> None:
    """Raise if the GPU cannot run engines quantised with this scheme.

    Turing has no kernel for quantised weights: they fail, or are dequantised for every token.
    """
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
    """Raise unless the engine was built by this library version and for this GPU."""
    if reason := unsupported_reason(target, gpu):
        raise MMExportError(f"{target} cannot run here: {reason}")
    if engine.builder_version != version or not _suits(target, engine, gpu):
        raise MMExportError(
            f"{bundle.folder / engine.file} was built by {target} {engine.builder_version} for "
            f"{engine.gpu}, and cannot be loaded by {version} on {gpu.name} (SM{gpu.capability}): "
            f"rebuild it here with {bundle.rebuild_command(target)}"
        )


def _suits(target: Target, engine: Engine, gpu: Gpu) -> bool:
    if target == Target.TENSORRT:
        return engine.gpu == gpu_kind(target, gpu)
    listed = map(int, re.findall(r"SM(\d+)", engine.gpu))
    return gpu.capability in _NAMED_KINDS.get(engine.gpu, listed)


def decode_batch(component: Component) -> int:
    """The bundle's --max-batch, or 0 for a component that takes no decode step."""
    return component.profiles["decode"]["batch"].opt if "logits" in component.ports else 0


def needs_cutlass(component: Component) -> bool:
    return component.scheme != Scheme.NONE and decode_batch(component) > DIRECT_BATCH


def lacks_bf16(version: str) -> bool:
    return version_numbers(version) < _FIRST_WITH_ALL_PRECISIONS


def check_cpu_version(stage: Stage, version: str) -> None:
    if stage.state_ports and version_numbers(version) < _FIRST_WITH_DELTA_NETS:
        raise MMExportError(
            f"ONNX Runtime {version} is too old for this model's recurrent layers: install 1.26 "
            "or later, which needs Python 3.11"
        )


def stays_on_device(stage: Stage, version: str) -> bool:
    """Whether a `cuda` stage runs without the host reading any input's values.

    A CUDA graph would keep the values that the host read in the first step. The host reads the
    lengths in a graph from mmexport 0.1, and the angles on an old ONNX Runtime.
    """
    return not _is_from_0_1(stage) and not _is_old(version)


def _is_from_0_1(stage: Stage) -> bool:
    """Whether a stage is not a decoder's as it is lowered now."""
    return CACHE_ROWS not in stage.ports and not stage.state_ports


def cuda_unbuildable_reason(
    component: Component, scheme: Scheme, precision: Precision, gpu: Gpu | None, version: str | None
) -> str | None:
    """Why a `cuda` graph would not run, or be slower than fp16. A build may have no GPU."""
    if reason := _kernel_reason(component, scheme, precision, gpu, version):
        return reason
    batch = decode_batch(component) if scheme != Scheme.NONE else 0
    restores = f"at --max-batch {batch}, every token would restore its quantised matrices"
    if batch > 1 and version and _is_old(version):
        return f"{restores} on ONNX Runtime {version}: use --max-batch 1, or {_UPGRADE}"
    if batch > DIRECT_BATCH and precision == Precision.FP32:
        return f"{restores} in fp32: use --max-batch {DIRECT_BATCH}, or --dtype fp16 or bf16"
    return None


def cuda_unloadable_reason(
    component: Component, stage: Stage, precision: Precision, gpu: Gpu, version: str
) -> str | None:
    if _is_from_0_1(stage):  # a tower, or a decoder from 0.1, which computes all experts
        return _precision_reason(component, precision, version)
    return _kernel_reason(component, component.scheme, precision, gpu, version)


def cuda_slow_reasons(
    component: Component, stage: Stage, precision: Precision, gpu: Gpu, version: str, rebuild: str
) -> Iterator[str]:
    """Why a stage will be slow on `cuda`. `rebuild` is the command that lowers it again."""
    yield from _slow_attention(component, precision, gpu)
    if component.scheme == Scheme.FP8:
        yield "its fp8 matrices are restored in every run: build it with --quantize int8"
    elif _is_old(version):
        if component.cache_ports or lacks_bf16(version):  # else only the sines are on the CPU
            batches = component.scheme != Scheme.NONE and decode_batch(component) > 1
            also = " and restores its matrices for a batch" if batches else ""
            yield f"ONNX Runtime {version} runs some of its ops on the CPU{also}: {_UPGRADE}"
    elif reason := cuda_unbuildable_reason(component, component.scheme, precision, gpu, version):
        yield reason
    elif component.cache_ports and _is_from_0_1(stage):
        yield f"mmexport 0.1 lowered it to slower kernels, with no capture: run {rebuild}"


def _is_old(version: str) -> bool:
    return version_numbers(version) < _FIRST_COMPLETE


def _kernel_reason(
    component: Component, scheme: Scheme, precision: Precision, gpu: Gpu | None, version: str | None
) -> str | None:
    if component.state_ports and version and _is_old(version):
        return f"ONNX Runtime {version} is too old for its recurrent layers: {_UPGRADE}"
    if "routing_margin" in component.ports:
        if scheme != Scheme.NONE and precision == Precision.FP32:
            return "its quantised experts have no fp32 kernel: build with --dtype fp16 or bf16"
        others = "use --target tensorrt or cpu"
        if gpu and gpu.capability < AMPERE:
            return f"its experts need SM{AMPERE}, and {gpu.name} is SM{gpu.capability}: {others}"
        if version and _is_old(version):
            return f"ONNX Runtime {version} is too old for its experts: {others}, or {_UPGRADE}"
    return _precision_reason(component, precision, version) if version else None


def _precision_reason(component: Component, precision: Precision, version: str) -> str | None:
    is_fp32_tower = precision == Precision.FP32 and not component.cache_ports
    if precision == Precision.FP16 or is_fp32_tower or not lacks_bf16(version):
        return None
    found = f"it is {precision}, and ONNX Runtime is {version}"
    return f"{found}: build it with --dtype fp16, or {_UPGRADE}"


def _slow_attention(component: Component, precision: Precision, gpu: Gpu) -> Iterator[str]:
    sizes, here = component.dimensions, f"{gpu.name} (SM{gpu.capability})"
    is_grouped = any(port.shape[1] != sizes.heads for port in component.cache_ports)
    if sizes.head_dim % _HEAD_MULTIPLE:
        yield (
            f"its attention is not fused, since its heads have {sizes.head_dim} values and not a "
            f"multiple of {_HEAD_MULTIPLE}, so its memory is quadratic in the rows"
        )
    elif precision == Precision.BF16 and gpu.capability < AMPERE:
        yield f"{here} has no fused attention in bf16: build it with --dtype fp16"
    elif precision == Precision.FP16 and gpu.capability < AMPERE and is_grouped:
        yield f"on {here}, attention copies the whole cache in every step: lower --max-context"
