"""Which of the CUDA 12 and CUDA 13 extras fits this machine's driver and GPU.

`make gpu` uses this module before anything is installed, so it needs only the standard library.
"""

import ctypes
import importlib
import re
import shlex
import sys
from importlib.metadata import distributions

from mmexport.runtime.backends import cuda
from mmexport.runtime.backends.cuda import ORIN, TURING, Gpu
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import install_hint

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
FIRST_DRIVERS = {12: "R525", 13: "R580"}  # by CUDA major version
JETSONS = (ORIN, 110)
_MAJOR_ATTRIBUTE, _MINOR_ATTRIBUTE = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
# The distributions that hold a target's library. CUDA 12's and 13's write the same files.
_DISTRIBUTIONS = {
    Target.TENSORRT: r"tensorrt(-cu\d+(-libs|-bindings)?)?",
    Target.TENSORRT_RTX: r"tensorrt-rtx(-cu\d+(-libs|-bindings)?)?",
    Target.CUDA: r"onnxruntime(-gpu)?",
}


def driver_gpus() -> list[Gpu]:
    """List the GPUs through the driver's own library, which needs no Python bindings."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return []

    def number(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        return 0 if getattr(driver, function)(ctypes.byref(result), *arguments) else result.value

    def describe(device: int) -> Gpu:
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetUuid(uuid, device)
        major = number("cuDeviceGetAttribute", _MAJOR_ATTRIBUTE, device)
        return Gpu(
            name=name.value.decode(errors="replace"),
            capability=10 * major + number("cuDeviceGetAttribute", _MINOR_ATTRIBUTE, device),
            uuid=uuid.raw.hex(),
            driver=number("cuDriverGetVersion"),
        )

    count = 0 if driver.cuInit(0) else number("cuDeviceGetCount")
    return [describe(number("cuDeviceGet", ordinal)) for ordinal in range(count)]


def machine_gpus() -> list[Gpu]:
    """List the GPUs, even if cuda-bindings is missing or too new for the driver."""
    if cuda.find_gpu() is None:
        return driver_gpus()
    return [cuda.Cuda(device).describe() for device in range(cuda.Cuda(0).device_count)]


def machine_gpu(device: int = 0) -> Gpu | None:
    """GPU `device`, or the first GPU if there is no such number. Opening refuses it later."""
    gpus = machine_gpus()
    return next(iter(gpus[device:] or gpus), None)


def driver_text(gpu: Gpu) -> str:
    return f"CUDA {gpu.driver // 1000}.{gpu.driver % 1000 // 10}"


def old_driver_reason(gpu: Gpu) -> str | None:
    if gpu.driver >= 1000 * (oldest := min(FIRST_DRIVERS)):
        return None
    return (
        f"the driver is for {driver_text(gpu)}, and CUDA {oldest} is the least: "
        f"update it to {FIRST_DRIVERS[oldest]} or later"
    )


def fitting_cuda(gpu: Gpu) -> int:
    """The CUDA major version to install: the same for all targets, which share the bindings.

    CUDA 13 has dropped the GPUs before Turing. ONNX Runtime's wheel for it has no code for B200
    and other SM10x GPUs, which the CUDA 12 wheel serves with PTX.
    """
    has_code = gpu.capability >= TURING and gpu.capability // 10 != 10
    return 13 if gpu.driver >= 13000 and has_code else 12


def extra_for(target: Target, cuda_major: int) -> str:
    return f"{target}-cu12" if cuda_major == 12 and target != Target.CPU else str(target)


def fitting_extra(target: Target, gpu: Gpu | None = None) -> str:
    """The extra that installs `target` for `gpu`, by default this machine's first."""
    if target == Target.CPU or (gpu := gpu or machine_gpu()) is None:
        return str(target)
    if target == Target.TENSORRT and gpu.capability in JETSONS:
        return "jetson"
    return extra_for(target, fitting_cuda(gpu))


def installed_distributions(target: Target) -> list[str]:
    names = (re.sub(r"[_.]", "-", (each.name or "").lower()) for each in distributions())
    return sorted({name for name in names if re.fullmatch(_DISTRIBUTIONS[target], name)})


def installed_cuda(target: Target) -> int:
    """The CUDA major version that the target's library was built for, or 0 if it does not say."""
    if target == Target.CUDA:
        built_for = getattr(importlib.import_module("onnxruntime"), "cuda_version", None)
        return int((built_for or "0").partition(".")[0])
    names = " ".join(installed_distributions(target))
    return max(map(int, re.findall(r"-cu(\d+)", names)), default=0)


def reinstall_hint(target: Target, gpu: Gpu | None = None) -> str:
    """Advice to replace a library. The old build must go first: pip cannot see the conflict."""
    hint = install_hint(fitting_extra(target, gpu))
    if target == Target.CPU or not (old := installed_distributions(target)):
        return hint
    return f"run {shlex.join([sys.executable, '-m', 'pip', 'uninstall', '-y', *old])}, then {hint}"
