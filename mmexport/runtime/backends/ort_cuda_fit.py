"""What ONNX Runtime's CUDA provider cannot run, or runs slowly. Builds and loads both ask."""

from collections.abc import Iterator

from mmexport.runtime.backends.cuda import AMPERE, Gpu
from mmexport.runtime.choices import Precision, Scheme
from mmexport.runtime.components import CACHE_ROWS, Component, Stage
from mmexport.runtime.manifest import version_numbers

# The first release that we know to load graphs of every precision. Python 3.10 stops at 1.23.
_FIRST_WITH_ALL_PRECISIONS = (1, 25)
# The first that we know to have a CUDA kernel for every op. CUDA 12's wheels stop at 1.26.
_FIRST_COMPLETE = (1, 28)
DIRECT_BATCH = 4  # above this, MatMulNBits needs CUTLASS or it restores each 8-bit matrix
_HEAD_MULTIPLE = 8  # of fused attention's head sizes
_UPGRADE = (
    "install onnxruntime-gpu 1.32 or later, which needs Python 3.11 and a CUDA 13 driver, and has "
    "no code for V100 or B200"
)


def decode_batch(component: Component) -> int:
    """The bundle's --max-batch, or 0 for a component that takes no decode step."""
    return component.profiles["decode"]["batch"].opt if "logits" in component.ports else 0


def needs_cutlass(component: Component) -> bool:
    return component.scheme != Scheme.NONE and decode_batch(component) > DIRECT_BATCH


def lacks_bf16(version: str) -> bool:
    return version_numbers(version) < _FIRST_WITH_ALL_PRECISIONS


def stays_on_device(stage: Stage, version: str) -> bool:
    """Whether the host reads no input's values: a capture would keep those of its first step.

    It reads the lengths of a graph from mmexport 0.1, and the angles on an old ONNX Runtime.
    """
    return CACHE_ROWS in stage.ports and not _is_old(version)


def unbuildable_reason(
    component: Component, scheme: Scheme, precision: Precision, gpu: Gpu | None, version: str | None
) -> str | None:
    """Why its graph would not run, or be slower than fp16. A build may have no GPU."""
    if reason := _kernel_reason(component, scheme, precision, gpu, version):
        return reason
    batch = decode_batch(component) if scheme != Scheme.NONE else 0
    restores = f"at --max-batch {batch}, every token would restore its quantised matrices"
    if batch > 1 and version and _is_old(version):
        return f"{restores} on ONNX Runtime {version}: use --max-batch 1, or {_UPGRADE}"
    if batch > DIRECT_BATCH and precision == Precision.FP32:
        return f"{restores} in fp32: use --max-batch {DIRECT_BATCH}, or --dtype fp16 or bf16"
    return None


def unloadable_reason(
    component: Component, stage: Stage, precision: Precision, gpu: Gpu, version: str
) -> str | None:
    if CACHE_ROWS not in stage.ports:  # a tower, or a decoder from 0.1, which computes all experts
        return _precision_reason(component, precision, version)
    return _kernel_reason(component, component.scheme, precision, gpu, version)


def slow_reasons(
    component: Component, stage: Stage, precision: Precision, gpu: Gpu, version: str, rebuild: str
) -> Iterator[str]:
    """`rebuild` is the command that lowers the component again."""
    yield from _slow_attention(component, precision, gpu)
    if component.scheme == Scheme.FP8:
        yield "its fp8 matrices are restored in every run: build it with --quantize int8"
    elif _is_old(version):
        if component.cache_ports or lacks_bf16(version):  # else only the sines are on the CPU
            batches = component.scheme != Scheme.NONE and decode_batch(component) > 1
            also = " and restores its matrices for a batch" * batches
            yield f"ONNX Runtime {version} runs some of its ops on the CPU{also}: {_UPGRADE}"
    elif reason := unbuildable_reason(component, component.scheme, precision, gpu, version):
        yield reason
    elif component.cache_ports and CACHE_ROWS not in stage.ports:
        yield f"mmexport 0.1 lowered it to slower kernels, with no capture: run {rebuild}"


def _is_old(version: str) -> bool:
    return version_numbers(version) < _FIRST_COMPLETE


def _kernel_reason(
    component: Component, scheme: Scheme, precision: Precision, gpu: Gpu | None, version: str | None
) -> str | None:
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
