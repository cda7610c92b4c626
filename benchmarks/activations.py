"""How the TensorRT-RTX builder's activations grow with the tokens, at each family's widths."""

import math

import onnx_ir as ir

from benchmarks.commands import mmexport, parse_arguments, scratch_folder
from mmexport.export.engines.builder import EngineJob
from mmexport.export.finalize import lower_stages
from mmexport.export.plan.stages import StagePlan
from mmexport.runtime.bundle.components import Range
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from tests.helpers import published

RTX = Target.TENSORRT_RTX
SHRUNK = ("items", "patches", "tokens", "windows", "sequence", "context", "window")


def quartered(profile, image):
    most = {a: math.ceil(each.max / 4) if a in SHRUNK else each.max for a, each in profile.items()}
    if "patches" in profile and "bands" not in profile:
        most["patches"] = most["tokens"] * profile["patches"].min
    if "bands" in profile:
        most |= {"bands": image.side // 4, **image.axes_of(image.side // 4)}
    return {
        axis: Range(min=min(each.min, most[axis]), opt=min(each.opt, most[axis]), max=most[axis])
        for axis, each in profile.items()
    }


def cell_of(bundle, component):
    """Of its first profile: the tower's, or prefill."""
    name, image = next(iter(component.profiles)), bundle.manifest.media.image
    smaller = {each: quartered(profile, image) for each, profile in component.profiles.items()}
    engines = []
    for each in (component.model_copy(update={"profiles": smaller}), component):
        (stage,) = lower_stages(bundle, each, RTX, StagePlan.from_stages(component, RTX))
        engines.append(EngineJob(bundle, RTX, each, stage).build())
    nodes = ir.load(bundle.folder / stage.graph).graph
    matmuls = sum(n.op_type == "MatMul" and n.name.startswith("layers.0/") for n in nodes)
    small, large = (engine.activation_bytes[name] / 1e6 for engine in engines)
    fused = "fused" if all(engine.fused_attention for engine in engines) else "NOT fused"
    return f"{small:,.0f} to {large:,.0f} MB ({large / small:.1f}x); {matmuls}; {fused}"


def main():
    models, parent = parse_arguments(__doc__, published.MODELS)
    print("four times the tokens; matmuls in a layer; attention\n")
    print("| model | tower | prefill |\n|---|---|---|")
    for model in models:
        with scratch_folder(parent) as scratch:
            source = published.write(model, scratch / "checkpoint", layers=2)
            mmexport("build", source, "-o", scratch / "bundle", "--target", RTX, "--no-engines")
            bundle = Bundle.open(scratch / "bundle")
            cells = [cell_of(bundle, each) for each in bundle.manifest.components[:2]]
            print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
