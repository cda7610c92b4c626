"""The config and tensor names of the EVA2-CLIP tower, which GLM-4V and CogVLM2 share."""

from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from mmexport.graphs.blocks import Names, Step
from mmexport.graphs.families.image_processor import ImageProcessorConfig
from mmexport.graphs.layers import Activation
from mmexport.graphs.towers.encoder import EncoderShape, encoder_steps
from mmexport.graphs.towers.eva import MERGE, BandEmbed, GatedProjector, PostNormLayer
from mmexport.runtime.media.specs import MediaSpecs, Square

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
        """The widths are those after the 2 x 2 merge, inside the projector, and of the result."""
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
        """The preprocessing is CLIP's, fixed in the authors' code."""
        edge, pixels = MERGE * self.patch_size, ImageProcessorConfig().pixels
        side = self.image_size // edge
        image = Square(pixels=pixels, side=side, token_edge=edge, markers=markers)
        return MediaSpecs(image=image, max_images=1)
