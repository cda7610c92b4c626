"""Each checkpoint and bundle is made once, by the first test that asks for it."""

from functools import cache

import pytest

from mmexport.export.build import BuildOptions, build
from mmexport.export.cpu_check import CpuCheckBackend
from mmexport.export.limits import WantedLimits
from mmexport.runtime.backends import unusable_reason
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Precision, Target
from mmexport.runtime.manifest import Source
from mmexport.runtime.model import LoadedModel, load_model
from tests import checkpoints
from tests.stand_ins.gpu import StandInGpu
from tests.support import shared_reference

# More than one prefill chunk, and not a multiple of the cache's rounding.
LIMITS = WantedLimits(max_context=700, max_batch=3)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @cache
    def get(name):
        if name == "shared_qwen2_vl":
            return shared_reference() / "qwen2_vl" / "checkpoint"
        return getattr(checkpoints, name)(tmp_path_factory.mktemp(name))

    return get


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """By default, with every target that can be built without a GPU."""

    @cache
    def built(name, precision, targets):
        if targets is None:
            on_cpu = [] if precision == "bf16" else [Target.CPU]
            targets = [*on_cpu, Target.CUDA, Target.TENSORRT_RTX]
        options = BuildOptions(targets, Precision(precision), LIMITS)
        folder = tmp_path_factory.mktemp(f"{name}-{precision}")
        return build(Source(model=str(checkpoint(name))), folder / "first", options, print)[0]

    @cache
    def moved(*key):
        folder = built(*key).folder
        return Bundle.open(folder.rename(folder.with_name("moved bundle é")))

    return lambda name, precision="fp32", targets=None: moved(name, precision, targets)


@pytest.fixture
def stand_in_gpu(monkeypatch):
    return StandInGpu(monkeypatch)


@pytest.fixture
def load(bundle, request):
    """Loads a bundle in one of the ways in `tests/executions.py`."""

    def get(name, execution):
        target = execution.target
        if execution.where == "gpu":
            if reason := unusable_reason(target):
                pytest.skip(reason)
            return load_model(bundle(name, execution.precision, (target,)), target)
        built = bundle(name, execution.precision)
        if execution.where == "stand-in":
            request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
        elif target != Target.CPU:
            return LoadedModel(built, CpuCheckBackend(target))
        return load_model(built, target)

    return get
