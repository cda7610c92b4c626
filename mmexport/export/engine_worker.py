"""Builds one engine. It is a process of its own, because the builder can crash or be killed.

Reads a job as JSON on stdin, and leaves TensorRT's log on stdout.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

from polygraphy.backend import trt as polygraphy_trt
from polygraphy.logger import G_LOGGER


def allow_unfused_attention(trt: Any, network: Any) -> None:
    """By default, TensorRT refuses an attention that it has no fused kernel for."""
    for layer in network:
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True


def build(job: dict[str, Any]) -> None:
    G_LOGGER.module_severity = G_LOGGER.VERBOSE  # where Polygraphy puts TensorRT's memory figures
    G_LOGGER.colors = False
    trt = importlib.import_module(job["module"])
    print(f"Builder version: {trt.__version__}", flush=True)
    builder, network, parser = polygraphy_trt.network_from_onnx_path(
        job["graph"], strongly_typed=True
    )
    if job["unfused_attention"]:
        allow_unfused_attention(trt, network)
    profiles = []
    for shapes in job["profiles"]:
        profile = polygraphy_trt.Profile()
        for name, bounds in shapes.items():
            profile.add(name, *map(tuple, bounds))
        profiles.append(profile)
    config = polygraphy_trt.CreateConfig(profiles=profiles)(builder, network)
    if job["for_turing"]:  # by default, TensorRT-RTX builds for Ampere and later
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(trt.ComputeCapability.SM75, 0):
            sys.exit("this TensorRT-RTX cannot build for Turing GPUs")
    engine = polygraphy_trt.engine_bytes_from_network((builder, network, parser), config)
    Path(job["engine"]).write_bytes(engine)


if __name__ == "__main__":
    build(json.load(sys.stdin))
