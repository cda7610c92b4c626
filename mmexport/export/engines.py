"""Runs the engine builder on one graph, and judges the build by its log."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mmexport.export.engine_cache import timing_cache
from mmexport.export.kernels import is_attention_fused, kernel_list, kernels_in
from mmexport.export.machine import BUILDER_RAM_PER_WEIGHT
from mmexport.export.targets import builder_version
from mmexport.runtime.backends.cuda import BLACKWELL, Gpu, find_gpu
from mmexport.runtime.backends.engine_fit import FAULTY_FUSIONS, gpu_kind, rtx_capabilities
from mmexport.runtime.backends.tensorrt import MODULES
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.cache_folder import Memo, key_of
from mmexport.runtime.choices import Lowering, Precision, Scheme, Target
from mmexport.runtime.components import Component, Engine, Stage, use_of
from mmexport.runtime.digests import digest_of
from mmexport.runtime.errors import MMExportError, ShortageError
from mmexport.runtime.manifest import version_numbers

WORKER = Path(__file__).with_name("engine_worker.py")
# TensorRT only warns of these, and then builds an engine that gives wrong answers.
FATAL_WARNINGS = ("Unused Input", "not self-consistent")
# Which shapes have a fused kernel depends on the version and the GPU, so the builder is asked.
NO_FUSED_KERNEL = "not supported by a dedicated kernel"
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|insufficient memory|bad_alloc", re.I)
_FLAGS = "__LUNOWUD"  # the variable that turns off optimisations in the builder
_SIGKILL = 9  # which Windows' signal module lacks


def profile_shapes(component: Component, stage: Stage) -> list[dict[str, list[tuple[int, ...]]]]:
    """For each profile, every input's minimum, optimal and maximum shape."""
    return [
        {
            port.name: [
                port.shape_at({axis: getattr(bounds, which) for axis, bounds in profile.items()})
                for which in ("min", "opt", "max")
            ]
            for port in stage.inputs
        }
        for profile in component.profiles_of(stage).values()
    ]


