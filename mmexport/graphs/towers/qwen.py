"""Qwen's towers: any number of patches in, with rotary angles; merged rows out."""

from torch import Tensor
from torch.nn import functional

from mmexport.graphs import ops
from mmexport.graphs.blocks import Block, Signal
from mmexport.graphs.layers import MLP, Linear, cos_and_sin, is_finite
from mmexport.graphs.towers.encoder import EncoderLayer, EncoderShape, tower_outputs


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


class WindowedLayer(EncoderLayer):
    """Gathers equal, padded windows: a mask over all the patches would be quadratic."""

    def __init__(self, shape: EncoderShape, window_patches: int) -> None:
        super().__init__(shape)
        self.inputs = shape.layer_inputs | {
            "window_patches": Signal(("windows", window_patches), "int32"),
            "window_mask": Signal(("windows", window_patches), "bool"),
            "patch_slots": Signal(("patches",), "int32"),
        }

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> Tensor:
        members, mask, slots = others
        items, size, width = query.shape[0], members.shape[1], self.shape.width
        query, key, value = (
            x.index_select(1, members.flatten()).reshape(-1, size, width)
            for x in (query, key, value)
        )
        masks = mask.expand(items, -1, -1).reshape(-1, size)
        attended = ops.attention(query, key, value, self.shape.heads, masks)
        return attended.reshape(items, -1, width).index_select(1, slots)


class PatchMerger(Block):
    def __init__(self, shape: EncoderShape, patches_per_token: int, outputs: int) -> None:
        super().__init__()
        self.merged_width = shape.width * patches_per_token
        self.norm = shape.norm()
        self.mlp = MLP(self.merged_width, self.merged_width, outputs, "gelu")
        self.inputs = {"hidden": shape.hidden}
        self.outputs = tower_outputs("tokens", outputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        rows = self.mlp(self.norm(hidden).reshape(hidden.shape[0], -1, self.merged_width))
        return rows, is_finite(rows)


class UnitProjector(Block):
    """Follows a merger, and gives rows of length one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mlp = MLP(inputs, outputs, outputs, "gelu")
        self.inputs = {"media_rows": Signal(("items", "tokens", inputs))}
        self.outputs = tower_outputs("tokens", outputs)

    def forward(self, media_rows: Tensor) -> tuple[Tensor, ...]:
        projected = self.mlp(media_rows)
        rows = functional.normalize(projected.float(), dim=-1).to(projected.dtype)
        return rows, is_finite(rows)
