"""The machine's GPUs, and error-checked calls to the CUDA runtime on one GPU."""

import importlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmexport.runtime.errors import MMExportError

CUDA_MODULE = "cuda.bindings.runtime"
TURING, AMPERE, ORIN, ADA, BLACKWELL = 75, 80, 87, 89, 100


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 75 for 7.5
    uuid: str
    driver: int
    memory: int = 0  # bytes
    is_integrated: bool = False  # it shares the host's memory


def missing_gpu_reason() -> str | None:
    cudart = importlib.import_module(CUDA_MODULE)
    try:
        status, count = cudart.cudaGetDeviceCount()
    except RuntimeError as error:  # CUDA 12's bindings raise when there is no driver
        return f"no NVIDIA GPU ({error})"
    if status == cudart.cudaError_t.cudaErrorInsufficientDriver:
        return "no NVIDIA GPU, or its driver is too old"
    if status != cudart.cudaError_t.cudaSuccess:
        return f"no NVIDIA GPU ({status.name})"
    return None if count else "no NVIDIA GPU"


def find_gpu(device: int = 0) -> Gpu | None:
    """Describe GPU `device`, or return None if there is no GPU or the bindings are missing."""
    try:
        return None if missing_gpu_reason() else Cuda(device).describe()
    except ImportError:
        return None


class Cuda:
    """CUDA calls on one GPU. Restores the thread's current GPU, which other libraries use."""

    def __init__(self, device: int) -> None:
        self.api: Any = importlib.import_module(CUDA_MODULE)
        self._driver: Any = importlib.import_module("cuda.bindings.driver")
        self.device = device
        self._success = self.api.cudaError_t.cudaSuccess
        (self.device_count,) = self._checked("cudaGetDeviceCount")
        if not 0 <= device < self.device_count:
            found = ", ".join(map(str, range(self.device_count)))
            raise MMExportError(f"there is no GPU {device} here: choose --devices among {found}")

    def __call__(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        if self._checked("cudaGetDevice")[0] == self.device:  # the per-token fast path
            return self._checked(function, *arguments)
        with self.current():
            return self._checked(function, *arguments)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU's context current. A new thread has none, though it reports GPU 0."""
        if int(self._driver_call("cuCtxGetCurrent")[0]) == int(self._context):
            yield
            return
        # Restoring with cudaSetDevice would open a context on a GPU that we were not given.
        self._driver_call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver_call("cuCtxPopCurrent")

    @cached_property
    def _context(self) -> Any:
        """The primary context, which the CUDA runtime uses and likewise never releases."""
        (handle,) = self._driver_call("cuDeviceGet", self.device)
        return self._driver_call("cuDevicePrimaryCtxRetain", handle)[0]

    def release_with(self, owner: object, function: str, handle: object) -> None:
        """Call the CUDA `function` on `handle` when `owner` is garbage-collected."""
        weakref.finalize(owner, self, function, handle).atexit = False  # the driver may be gone

    def describe(self) -> Gpu:
        (properties,) = self._checked("cudaGetDeviceProperties", self.device)
        return Gpu(
            name=properties.name.partition(b"\0")[0].decode(),
            capability=properties.major * 10 + properties.minor,
            uuid=properties.uuid.bytes.hex(),
            driver=self._checked("cudaDriverGetVersion")[0],
            memory=properties.totalGlobalMem,
            is_integrated=bool(properties.integrated),
        )

    def _checked(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        returned: tuple[Any, ...] = getattr(self.api, function)(*arguments)
        if returned[0] != self._success:
            raise MMExportError(f"{function} failed with {returned[0].name}")
        return returned[1:]

    def _driver_call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise MMExportError(f"{function} failed with {status.name}")
        return results
