"""Builds bf16 TensorRT-RTX engines at each family's published widths, with two layers."""

from benchmarks.commands import mmexport, parse_arguments, scratch_folder
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.memory_estimate import estimated_needs
from mmexport.runtime.enums import Lowering, Target
from tests.helpers import published

RTX = Target.TENSORRT_RTX
COLUMNS = ("model", "lowering", "component", "engine over weights", "fused", "activations, MB")


def rows_of(model, scratch):
    source = published.write(model, scratch / "checkpoint", layers=2)
    for lowering in Lowering:
        mmexport("build", source, "-o", scratch / "bundle", "--target", RTX, "--lowering", lowering)
        manifest = Bundle.open(scratch / "bundle").manifest
        for component in manifest.components:
            stages = component.targets[RTX]
            engines = [stage.engine for stage in stages]
            built = sum(manifest.file_sizes[engine.file] for engine in engines)
            ratio = built / manifest.file_sizes[component.weights]
            fused = {True: "yes", False: "no", None: "not stated"}[engines[0].fused_attention]
            sizes = {p: max(e.activation_bytes[p] for e in engines) for p in component.profiles}
            layers = [stage.layers for stage in stages]
            needs = estimated_needs(manifest, component, RTX, lowering, layers)
            sizes["estimated"] = needs["activations"]
            activations = ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in sizes.items())
            yield model, lowering, component.name, f"{ratio:.2f}x", fused, activations


def main():
    models, parent = parse_arguments(__doc__, published.MODELS)
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for model in models:
        with scratch_folder(parent) as scratch:
            for row in rows_of(model, scratch):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
