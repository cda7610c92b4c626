"""A quantised bundle's weights, written back as a checkpoint that the references can run.

Rounding moves a random model's results by tenths, which would hide a broken kernel. A reference
that has the same weights differs only by its arithmetic.
"""

import shutil
from functools import partial

import numpy as np
import torch

from mmexport.export.checkpoint.files import model_folder
from mmexport.export.portable.source_model import read_source
from mmexport.graphs.blocks import weights_of
from mmexport.runtime.bundle.manifest import Source
from tests.helpers import source_model
from tests.helpers.imported import rounded_by_compressed_tensors
from tests.helpers.running import graph_of
from tests.helpers.support import merge_shards

# A matrix's distance from the source's, over its size. Plain rounding of Gaussian weights gives
# 0.7%, 2.7%, 10% and 10%. GPTQ moves weights up to three times as far, for a nearer result.
MOST_WEIGHT_ERRORS = {"INT8": 0.03, "FLOAT8E4M3FN": 0.05, "INT4": 0.2, "FLOAT4E2M1": 0.2}


def _parts(built):
    """Each quantised weight, with its type and its stored arrays."""
    model = read_source(Source(model=built.manifest.source.model))
    for component in built.manifest.components:
        stored = graph_of(built, component).initializers
        for weight in set(weights_of(model.definition.components[component.name])):
            arrays = {
                name.removeprefix(weight.name): value.const_value.numpy().astype(np.float32)
                for name, value in stored.items()
                if name.partition("/")[0] == weight.name
            }
            if "/scales" in arrays:
                yield weight, stored[weight.name].dtype.name, arrays


def _sources(weight, arrays):
    """The checkpoint's tensors that a stored weight stands for, each [outputs, inputs]."""
    values, scales = arrays[""], arrays["/scales"] * arrays.get("/global_scale", 1)
    if weight.layout == "joined" and values.ndim == 2:  # a table has a scale for each row
        rows = values * scales[:, None]
    else:
        scales = np.atleast_2d(scales)
        matrix = values * scales.repeat(values.shape[-2] // scales.shape[-2], axis=-2)
        inputs = weight.shape[-1] if weight.convert else weight.shapes[0][1]
        rows = (matrix.swapaxes(-1, -2) * arrays.get("/factors", 1))[..., :inputs]
    if weight.convert:  # stacked experts
        is_paired = "gate_up" in weight.name
        return [np.concatenate([rows[:, 0::2], rows[:, 1::2]], axis=1) if is_paired else rows]
    if weight.layout == "paired":
        return [each for expert in rows for each in (expert[0::2], expert[1::2])]
    ends = np.cumsum([shape[0] for shape in weight.shapes])
    return np.split(rows.reshape(ends[-1], -1), ends[:-1])


def write_restored(built, folder):
    def restore(tensors):
        for weight, kind, arrays in _parts(built):
            for name, values in zip(weight.sources, _sources(weight, arrays), strict=True):
                old = tensors[name].float()
                new = torch.tensor(np.ascontiguousarray(values)).reshape(old.shape)
                assert (new - old).norm() < MOST_WEIGHT_ERRORS[kind] * old.norm(), name
                tensors[name] = new

    shutil.copytree(built.manifest.source.model, folder)
    merge_shards(model_folder(folder), restore)
    return folder


def _rounded(kind, arrays, _, inputs):
    factors, scale = torch.tensor(arrays.get("/factors", 1)), float(arrays["/input_scale"])
    x = inputs[0] * factors
    if kind == "FLOAT4E2M1":
        return rounded_by_compressed_tensors(x, "NVFP4", torch.tensor(scale))
    if kind == "INT8":
        scale = scale * x.abs().amax(dim=-1, keepdim=True)
        return (x / scale).round().clamp(-128, 127) * scale / factors
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale / factors


def round_inputs(built, folder):
    """Makes transformers round the inputs that the bundle has a scale for."""
    modules = {
        name.replace("language_model.", "").replace("model.visual", "visual") + ".weight": module
        for name, module in source_model.model_of(folder).named_modules()
    }
    for weight, kind, arrays in _parts(built):
        for name in weight.sources if "/input_scale" in arrays else ():
            modules[name].register_forward_pre_hook(partial(_rounded, kind, arrays))
