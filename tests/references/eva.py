"""The EVA2-CLIP tower and projector of GLM-4V and CogVLM2."""

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from tests.references.layers import attend, linear, split_heads, swiglu
from tests.references.writing import CLIP_MEAN, CLIP_STD, layer_shapes

TINY = {"num_hidden_layers": 3, "hidden_size": 64, "num_heads": 4, "intermediate_size": 80}
PUBLISHED = {
    "num_hidden_layers": 63,
    "hidden_size": 1792,
    "num_heads": 16,
    "intermediate_size": 15360,
}


def vision_config(sizes, image_size):
    return sizes | {
        "image_size": image_size,
        "patch_size": 14,
        "num_positions": (image_size // 14) ** 2 + 1,
        "in_channels": 3,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
        "dropout_prob": 0.0,
    }


def tensor_shapes(prefix, vision, conv_width, out_width, projector_width):
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    shapes = {
        **layer_shapes(
            "patch_embedding.proj", width, vision["in_channels"], patch, patch, bias=True
        ),
        "patch_embedding.cls_embedding": (1, width),
        **layer_shapes("patch_embedding.position_embedding", vision["num_positions"], width),
        **layer_shapes("conv", conv_width, width, 2, 2, bias=True),
        **layer_shapes("linear_proj.linear_proj", out_width, conv_width),
        **layer_shapes("linear_proj.norm1", out_width, bias=True),
        **layer_shapes("linear_proj.gate_proj", projector_width, out_width),
        **layer_shapes("linear_proj.dense_h_to_4h", projector_width, out_width),
        **layer_shapes("linear_proj.dense_4h_to_h", out_width, projector_width),
        "boi": (1, 1, out_width),
        "eoi": (1, 1, out_width),
    }
    block = {
        "attention.query_key_value": (3 * width, width),
        "attention.dense": (width, width),
        "input_layernorm": (width,),
        "mlp.fc1": (inner, width),
        "mlp.fc2": (width, inner),
        "post_attention_layernorm": (width,),
    }
    for index in range(vision["num_hidden_layers"]):
        for name, shape in block.items():
            shapes |= layer_shapes(f"transformer.layers.{index}.{name}", *shape, bias=True)
    return {prefix + name: shape for name, shape in shapes.items()}


def image_rows(weights, vision, image):
    """The decoder's rows for one image, boi and eoi included."""

    def norm(x, name, eps=vision["layer_norm_eps"]):
        scale, shift = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(x, scale.shape, scale, shift, eps)

    def patchwise(grid, name):
        """[height, width, channels] to one row per patch."""
        kernel, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        out = functional.conv2d(grid.permute(2, 0, 1), kernel, bias, stride=kernel.shape[-1])
        return out.flatten(1).T

    side, heads = vision["image_size"], vision["num_heads"]
    resized = image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.array(resized)) / 255
    pixels = (pixels - torch.tensor(CLIP_MEAN)) / torch.tensor(CLIP_STD)
    patches = patchwise(pixels, "patch_embedding.proj")
    x = torch.cat([weights["patch_embedding.cls_embedding"], patches])
    x = x + weights["patch_embedding.position_embedding.weight"]
    for index in range(vision["num_hidden_layers"]):
        layer = f"transformer.layers.{index}"
        # Despite their names, both norms come after their branch.
        fused = linear(x, weights, f"{layer}.attention.query_key_value")
        mixed = attend(*split_heads(fused, heads, heads), causal=False)
        x = x + norm(linear(mixed, weights, f"{layer}.attention.dense"), f"{layer}.input_layernorm")
        inner = functional.gelu(linear(x, weights, f"{layer}.mlp.fc1"))
        x = x + norm(
            linear(inner, weights, f"{layer}.mlp.fc2"), f"{layer}.post_attention_layernorm"
        )
    x = patchwise(x[1:].unflatten(0, (side // vision["patch_size"], -1)), "conv")
    x = norm(linear(x, weights, "linear_proj.linear_proj"), "linear_proj.norm1", eps=1e-5)
    parts = ("gate_proj", "dense_h_to_4h", "dense_4h_to_h")
    x = swiglu(functional.gelu(x), weights, "linear_proj", parts)
    return torch.cat([weights["boi"][0], x, weights["eoi"][0]]) / vision.get("scaling_factor", 1)
