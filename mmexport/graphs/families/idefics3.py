"""SmolVLM: a plain Llama decoder behind a SigLIP tower that sees an image as tiles."""

from typing import Literal

from PIL.Image import Resampling
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from mmexport.graphs import llama
from mmexport.graphs.blocks import Names, Step
from mmexport.graphs.decoder import decoder_steps
from mmexport.graphs.definition import (
    IMAGE_PROCESSOR_FILE,
    CheckpointView,
    ImageProcessorConfig,
    Json,
    ModelDefinition,
    TextDefinition,
    parse,
)
from mmexport.graphs.layers import Activation
from mmexport.graphs.llama import PlainRope, read_rope
from mmexport.graphs.towers.encoder import EncoderLayer, EncoderShape, encoder_steps
from mmexport.graphs.towers.siglip import PixelShuffle, TileEmbed
from mmexport.runtime.bundle.preprocessing import MediaSpecs, Positions, Rotary, TileLayout, Tiles
from mmexport.runtime.errors import MMExportError

ID, NAME = "idefics3", "SmolVLM"
IN_TRANSFORMERS = True

TOWER = "model.vision_model"
TOWER_EMBED: Names = {"patch": "patch_embedding", "positions": "position_embedding"}
TOWER_LAYER: Names = {
    "attention_norm": "layer_norm1",
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
}
TOWER_HEAD: Names = {
    "norm": f"{TOWER}.post_layernorm",
    "projection": "model.connector.modality_projection.proj",
}

LAYOUT = TileLayout(
    tile="<fake_token_around_image><row_{row}_col_{column}>{rows}",
    row_end="\n",
    grid_end="\n",
    overview="<fake_token_around_image><global-img>{rows}<fake_token_around_image>",
)


class Config(BaseModel):
    text_config: dict[str, object]
    vision_config: dict[str, object]
    scale_factor: PositiveInt = 2
    image_token_id: int = 128257


class TextConfig(llama.LlamaConfig):
    model_type: Literal["llama"] = "llama"
    rope_interleaved: Literal[False] = False


class VisionConfig(BaseModel):
    num_hidden_layers: PositiveInt = 12
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 16
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    layer_norm_eps: PositiveFloat = 1e-6
    hidden_act: Activation = "gelu_pytorch_tanh"


class Edge(BaseModel):
    longest_edge: int = Field(gt=0, le=4096)


class ProcessorConfig(ImageProcessorConfig):
    image_processor_type: str = Field("Idefics3", pattern="^(Idefics3|SmolVLM)")
    resample: int = Field(Resampling.LANCZOS, ge=0, le=5)
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    do_image_splitting: bool = True
    size: Edge = Edge(longest_edge=1456)
    max_image_size: Edge = Edge(longest_edge=364)


def recognises(config: Json) -> bool:
    return config.get("model_type") == "idefics3"


def define(checkpoint: CheckpointView) -> ModelDefinition:
    config = parse(Config, checkpoint.config, "config.json")
    text = parse(TextConfig, config.text_config, "text_config in config.json")
    rope = read_rope(PlainRope, config.text_config, "text_config in config.json")
    vision = parse(VisionConfig, config.vision_config, "vision_config in config.json")
    processor = parse(ProcessorConfig, checkpoint.image_processor, IMAGE_PROCESSOR_FILE)
    tile, side = processor.max_image_size.longest_edge, vision.image_size // vision.patch_size
    if tile // vision.patch_size != side or side % config.scale_factor:
        raise MMExportError(
            f"the processor's {tile} px tiles do not fit a tower of {side} x {side} patches of "
            f"{vision.patch_size} px with scale_factor {config.scale_factor}"
        )
    encoder = EncoderShape(
        layers=vision.num_hidden_layers,
        width=vision.hidden_size,
        inner=vision.intermediate_size,
        heads=vision.num_attention_heads,
        epsilon=vision.layer_norm_eps,
        activation=vision.hidden_act,
        patches=side**2,
    )
    embed = TileEmbed(encoder, tile, vision.patch_size)
    layers = [EncoderLayer(encoder)] * encoder.layers
    head = PixelShuffle(encoder, side, config.scale_factor, text.hidden_size)
    image = Tiles(
        pixels=processor.pixels,
        longest_edge=processor.size.longest_edge,
        split=processor.do_image_splitting,
        tile_size=tile,
        tokens_per_tile=(side // config.scale_factor) ** 2,
        layout=LAYOUT,
    )
    names = llama.decoder_names(checkpoint, text, ("model.text_model",))
    rotary = Rotary.on_one_axis(rope.frequencies(text.shape.head_dim))
    return ModelDefinition(
        family=ID,
        tower=[
            Step("embed", embed, TOWER_EMBED, f"{TOWER}.embeddings."),
            *encoder_steps(layers, TOWER_LAYER, f"{TOWER}.encoder.layers"),
            Step("head", head, TOWER_HEAD),
        ],
        decoder=decoder_steps(text.shape, names),
        media=MediaSpecs(image=image),
        text=TextDefinition(placeholders={"image": config.image_token_id}),
        positions=Positions(rule="sequential", rotary=rotary),
        max_context=text.max_position_embeddings,
        unused_tensors=llama.unused_tensors(checkpoint),
    )
