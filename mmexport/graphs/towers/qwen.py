"""The ends of Qwen's tower: any number of patches in, with rotary angles; merged rows out."""

from torch import Tensor

from mmexport.graphs.blocks import Block, Signal
from mmexport.graphs.layers import MLP, LayerNorm, Linear, cos_and_sin, is_finite
from mmexport.graphs.towers.encoder import EncoderShape, tower_outputs


class PatchEmbed(Block):
    def __init__(self, shape: EncoderShape, values_per_patch: int) -> None:
        super().__init__()
        self.patch = Linear(values_per_patch, shape.width, bias=False)
        self.inputs = {
            "pixels": Signal(("items", "patches", values_per_patch), "float32"),
            "angles": Signal(shape.rotation.shape, "float32"),
        }
        self.outputs = shape.layer_inputs

    def forward(self, pixels: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
        dtype = self.patch.weight.dtype
        return self.patch(pixels.to(dtype)), *cos_and_sin(angles, dtype)


class PatchMerger(Block):
    def __init__(self, shape: EncoderShape, patches_per_token: int, outputs: int) -> None:
        super().__init__()
        self.merged_width = shape.width * patches_per_token
        self.norm = LayerNorm(shape.width, shape.epsilon)
        self.mlp = MLP(self.merged_width, self.merged_width, outputs, "gelu")
        self.inputs = {"hidden": shape.hidden}
        self.outputs = tower_outputs("tokens", outputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        rows = self.mlp(self.norm(hidden).reshape(hidden.shape[0], -1, self.merged_width))
        return rows, is_finite(rows)