@dataclass(frozen=True)
class EngineJob:
    """Builds the stage's graph into an engine beside it, for the bundle's first GPU."""

    bundle: Bundle
    target: Target
    component: Component
    stage: Stage

    @property
    def path(self) -> Path:
        return self.bundle.folder / f"{self.stage.name}.{self.target}.engine"

    @cached_property
    def gpu(self) -> str:
        return gpu_kind(self.target, self._device, self.component.scheme)

    @cached_property
    def _device(self) -> Gpu | None:
        return find_gpu(self.bundle.manifest.devices[0])

    @cached_property
    def _flags(self) -> str | None:
        """The user's, and from Blackwell on those that NVIDIA's own LLM runtime needs."""
        own, gpu = os.environ.get(_FLAGS), self._device
        is_affected = self.target == Target.TENSORRT and gpu and gpu.capability >= BLACKWELL
        if is_affected and version_numbers(builder_version(self.target)) >= (10, 13):
            return " ".join(dict.fromkeys([*FAULTY_FUSIONS.split(), *(own or "").split()]))
        return own

    @cached_property
    def key(self) -> str:
        return key_of(
            [(self.bundle.folder / self.stage.graph).read_bytes(), WORKER.read_bytes()],
            self.component.export.digests[self.component.weights],
            self.stage.own_weights and digest_of(self.bundle.folder / self.stage.own_weights),
            profile_shapes(self.component, self.stage),
            (
                str(self.bundle.manifest.precision),
                str(self.target),
                builder_version(self.target),
                self.gpu,
            ),
            self._flags,
        )

    def build(self) -> Engine:
        is_native = self.stage.lowering == Lowering.NATIVE
        fused = is_native and self.bundle.manifest.precision != Precision.FP32
        exit_code, log = self._run(unfused_attention=is_native and not fused)
        if exit_code and fused and NO_FUSED_KERNEL in log:
            fused = False
            exit_code, log = self._run(unfused_attention=True)
        if failure := build_failure(exit_code, log):
            kind = ShortageError if _ran_out_of_memory(exit_code, log) else MMExportError
            raise kind(f"{self.target} could not build the {self.stage.name} engine: {failure}")
        weights = map(int, re.findall(r"Total Weights Memory: (\d+)", log))
        Memo("layers", self.key).write(kernel_list(log).encode())
        return Engine(
            file=self.path.name,
            key=self.key,
            digest=digest_of(self.path),
            builder_version=builder_version(self.target),
            gpu=self.gpu,
            fused_attention=fused if is_native else is_attention_fused(kernels_in(log)),
            weights_bytes=max(weights, default=0),
            activation_bytes=self._activations(log),
        )

    def _activations(self, log: str) -> dict[str, int]:
        sizes: dict[str, int] = {}
        reported = map(int, re.findall(r"Total Activation Memory: (\d+)", log))
        for name, size in zip(self.component.profiles_of(self.stage), reported, strict=False):
            sizes[use_of(name)] = max(size, sizes.get(use_of(name), 0))
        return sizes

    def _capabilities(self) -> list[str]:
        """With none, TensorRT-RTX builds for Ampere and later."""
        listed = rtx_capabilities(self.component.scheme, self._device)
        return [] if listed == rtx_capabilities(Scheme.NONE, None) else [f"SM{n}" for n in listed]

    def _run(self, unfused_attention: bool) -> tuple[int, str]:
        is_rtx = self.target == Target.TENSORRT_RTX  # which times nothing
        identity = builder_version(self.target), self.gpu
        self.path.unlink(missing_ok=True)  # it may be a link
        with (
            tempfile.TemporaryDirectory(dir=self.bundle.folder.parent) as scratch,
            nullcontext() if is_rtx else timing_cache(Path(scratch, "t"), *identity) as timings,
        ):
            job = {
                "module": MODULES[self.target],
                "device": None if is_rtx else self.bundle.manifest.devices[0],
                "graph": str(self.bundle.folder / self.stage.graph),
                "engine": str(self.path),
                "timing_cache": timings and str(timings),
                "capabilities": self._capabilities() if is_rtx else [],
                "unfused_attention": unfused_attention,
                "profiles": profile_shapes(self.component, self.stage),
            }
            settings = {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(is_rtx))}
            settings |= {_FLAGS: self._flags} if self._flags else {}
            exit_code, log = _run_worker(job, settings)
            if exit_code and timings:
                timings.unlink(missing_ok=True)
        return exit_code, log


def _run_worker(job: Mapping[str, object], settings: dict[str, str]) -> tuple[int, str]:
    worker = subprocess.run(
        [sys.executable, "-m", "mmexport.export.engine_worker", str(os.getpid())],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=os.environ | settings,
    )
    return worker.returncode, worker.stdout


def _error_lines(log: str) -> list[str]:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return [line for line in lines if line.startswith(("[E]", "[!]"))] or lines[-1:]


def _ran_out_of_memory(exit_code: int, log: str) -> bool:
    """Warnings do not count: the builder skips a kernel that it has no room to time."""
    is_logged = any(map(_OUT_OF_MEMORY.search, _error_lines(log)))
    return exit_code == -_SIGKILL or (exit_code != 0 and is_logged)


def build_failure(exit_code: int, log: str) -> str | None:
    if not exit_code:
        fatal = (line for line in log.splitlines() if any(text in line for text in FATAL_WARNINGS))
        return next(map(str.strip, fatal), None)
    failure = " ".join(_error_lines(log)[:3])
    if exit_code < 0:
        failure = f"the builder died of {signal.Signals(-exit_code).name}"
    if _ran_out_of_memory(exit_code, log):
        failure += (
            f"; it needs about {BUILDER_RAM_PER_WEIGHT} times a stage's weights in RAM: "
            "raise --stages or --tower-stages, or free the GPU's memory if it builds there"
        )
    return failure
