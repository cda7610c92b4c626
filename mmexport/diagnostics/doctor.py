"""`mmexport doctor`: what this machine can run and build, and what stands in the way."""

import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from mmexport import __version__
from mmexport.export.plan.targets import builder_version, unbuildable_reason
from mmexport.runtime.backends import availability, extras
from mmexport.runtime.backends.cpu_kernels import Kernels, find_kernels
from mmexport.runtime.backends.cuda import missing_gpu_reason
from mmexport.runtime.disk_cache import engine_cache_root
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import install_hint

_LIBRARIES = (
    *("numpy", "pillow", "av", "tokenizers", "onnxruntime", "onnxruntime-gpu", "cuda-bindings"),
    *("cuda-python", "onnx-ir", "polygraphy", "torch", "transformers"),
)
# For each pip extra: what it enables, and the modules that it installs.
_EXTRAS = {
    "export": ("building from a checkpoint", ("torch", "transformers", "onnxscript", "onnx_ir")),
    "engines": ("changing a bundle, and triton", ("onnx_ir", "polygraphy", "filelock")),
    "serve": ("serve", ("fastapi", "uvicorn", "prometheus_client", "python_multipart")),
    "heic": ("HEIC photos", ("pillow_heif",)),
}


def diagnosis() -> Iterator[str]:
    yield f"mmexport {__version__}, Python {platform.python_version()} at {sys.executable}"
    yield f"{platform.system()} on {platform.machine()}; cache {engine_cache_root() or 'off'}"
    yield f"libraries: {', '.join(_versions())}"
    for heading, lines in (("GPUs", _gpus()), ("backends", _backends()), ("extras", _extras())):
        yield f"\n{heading}"
        yield from (f"  {line}" for line in lines)


def _versions() -> Iterator[str]:
    engines = (extras.installed_distributions(target) for target in Target if target.has_engines)
    for name in (*_LIBRARIES, *(name for each in engines for name in each if "-libs" in name)):
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


def _gpus() -> Iterator[str]:
    if not (gpus := extras.machine_gpus()):
        try:
            yield str(missing_gpu_reason())
        except ImportError:
            yield "no NVIDIA GPU"
        return
    for device, gpu in enumerate(gpus):
        driver = extras.driver_text(gpu)
        yield f"{device}: {gpu.name}, SM{gpu.capability}, with a driver for {driver}"
    possible = [
        t for t in Target if t != Target.CPU and not availability.hopeless_reason(t, gpus[0])
    ]
    fitting = [extras.fitting_extra(target, gpus[0]) for target in possible]
    yield f"extras that fit GPU 0: {', '.join(fitting) or 'none'}"


def _backends() -> Iterator[str]:
    for target in Target:
        has_builder = target.has_engines and not availability.missing_library_reason(target)
        name = f"{target} {builder_version(target)}" if has_builder else str(target)
        state = (
            f"cannot run: {reason}" if (reason := availability.unusable_reason(target)) else "runs"
        )
        if has_builder and (obstacle := unbuildable_reason(target)) != (reason or ""):
            state += f"; cannot build engines: {obstacle}" if obstacle else "; builds engines"
        if target == Target.CPU and not reason:
            state += _kernels()
        yield f"{name}: {state}"


def _kernels() -> str:
    if isinstance(found := find_kernels(), Kernels):
        return f", with mmexport's kernels for {found.instructions}"
    return f", without mmexport's kernels: {found}"


def _extras() -> Iterator[str]:
    for extra, (purpose, modules) in _EXTRAS.items():
        is_there = all(map(find_spec, modules))
        yield f"{extra}, for {purpose}: {'installed' if is_there else install_hint(extra)}"
