"""Puts the stand-ins where the product looks for the real libraries."""

import os
import sys

import onnxruntime
import tensorrt_rtx

from mmexport.export.engines.builder import EngineJob, profile_shapes
from tests import ROOT
from tests.stand_ins import ort_cuda, tensorrt_runtime
from tests.stand_ins.cuda_runtime import CudaDriver, CudaRuntime, Device

# For the builder's process, where TensorRT-RTX then plays TensorRT.
SITE = """
import os, sys, tensorrt_rtx
from tests.stand_ins.cuda_runtime import CudaDriver, CudaRuntime, Device
os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
sys.modules["tensorrt"], device = tensorrt_rtx, Device()
sys.modules["cuda.bindings.runtime"] = CudaRuntime(device)
sys.modules["cuda.bindings.driver"] = CudaDriver(device)
"""


class StandInGpu:
    def __init__(self, monkeypatch):
        self.device = Device()
        self._engines, self._monkeypatch = {}, monkeypatch
        monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", CudaRuntime(self.device))
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", CudaDriver(self.device))
        for name in ("tensorrt", "tensorrt_rtx"):
            version, is_rtx = tensorrt_rtx.__version__, name == "tensorrt_rtx"
            module = tensorrt_runtime.module(self.device, self._engines, version, is_rtx)
            monkeypatch.setitem(sys.modules, name, module)
        real = onnxruntime.InferenceSession

        def session(model, options, providers, disabled_optimizers=(), enable_fallback=1):
            if providers[0][0] == "CPUExecutionProvider":
                return real(model, options, providers=providers)
            if onnxruntime.__version__.startswith("1.23"):
                assert "GroupQueryAttentionFusion" in disabled_optimizers, "it aborts the process"
            return ort_cuda.InferenceSession(self.device, model, options, providers)

        monkeypatch.setattr(onnxruntime, "InferenceSession", session)
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
        monkeypatch.setattr(
            onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"]
        )

    def accept_engines_of(self, bundle):
        for component in bundle.manifest.components:
            for stage in (stage for stages in component.targets.values() for stage in stages):
                if stage.engine:
                    built_from = bundle.file(stage.graph), profile_shapes(component, stage)
                    self._engines[bundle.file(stage.engine.file).read_bytes()] = built_from

    def install_tensorrt(self, version, scratch):
        """Lets the `tensorrt` target be built, and runs the engines that result."""
        sys.modules["tensorrt"].__version__ = version
        (scratch / "sitecustomize.py").write_text(SITE)
        paths = map(str, (scratch, ROOT))
        self._monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
        build = EngineJob.build

        def build_and_accept(job):
            engine, shapes = build(job), profile_shapes(job.component, job.stage)
            self._engines[job.path.read_bytes()] = job.bundle.file(job.stage.graph), shapes
            return engine

        self._monkeypatch.setattr(EngineJob, "build", build_and_accept)
