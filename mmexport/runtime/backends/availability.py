"""Whether a target's library is installed here, and fits the driver and the GPU."""

import importlib
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mmexport.runtime.backends import cuda, extras, tensorrt
from mmexport.runtime.backends.compatibility import unsupported_reason
from mmexport.runtime.backends.cuda import TURING, Gpu
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError, install_hint
from mmexport.runtime.utils import version_numbers

_VOLTA = 70

FATBIN_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # with the header's version and length
FATBIN_SIZE = struct.Struct("<Q")  # of the entries that follow
FATBIN_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header bytes, code bytes, capability, flags
PTX = 1
ARCH_SPECIFIC = 1 << 20  # as in sm_90a


def missing_library_reason(target: Target) -> str | None:
    library = tensorrt.MODULES.get(target, "onnxruntime")
    for module in [library] if target == Target.CPU else [library, cuda.CUDA_MODULE]:
        try:
            importlib.import_module(module)
        except ImportError as error:
            return f"{error}: {_hint(target, replaces=module == library or _is_cpu_build(target))}"
    return None


def unusable_reason(target: Target, device: int = 0) -> str | None:
    """Why `target` cannot run on this machine's GPU `device`, or None if it can."""
    if target == Target.CPU:
        return missing_library_reason(target)
    if (gpu := extras.machine_gpu(device)) is None:
        return missing_library_reason(target) or cuda.missing_gpu_reason()
    return (
        hopeless_reason(target, gpu)
        or missing_library_reason(target)
        or _misfit_reason(target, gpu)
        or _bindings_reason(target, gpu)
    )


def hopeless_reason(target: Target, gpu: Gpu) -> str | None:
    """Why a GPU target cannot run on this GPU whichever extra is installed, or None."""
    if reason := extras.old_driver_reason(gpu):
        return f"{reason}, or use --target cpu"
    if target.has_engines and gpu.capability < TURING and not _keeps_volta(target, gpu):
        return (
            f"{gpu.name} is SM{gpu.capability}, and engines need SM{TURING} or later: "
            "use --target cuda or cpu"
        )
    return unsupported_reason(target, gpu)


def _keeps_volta(target: Target, gpu: Gpu) -> bool:
    """Whether an installed TensorRT supports Volta: before 10.5, which no extra installs."""
    if target != Target.TENSORRT or gpu.capability < _VOLTA or missing_library_reason(target):
        return False
    return version_numbers(importlib.import_module("tensorrt").__version__) < (10, 5)


def _hint(target: Target, replaces: bool) -> str:
    return extras.reinstall_hint(target) if replaces else install_hint(extras.fitting_extra(target))


def _is_cpu_build(target: Target) -> bool:
    if target != Target.CUDA:
        return False
    providers = importlib.import_module("onnxruntime").get_available_providers()
    return "CUDAExecutionProvider" not in providers


def _too_new(library: str, major: int, gpu: Gpu, hint: str) -> str:
    series = extras.FIRST_DRIVERS.get(major)
    return (
        f"{library} is for CUDA {major}, and the driver for {extras.driver_text(gpu)}: "
        f"update the driver{f' to {series} or later' if series else ''}, or {hint}"
    )


def _misfit_reason(target: Target, gpu: Gpu) -> str | None:
    """Why the installed library does not fit the driver or the GPU, or None.

    CUDA 12's bindings find the GPU even if the library beside them cannot use it.
    """
    if _is_cpu_build(target):
        return f"onnxruntime is the CPU build: {extras.reinstall_hint(target, gpu)}"
    library = "onnxruntime-gpu" if target == Target.CUDA else str(target)
    if (major := extras.installed_cuda(target)) > gpu.driver // 1000:
        return _too_new(f"the installed {library}", major, gpu, extras.reinstall_hint(target, gpu))
    return _missing_code_reason(gpu, major) if target == Target.CUDA else None


def _missing_code_reason(gpu: Gpu, major: int) -> str | None:
    """Why the CUDA provider would load and then fail at its first kernel, or None."""
    runtime = importlib.import_module("onnxruntime")
    provider = next(Path(runtime.__path__[0]).glob("capi/*onnxruntime_providers_cuda.*"), None)
    if not provider or not (compiled := capabilities_if_unfit(provider, gpu.capability)):
        return None
    engines = [each for each in Target if each.has_engines and not hopeless_reason(each, gpu)]
    remedy = f"use --target {' or '.join([*engines, Target.CPU])}"
    if extras.fitting_extra(Target.CUDA, gpu) != extras.extra_for(Target.CUDA, major):
        remedy += f", or {extras.reinstall_hint(Target.CUDA, gpu)}"
    return (
        f"{gpu.name} is SM{gpu.capability}, and onnxruntime-gpu {runtime.__version__} has code "
        f"only for {', '.join(f'SM{each}' for each in compiled)}: {remedy}"
    )


def _bindings_reason(target: Target, gpu: Gpu) -> str | None:
    """Why cuda-bindings cannot see a GPU that the driver reports, or None."""
    if (reason := cuda.missing_gpu_reason()) is None:
        return None
    major = version_numbers(importlib.import_module("cuda.bindings").__version__)[0]
    if major <= gpu.driver // 1000:
        return reason
    hint = install_hint(extras.fitting_extra(target, gpu))
    return _too_new("the installed cuda-bindings", major, gpu, hint)


def cannot_run(target: Target, device: int) -> str | None:
    reason = unusable_reason(target, device)
    return reason and f"{target} cannot run here: {reason}"


def first_usable(
    targets: Sequence[Target], obstacle: Callable[[Target], str | None]
) -> tuple[Target, list[str]]:
    """The first target without an obstacle, and the obstacles of the targets before it."""
    reasons: list[str] = []
    for target in targets:
        if (reason := obstacle(target)) is None:
            return target, reasons
        reasons.append(reason)
    raise MMExportError("; ".join(reasons))


class Code(NamedTuple):
    """One entry of a CUDA fat binary: PTX or machine code for one compute capability."""

    capability: int
    is_ptx: bool
    is_specific: bool

    def runs_on(self, capability: int) -> bool:
        """Whether this code runs on a GPU of that capability.

        The driver compiles PTX for any later GPU. Machine code keeps to its major version.
        """
        if self.is_specific:
            return capability == self.capability
        is_same_major = capability // 10 == self.capability // 10
        return capability >= self.capability and (self.is_ptx or is_same_major)


def code_in(library: Path) -> Iterator[Code]:
    with (
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        at, last = 0, len(content) - FATBIN_ENTRY.size
        while 0 <= (at := content.find(FATBIN_MAGIC, at)) <= last:
            (size,) = FATBIN_SIZE.unpack_from(content, at + len(FATBIN_MAGIC))
            at += len(FATBIN_MAGIC) + FATBIN_SIZE.size
            end = min(at + size, last + 1)
            while at < end:
                kind, header, code, capability, flags = FATBIN_ENTRY.unpack_from(content, at)
                yield Code(capability, kind == PTX, bool(flags & ARCH_SPECIFIC))
                at = min(at + max(header, FATBIN_ENTRY.size) + code, len(content))


def capabilities_if_unfit(library: Path, capability: int) -> list[int]:
    """The capabilities that a library has code for. Empty if one fits or it is unreadable."""
    found = set()
    try:
        for code in code_in(library):
            if code.runs_on(capability):
                return []
            found.add(code.capability)
    except (OSError, ValueError):  # loading the library will say what is wrong
        return []
    return sorted(found)
