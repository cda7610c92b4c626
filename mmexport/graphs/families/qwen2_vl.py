"""Qwen2-VL: Llama with Q/K/V biases and three position axes, behind a native-resolution tower."""

from dataclasses import replace
from typing import Literal

from PIL.Image import Resampling
from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveFloat, PositiveInt

from mmexport.graphs.blocks import Names, Step
from mmexport.graphs.decoder import decoder_steps
from mmexport.graphs.families import image_processor, llama
from mmexport.graphs.families.definition import (
    CheckpointView,
    ModelDefinition,
    parse,
    rotary_frequencies,
)
from mmexport.graphs.layers import Activation
from mmexport.graphs.towers.encoder import EncoderShape, encoder_steps
from mmexport.graphs.towers.qwen import PatchEmbed, PatchMerger
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Patches, Positions, Rotary

TOWER_LAYER: Names = {
    "attention_norm": "norm1",
    "qkv": "attn.qkv",
    "out": "attn.proj",
    "mlp_norm": "norm2",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
}
MERGER: Names = {"norm": "ln_q", "mlp.up": "mlp.0", "mlp.down": "mlp.2"}

GROUNDING_TOKENS = tuple(
    f"<|{kind}_{end}|>" for kind in ("object_ref", "box", "quad") for end in ("start", "end")
)


class Config(BaseModel):
    text_config: dict[str, object] | None = None  # older saves keep its keys at the top level
    vision_config: dict[str, object]
    image_token_id: int = 151655


class TextConfig(llama.LlamaConfig):
    num_hidden_layers: PositiveInt = 80
    hidden_size: PositiveInt = 8192
    intermediate_size: PositiveInt = 29568
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt = 8
    vocab_size: PositiveInt = 152064
    max_position_embeddings: PositiveInt = 32768
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6


class VisionConfig(BaseModel):
    depth: PositiveInt = 32
    embed_dim: PositiveInt = 1280
    mlp_ratio: PositiveFloat = 4
    num_heads: PositiveInt = 16
    in_channels: Literal[3] = 3
    patch_size: PositiveInt = 14
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2
    hidden_act: Activation = "quick_gelu"
    rope_theta: PositiveFloat = Field(
        10000, validation_alias=AliasPath("rope_parameters", "rope_theta")
    )


def _area(name: str, size_key: str) -> AliasChoices:
    return AliasChoices(name, AliasPath("size", size_key), AliasPath("size", name))


class ProcessorConfig(image_processor.ImageProcessorConfig):
    resample: int = Field(Resampling.BICUBIC, ge=0, le=5)
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    min_pixels: PositiveInt = Field(3136, validation_alias=_area("min_pixels", "shortest_edge"))
    max_pixels: PositiveInt = Field(1003520, validation_alias=_area("max_pixels", "longest_edge"))


def define(checkpoint: CheckpointView) -> ModelDefinition:
    config = parse(Config, checkpoint.config, "config.json")
    text = parse(TextConfig, config.text_config or checkpoint.config, "config.json")
    vision = parse(VisionConfig, config.vision_config, "vision_config in config.json")
    processor = parse(ProcessorConfig, checkpoint.image_processor, image_processor.FILE)
    nested = any(name.startswith("model.language_model.") for name in checkpoint.tensor_names)
    tower, decoder = ("model.visual", "model.language_model") if nested else ("visual", "model")
    shape = replace(text.shape, qkv_bias=True, out_bias=False, mlp_bias=False)
    return ModelDefinition(
        family="qwen2_vl",
        tower=_tower_steps(vision, tower, text.hidden_size),
        decoder=decoder_steps(shape, llama.decoder_names(checkpoint, text, decoder)),
        image=Patches(
            pixels=processor.pixels,
            min_pixels=processor.min_pixels,
            max_pixels=processor.max_pixels,
            patch_size=vision.patch_size,
            merge_size=vision.spatial_merge_size,
            frames_per_patch=vision.temporal_patch_size,
            rotary=_tower_rotary(vision),
        ),
        image_token_id=config.image_token_id,
        positions=Positions(rule="grid", rotary=_decoder_rotary(text)),
        max_context=text.max_position_embeddings,
        unused_tensors=llama.unused_tensors(checkpoint),
        visible_tokens=GROUNDING_TOKENS,
    )


def _tower_steps(vision: VisionConfig, root: str, outputs: int) -> list[Step]:
    encoder = EncoderShape(
        layers=vision.depth,
        width=vision.embed_dim,
        inner=int(vision.embed_dim * vision.mlp_ratio),
        heads=vision.num_heads,
        epsilon=1e-6,
        activation=vision.hidden_act,
        patches="patches",
        rotary=True,
    )
    embed = PatchEmbed(encoder, 3 * vision.temporal_patch_size * vision.patch_size**2)
    merger = PatchMerger(encoder, vision.spatial_merge_size**2, outputs)
    return [
        Step("embed", embed, {"patch": f"{root}.patch_embed.proj"}),
        *encoder_steps(encoder, TOWER_LAYER, f"{root}.blocks"),
        Step("head", merger, MERGER, f"{root}.merger."),
    ]


def _tower_rotary(vision: VisionConfig) -> Rotary:
    """Half of a head's pairs follow a patch's row, and half its column."""
    half = rotary_frequencies(vision.rope_theta, vision.embed_dim // vision.num_heads // 2)
    return Rotary(frequencies=half * 2, axes=(0,) * len(half) + (1,) * len(half))


def _decoder_rotary(text: TextConfig) -> Rotary:
    sections = text.rope.mrope_section
    if sum(sections) != len(text.frequencies):
        raise MMExportError(
            f"config.json is not supported: mrope_section {list(sections)} does not add up to "
            f"the {len(text.frequencies)} rotary pairs of a head"
        )
    axes = tuple(axis for axis, pairs in enumerate(sections) for _ in range(pairs))
    return Rotary(frequencies=text.frequencies, axes=axes)
