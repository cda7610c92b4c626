"""Puts the stand-ins where the product looks for the real libraries."""

import sys
from functools import partial

import onnxruntime

from mmexport.export.engines import profile_shapes
from tests.stand_ins import ort_cuda, tensorrt_runtime
from tests.stand_ins.cuda_runtime import CudaRuntime, Device


class StandInGpu:
    def __init__(self, monkeypatch):
        self.device = Device()
        self._engines = {}
        self.tensorrt = tensorrt_runtime.module(self.device, self._engines)
        monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", CudaRuntime(self.device))
        monkeypatch.setitem(sys.modules, "tensorrt", self.tensorrt)
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", self.tensorrt)
        session = partial(ort_cuda.InferenceSession, self.device)
        monkeypatch.setattr(onnxruntime, "InferenceSession", session)
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
        monkeypatch.setattr(
            onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"]
        )

    def accept_engines_of(self, bundle):
        for component, stage in bundle.manifest.stages:
            for artifacts in stage.targets.values():
                if artifacts.engine:
                    built_from = bundle.file(artifacts.graph), profile_shapes(component, stage)
                    self._engines[bundle.file(artifacts.engine.file).read_bytes()] = built_from
