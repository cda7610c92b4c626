"""Every way that a bundle is run in the tests."""

from typing import NamedTuple

import numpy as np
import pytest

from mmexport.runtime.choices import Target

PRECISIONS = ["fp32", "fp16", "bf16"]
# A row's distance over its length. The 16-bit ones are some ten times the type's own rounding.
RELATIVE_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


class Execution(NamedTuple):
    target: Target
    precision: str
    where: str  # "cpu": the graph file on ONNX Runtime; "stand-in"; or "gpu"

    @property
    def computes_in(self):
        retyped = self.precision == "bf16" and self.where == "cpu"
        return "fp32" if retyped else self.precision

    def assert_close(self, actual, expected, routed=False):
        """`routed` rows passed a router, which in 16 bits picks another expert now and then."""
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        assert actual.shape == expected.shape
        errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        share = 0.75 if routed and self.computes_in != "fp32" else 1
        assert np.quantile(errors, share) <= RELATIVE_TOLERANCES[self.computes_in]


def _params(targets, where, precisions=PRECISIONS, marks=()):
    return [
        pytest.param(Execution(target, each, where), id=f"{target}-{each}-{where}", marks=marks)
        for target in targets
        for each in precisions
    ]


_PORTABLE_GPU_TARGETS = [Target.CUDA, Target.TENSORRT_RTX]
CPU = Execution(Target.CPU, "fp32", "cpu")
WITHOUT_STAND_INS = [
    *_params([Target.CPU], "cpu", ["fp32", "fp16"]),
    *_params(_PORTABLE_GPU_TARGETS, "cpu"),
    *_params([*_PORTABLE_GPU_TARGETS, Target.TENSORRT], "gpu", marks=pytest.mark.gpu),
]
EXECUTIONS = [*WITHOUT_STAND_INS, *_params(_PORTABLE_GPU_TARGETS, "stand-in")]
