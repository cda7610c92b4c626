"""Builds one engine. It is a process of its own, because the builder can crash or be killed.

Takes its parent's process id, reads a job as JSON on stdin, and leaves TensorRT's log on stdout.
"""

import ctypes
import importlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from polygraphy.backend import trt as polygraphy_trt
from polygraphy.logger import G_LOGGER

from mmexport.runtime.backends.cuda import Cuda

_PR_SET_PDEATHSIG = 1


def end_with(parent: int) -> None:
    """An orphan would hold gigabytes, and write into the folder of the build that resumes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent:
            sys.exit("the build has ended")


def allow_unfused_attention(trt: Any, network: Any) -> None:
    """By default, TensorRT refuses an attention that it has no fused kernel for."""
    for layer in network:
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True


def configure(trt: Any, builder: Any, network: Any, job: dict[str, Any]) -> Any:
    profiles = []
    for shapes in job["profiles"]:
        profile = polygraphy_trt.Profile()
        for name, bounds in shapes.items():
            profile.add(name, *map(tuple, bounds))
        profiles.append(profile)
    create = polygraphy_trt.CreateConfig(profiles=profiles, load_timing_cache=job["timing_cache"])
    config = create(builder, network)
    config.max_aux_streams = 0  # TensorRT's own streams could wait for another library's work
    if job["module"] == "tensorrt_rtx":
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it cannot be captured
    if job["capabilities"]:
        config.num_compute_capabilities = len(job["capabilities"])
    for index, name in enumerate(job["capabilities"]):
        if not config.set_compute_capability(getattr(trt.ComputeCapability, name), index):
            sys.exit(f"this TensorRT-RTX cannot build for {name} GPUs")
    return config


def build(job: dict[str, Any]) -> None:
    G_LOGGER.module_severity = G_LOGGER.EXTRA_VERBOSE  # for TensorRT's figures and its kernels
    G_LOGGER.colors = False
    trt = importlib.import_module(job["module"])
    parsed = polygraphy_trt.network_from_onnx_path(job["graph"], strongly_typed=True)
    builder, network, _ = parsed
    if job["unfused_attention"]:
        allow_unfused_attention(trt, network)
    config = configure(trt, builder, network, job)
    engine = polygraphy_trt.engine_bytes_from_network(parsed, config, job["timing_cache"])
    Path(job["engine"]).write_bytes(engine)


def main() -> None:
    end_with(int(sys.argv[1]))
    job = json.load(sys.stdin)
    if job["device"] is None:
        build(job)
        return
    with Cuda(job["device"]).current():
        build(job)


if __name__ == "__main__":
    main()
