"""The EVA2-CLIP tower, which turns a square image into embeddings between two learned markers.

The image comes as horizontal bands, each one token high. A request always has every band, but a
probe can use only the first, since a whole image takes over 100 TFLOP.
"""

from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional

from mmexport.graphs.blocks import Block, Names, Step, TensorSpec
from mmexport.graphs.definition import ImageProcessorConfig
from mmexport.graphs.layers import Activation, GatedMLP, LayerNorm, Linear, Table, is_finite
from mmexport.graphs.towers.encoder import EncoderLayer, EncoderShape, encoder_steps, tower_outputs
from mmexport.runtime.bundle.preprocessing import MediaSpecs, Square

MERGE = 2  # patches along the side of a token

EMBED: Names = {"patch": "proj", "first.weight": "cls_embedding", "positions": "position_embedding"}
LAYER: Names = {
    "attention_norm": "input_layernorm",
    "qkv": "attention.query_key_value",
    "out": "attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
}
PROJECTOR: Names = {
    "merge": "conv",
    "projection": "linear_proj.linear_proj",
    "norm": "linear_proj.norm1",
    "mlp.gate_up": ("linear_proj.gate_proj", "linear_proj.dense_h_to_4h"),
    "mlp.down": "linear_proj.dense_4h_to_h",
    "opener.weight": "boi",
    "closer.weight": "eoi",
}


class BandEmbed(Block):
    def __init__(self, shape: EncoderShape, side: int, patch_size: int) -> None:
        """`side` is the image's side length in patches."""
        super().__init__()
        self.side, self.patch_size = side, patch_size
        self.patch = Linear(3 * patch_size**2, shape.width, bias=True)
        self.first = Table(1, shape.width)
        self.positions = Table(side**2 + 1, shape.width)
        band = (MERGE * patch_size, side * patch_size)
        self.inputs = {"pixels": TensorSpec(("items", 3, "bands", *band), "float32")}
        self.outputs = shape.layer_inputs

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        items, patch = pixels.shape[0], self.patch_size
        cut = pixels.to(self.patch.weight.dtype).reshape(items, 3, -1, patch, self.side, patch)
        patches = self.patch(cut.permute(0, 2, 4, 1, 3, 5).reshape(items, -1, 3 * patch**2))
        hidden = torch.cat([self.first.weight.expand(items, 1, -1), patches], dim=1)
        rows = torch.arange(hidden.shape[1], device=hidden.device)
        return (hidden + functional.embedding(rows, self.positions.weight),)


class PostNormLayer(EncoderLayer):
    """An encoder layer that normalises the outputs of attention and the MLP, not their inputs."""

    def forward(self, hidden: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        hidden = hidden + self.attention_norm(self.out(self.attend(*self.qkv.parts(hidden))))
        return (hidden + self.mlp_norm(self.mlp(hidden)),)


class GatedProjector(Block):
    def __init__(
        self, shape: EncoderShape, side: int, merged: int, inner: int, outputs: int, divisor: float
    ) -> None:
        super().__init__()
        self.side, self.divisor = side, divisor
        self.merge = Linear(shape.width * MERGE**2, merged, bias=True)
        self.projection = Linear(merged, outputs, bias=False)
        self.norm = LayerNorm(outputs, 1e-5)
        self.mlp = GatedMLP(outputs, inner, "silu", bias=False)
        self.opener, self.closer = Table(1, outputs), Table(1, outputs)
        self.inputs = {"hidden": shape.hidden}
        self.outputs = tower_outputs("tokens", outputs)
        self.example_sizes = {"patches": 3 * MERGE * side + 1}

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        items, _, width = hidden.shape
        # The source's strided convolution, as a matmul.
        grid = hidden[:, 1:].reshape(items, -1, MERGE, self.side // MERGE, MERGE, width)
        merged = self.merge(grid.permute(0, 1, 3, 5, 2, 4).reshape(items, -1, width * MERGE**2))
        tokens = self.mlp(functional.gelu(self.norm(self.projection(merged))))
        opener, closer = (end.weight.expand(items, 1, -1) for end in (self.opener, self.closer))
        rows = (torch.cat([opener, tokens, closer], dim=1).float() / self.divisor).to(hidden.dtype)
        return rows, is_finite(rows)


class VisionConfig(BaseModel):
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: PositiveInt
    image_size: PositiveInt
    patch_size: PositiveInt
    in_channels: Literal[3] = 3
    layer_norm_eps: PositiveFloat = 1e-6
    hidden_act: Activation = "gelu"
    scaling_factor: PositiveFloat = 1

    @model_validator(mode="after")
    def _check_size(self) -> Any:
        if self.image_size % (MERGE * self.patch_size):
            raise ValueError("image_size is not an even number of patches")
        return self

    def steps(self, root: str, merged: int, inner: int, outputs: int, divisor: float) -> list[Step]:
        """The tower's steps.

        The widths are `merged` after the 2 x 2 merge, `inner` in the projector, and `outputs` last.
        """
        shape = EncoderShape(
            layers=self.num_hidden_layers,
            width=self.hidden_size,
            inner=self.intermediate_size,
            heads=self.num_heads,
            epsilon=self.layer_norm_eps,
            activation=self.hidden_act,
            patches="patches",
        )
        side = self.image_size // self.patch_size
        projector = GatedProjector(shape, side, merged, inner, outputs, divisor)
        embed = BandEmbed(shape, side, self.patch_size)
        return [
            Step("embed", embed, EMBED, f"{root}.patch_embedding."),
            *encoder_steps(
                [PostNormLayer(shape)] * shape.layers, LAYER, f"{root}.transformer.layers"
            ),
            Step("head", projector, PROJECTOR, f"{root}."),
        ]

    def media(self, markers: tuple[str, str] | None = None) -> MediaSpecs:
        """The image preprocessing, which the authors' code fixes to CLIP's."""
        edge, pixels = MERGE * self.patch_size, ImageProcessorConfig().pixels
        side = self.image_size // edge
        image = Square(pixels=pixels, side=side, token_edge=edge, markers=markers)
        return MediaSpecs(image=image, max_images=1)
