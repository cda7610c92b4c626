"""Builds bf16 TensorRT-RTX engines at each family's published widths, with two layers."""

import tempfile
from pathlib import Path

from benchmarks.commands import mmexport, parse_arguments
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Target
from tests import published


def rows_of(model, scratch):
    checkpoint = published.write(model, scratch / "checkpoint", layers=2)
    mmexport("build", checkpoint, "-o", scratch / "bundle", "--target", Target.TENSORRT_RTX)
    bundle = Bundle.open(scratch / "bundle")
    for component, stage in bundle.manifest.stages:
        engine = stage.targets[Target.TENSORRT_RTX].engine
        weights, built = (bundle.file(f).stat().st_size for f in (component.weights, engine.file))
        activations = (
            f"{name} {size / 1e6:,.1f}" for name, size in engine.activation_bytes.items()
        )
        fused = "yes" if engine.fused_attention else "no"
        yield model, stage.name, f"{built / weights:.2f}x", fused, ", ".join(activations)


def main():
    models, parent = parse_arguments(__doc__, published.MODELS)
    print("| model | component | engine over weights | fused attention | activations, MB |")
    print("|---|---|---|---|---|")
    for model in models:
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            for row in rows_of(model, Path(scratch)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
