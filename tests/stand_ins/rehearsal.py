"""Gives a stand-in GPU to every process that `make gpu` starts.

`environment` returns the variables that do so. Python then calls `start` as each process begins.
"""

import os
import sys
from functools import partialmethod
from pathlib import Path

from tests import ROOT
from tests.stand_ins import driver_library

CRASHES = "STAND_IN_CRASHES"  # names a target whose process aborts as it starts to build


def environment(folder, driver=13000):
    Path(driver_library.write(folder, driver, 89)).rename(folder / "libcuda.so.1")
    (folder / "sitecustomize.py").write_text(f"import {__name__} as own\nown.start({driver})\n")
    paths = [str(folder), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "LD_LIBRARY_PATH": str(folder)}


def start(driver):
    command = " ".join(sys.orig_argv)
    if "mmexport.export.engines.worker" in command:
        from tests.stand_ins.gpu import SITE

        exec(SITE, {})
    elif "references.transformers" in command:
        from mmexport.export.verify.reference import Reference

        Reference.__init__ = partialmethod(on_cpu, Reference.__init__)
    elif "backend.measure" in command or "machine.describe" in command:
        _plug_in(driver)


def on_cpu(reference, initialize, *arguments, on_gpu, **options):
    """torch has no stand-in GPU."""
    assert on_gpu
    initialize(reference, *arguments, **options)


class _ForGood:
    """As pytest's monkeypatch, for a process that never undoes it."""

    setattr = staticmethod(setattr)

    def setitem(self, mapping, key, value):
        mapping[key] = value


def _plug_in(driver):
    from mmexport.runtime.backends.tensorrt import TensorRTBackend
    from tests.stand_ins.gpu import StandInGpu

    gpu, load = StandInGpu(_ForGood()), TensorRTBackend.load
    runtime = sys.modules["cuda.bindings.runtime"]
    runtime.cudaDriverGetVersion = lambda: (runtime.cudaError_t.cudaSuccess, driver)
    sys.modules["tensorrt"].__version__ = "11.4.0"
    gpu.device.capacity = 1 << 34

    def accept_and_load(backend, bundle, *arguments):
        gpu.accept_engines_of(bundle)
        return load(backend, bundle, *arguments)

    TensorRTBackend.load = accept_and_load
    if f'["{os.environ.get(CRASHES)}", ' in sys.orig_argv[-1]:
        from mmexport.export.engines.builder import EngineJob

        EngineJob.build = lambda _: os.abort()
