"""Exports checkpoints of the published sizes. It needs 55 GB of disk and 16 GB of RAM."""

import re
import sys

import numpy as np
import onnx_ir as ir

from benchmarks.commands import mmexport, parse_arguments, scratch_folder
from mmexport.runtime.bundle.folder import Bundle
from tests.helpers import published

COMPARED = ("Qwen2-VL-2B", "GLM-ASR-Nano")
STAGED = ("Qwen2-VL-7B",)
EXPORTED = ("GLM-4V-9B", "CogVLM2-19B", "Ming-Image")
RSS_LIMIT_GB = 6
FAR = 4 << 30


def compare(model, checkpoint, bundle):
    """Random weights throughout. The graphs that the engines were built from run on the CPU."""
    published.write(model, checkpoint)
    run = mmexport("build", checkpoint, "-o", bundle, "--target", "tensorrt-rtx")
    report = mmexport("verify", bundle, "--against", checkpoint, "--max-new-tokens", 4).output
    (error,) = re.findall(r"^logits, .*: passed \(relative error (\S+),", report, re.MULTILINE)
    return run, f"engines built; logits within {error} of transformers'"


def stage(model, checkpoint, bundle):
    """Random weights, in fp16, with as many stages as the build thinks this machine needs."""
    published.write(model, checkpoint)
    command = ("build", checkpoint, "-o", bundle, "--target", "tensorrt-rtx", "--dtype", "fp16")
    run, again = mmexport(*command), mmexport(*command)
    manifest = Bundle.open(bundle).manifest
    engines = [stage.engine.file for stage in manifest.decoder.targets["tensorrt-rtx"]]
    ratio = sum(map(manifest.file_sizes.get, engines)) / manifest.decoder.dimensions.weights_bytes
    built = f"{len(engines)} decoder engines built, {ratio:.2f}x their weights"
    return run, f"fp16; {built}; unchanged rebuild {again.seconds:.0f} s"


def export(model, checkpoint, bundle):
    """The matrices after the second layer are holes in the files, but for their markers."""
    published.write(model, checkpoint, sparse=True)
    run = mmexport("build", checkpoint, "-o", bundle, "--dtype", "bf16", "--no-engines")
    markers = sum(map(read_markers, Bundle.open(bundle).folder.glob("*.portable.onnx")))
    if not markers or run.peak_gb >= RSS_LIMIT_GB:
        sys.exit(f"{model}: {markers} markers, and a peak of {run.peak_gb:.1f} GB")
    return run, f"ONNX only; {markers} markers past 4 GiB read back"


def read_markers(graph):
    """Neither transposing nor joining moves a weight's first and last values."""
    count = 0
    for name, value in ir.load(graph).graph.initializers.items():
        tensor, sources = value.const_value, name.split("+")
        is_far = isinstance(tensor, ir.ExternalTensor) and (tensor.offset or 0) > FAR
        if is_far and published.is_sparse(sources[0], tensor.shape):
            values = np.memmap(tensor.path, "bfloat16", "r", tensor.offset, tensor.size)
            if [values[0], values[-1]] != [published.marker(sources[end]) for end in (0, -1)]:
                sys.exit(f"{name} does not hold its markers")
            count += 2
    return count


def main():
    ways = {compare: COMPARED, stage: STAGED, export: EXPORTED}
    measures = {model: measure for measure, models in ways.items() for model in models}
    models, parent = parse_arguments(__doc__, measures)
    print("| model | weights | build time | peak RSS | result |\n|---|---|---|---|---|")
    for model in models:
        with scratch_folder(parent) as scratch:
            checkpoint, bundle = scratch / "checkpoint", scratch / "bundle"
            run, result = measures[model](model, checkpoint, bundle)
            size = sum(path.stat().st_size for path in bundle.glob("*.weights")) / 1e9
            figures = f"{size:.1f} GB | {run.seconds:.0f} s | {run.peak_gb:.1f} GB"
            print(f"| {model} | {figures} | {result} |", flush=True)


if __name__ == "__main__":
    main()
