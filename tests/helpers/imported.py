"""The checkpoints of `quantizers.py`, their bundles, and transformers' answers from them."""

import subprocess
import sys
from functools import partial
from statistics import median

from safetensors.torch import load_file

from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision
from tests import ROOT
from tests.helpers import families, quantizers, source_model
from tests.helpers.kept import Kept
from tests.helpers.running import distance_from
from tests.helpers.support import ask, required


def written_by_tools(kept):
    """A folder with `NAME/checkpoint` and `NAME/restored` for each of `quantizers.WRITERS`."""
    required(quantizers.ORIGINALS, "make test installs AutoAWQ and AutoGPTQ")

    def write(folder):
        subprocess.run([sys.executable, "-m", quantizers.__name__, folder], cwd=ROOT, check=True)

    return Kept(kept, "checkpoints")("quantised", write)


def built_from(source, folder, targets, precision=None, engines=True, loras=(), **wanted):
    options = BuildOptions(
        targets,
        precision and Precision(precision),
        LimitOptions(700, max_batch=3),
        engines,
        quantization=QuantizationOptions(**wanted),
    )
    return build(Source(model=str(source)).with_loras(loras), folder, options, print)[0]


def bundle_of(kept, once, name, targets, precision, engines=True):
    source, key = written_by_tools(kept) / name / "checkpoint", [name, precision, *targets]
    make = partial(built_from, source, targets=targets, precision=precision, engines=engines)
    return Bundle.open(once(" ".join(["imported", *key]), make))


def answer_of(folder, family="qwen2_vl"):
    messages = families.conversations(family)[1]
    return messages, families.expected(family, lambda _: folder, messages, 6)


def usual_distance(model, folder):
    """The median over short prompts: now and then, an input near a step rounds the other way."""
    prompts = [ask(text) for text in ("a", "Say.", "What?", "1 < 2", "Describe")]
    answers = [families.expected("qwen2_vl", lambda _: folder, each, 3) for each in prompts]
    return median(map(partial(distance_from, model), prompts, answers))


def rounded_by_compressed_tensors(x, preset, scale):
    """`scale` multiplies, as ModelOpt's and ours do."""
    from compressed_tensors import quantization

    settings = quantization.preset_name_to_scheme(preset, []).input_activations
    if preset == "FP8":
        return quantization.fake_quantize(x, scale, None, settings)
    global_scale = 1 / scale.reshape(1)
    scales, zeros = quantization.utils.compute_dynamic_scales_and_zp(
        x, settings, None, global_scale
    )
    return quantization.fake_quantize(x, scales, zeros, settings, global_scale=global_scale)


def round_inputs(folder, preset, scales):
    """Makes transformers round the inputs of the modules that `scales` names."""
    assert scales
    for name, module in source_model.model_of(folder).named_modules():
        if (scale := scales.get(name.replace("language_model.", ""))) is not None:
            module.register_forward_pre_hook(
                lambda _, inputs, scale=scale: rounded_by_compressed_tensors(*inputs, preset, scale)
            )


def input_scales(checkpoint):
    tensors, suffix = load_file(checkpoint / "model.safetensors"), ".input_scale"
    return {
        n.removesuffix(suffix): each.float() for n, each in tensors.items() if n.endswith(suffix)
    }
