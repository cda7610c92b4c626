"""Runs the engine builder on one graph, and judges the build by its log."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from mmexport.runtime.backends.cuda import compute_capability
from mmexport.runtime.backends.tensorrt import MODULES
from mmexport.runtime.choices import Precision, Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Component, Engine, Stage

TURING = 75
# TensorRT only warns of these, and then builds an engine that gives wrong answers.
FATAL_WARNINGS = ("Unused Input", "not self-consistent")
# Which shapes have a fused kernel depends on the version and the GPU, so the builder is asked.
NO_FUSED_KERNEL = "not supported by a dedicated kernel"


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
        for profile in component.profiles.values()
    ]


def build_engine(
    graph: Path, target: Target, precision: Precision, component: Component, stage: Stage
) -> Engine:
    """Writes the engine beside `graph`."""
    engine = graph.with_name(f"{stage.name}.{target}.engine")
    job = {
        "module": MODULES[target],
        "graph": str(graph),
        "engine": str(engine),
        "for_turing": target == Target.TENSORRT_RTX and compute_capability() == TURING,
        "profiles": profile_shapes(component, stage),
    }
    fused = precision != Precision.FP32
    exit_code, log = _run_worker(target, job | {"unfused_attention": not fused})
    if exit_code and fused and NO_FUSED_KERNEL in log:
        fused = False
        exit_code, log = _run_worker(target, job | {"unfused_attention": True})
    if failure := build_failure(exit_code, log):
        raise MMExportError(f"{target} could not build the {stage.name} engine: {failure}")
    activations = map(int, re.findall(r"Total Activation Memory: (\d+)", log))
    return Engine(
        file=engine.name,
        builder_version=re.findall(r"Builder version: (\S+)", log)[0],
        fused_attention=fused,
        weights_bytes=max(map(int, re.findall(r"Total Weights Memory: (\d+)", log)), default=0),
        activation_bytes=dict(zip(component.profiles, activations, strict=False)),
    )


def _run_worker(target: Target, job: Mapping[str, object]) -> tuple[int, str]:
    use_rtx = str(int(target == Target.TENSORRT_RTX))
    worker = subprocess.run(
        [sys.executable, "-m", "mmexport.export.engine_worker"],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": use_rtx},
    )
    return worker.returncode, worker.stdout


def build_failure(exit_code: int, log: str) -> str | None:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    if exit_code < 0:
        name = signal.Signals(-exit_code).name
        hint = "; it needs about 3.1 times the weights in RAM" if name == "SIGKILL" else ""
        return f"the builder died of {name}{hint}"
    if exit_code:
        errors = [line for line in lines if line.startswith(("[E]", "[!]"))]
        return " ".join(errors[:3] or lines[-1:])
    return next((line for line in lines if any(text in line for text in FATAL_WARNINGS)), None)
