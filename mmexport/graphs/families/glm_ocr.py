"""GLM-OCR: a tower like Qwen2.5-VL's without windows, and a decoder with four norms a layer."""

from dataclasses import replace

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from mmexport.graphs import llama
from mmexport.graphs.blocks import Block, Names, Step
from mmexport.graphs.decoder import Layer, decoder_steps
from mmexport.graphs.definition import (
    THINK_TAGS,
    CheckpointView,
    Json,
    ModelDefinition,
    TextDefinition,
    either,
    parse,
)
from mmexport.graphs.drafter import DrafterNames, with_drafter
from mmexport.graphs.families.qwen2_vl import (
    DECODER_ROOTS,
    TOWER_ROOTS,
    SectionedRope,
    sectioned_rotary,
)
from mmexport.graphs.layers import Activation, GatedMLP, LayerNorm, Linear, is_finite
from mmexport.graphs.towers import qwen
from mmexport.graphs.towers.encoder import EncoderLayer, EncoderShape, encoder_steps, tower_outputs
from mmexport.runtime.bundle.preprocessing import MediaSpecs, Positions

ID, NAME = "glm_ocr", "GLM-OCR"
IN_TRANSFORMERS = True

TOWER_LAYER: Names = {
    **qwen.LAYER,
    **qwen.GATED_MLP,
    "query_norm": "attn.q_norm",
    "key_norm": "attn.k_norm",
}
MERGER: Names = {
    "norm": "post_layernorm",
    "downsample": "downsample",
    "projection": "merger.proj",
    "projection_norm": "merger.post_projection_norm",
    "mlp.gate_up": ("merger.gate_proj", "merger.up_proj"),
    "mlp.down": "merger.down_proj",
}
LAYER: Names = {
    **llama.LAYER,
    "mlp.gate_up": "mlp.gate_up_proj",
    "after_attention": "post_self_attn_layernorm",
    "after_mlp": "post_mlp_layernorm",
}
DRAFTER_INPUTS = {"token_norm": "enorm", "state_norm": "hnorm", "projection": "eh_proj"}


class Merger(Block):
    def __init__(self, shape: EncoderShape, patches_per_token: int, outputs: int) -> None:
        super().__init__()
        self.patches_per_token, self.norm = patches_per_token, shape.norm()
        self.downsample = Linear(shape.width * patches_per_token, outputs, bias=True)
        self.projection = Linear(outputs, outputs, bias=False)
        self.projection_norm = LayerNorm(outputs, 1e-5)
        self.mlp = GatedMLP(outputs, 3 * outputs, shape.activation, bias=False)
        self.inputs = {"hidden": shape.hidden}
        self.outputs = tower_outputs("tokens", outputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, ...]:
        items, _, width = hidden.shape
        # The source's convolution, as a matmul: its weight has the channels before the patches.
        squares = self.norm(hidden).reshape(items, -1, self.patches_per_token, width)
        merged = self.projection(self.downsample(squares.mT.flatten(2)))
        rows = self.mlp(functional.gelu(self.projection_norm(merged)))
        return rows, is_finite(rows)


class Config(BaseModel):
    text_config: dict[str, object]
    vision_config: dict[str, object]
    image_token_id: int = 59280


class TextConfig(llama.LlamaConfig):
    num_hidden_layers: PositiveInt = 16
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt = 8
    vocab_size: PositiveInt = 59392
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    num_nextn_predict_layers: int = 1  # draft layers, numbered on from the last layer


class Rope(SectionedRope):
    rope_theta: PositiveFloat = 10000
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    mrope_section: tuple[PositiveInt, PositiveInt, PositiveInt] = (8, 12, 12)


class VisionConfig(qwen.VisionConfig):
    depth: PositiveInt = either(24, "num_hidden_layers", "depth")
    embed_dim: PositiveInt = Field(1024, validation_alias="hidden_size")
    intermediate_size: PositiveInt = 4096
    hidden_act: Activation = "silu"
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True

    def steps(self, root: str, outputs: int) -> list[Step]:
        shape = replace(
            self.encoder(self.intermediate_size, llama_style=True),
            epsilon=self.rms_norm_eps,
            qk_norm="each head",
            qkv_bias=self.attention_bias,
            other_biases=self.attention_bias,
        )
        embed = qwen.PatchEmbed(shape, self.values_per_patch, bias=True)
        return [
            Step("embed", embed, {"patch": f"{root}.patch_embed.proj"}),
            *encoder_steps([EncoderLayer(shape)] * self.depth, TOWER_LAYER, f"{root}.blocks"),
            Step("head", Merger(shape, self.spatial_merge_size**2, outputs), MERGER, f"{root}."),
        ]


class ProcessorConfig(qwen.ProcessorConfig):
    """Its areas count each of the frames that an image is repeated as."""

    image_processor_type: str = Field("Glm46V", pattern="^Glm4")
    min_pixels: PositiveInt = qwen.size_field(112 * 112, "shortest_edge")
    max_pixels: PositiveInt = qwen.size_field(28 * 28 * 15000, "longest_edge")


def recognises(config: Json) -> bool:
    return config.get("model_type") == "glm_ocr"


def define(checkpoint: CheckpointView) -> ModelDefinition:
    config = parse(Config, checkpoint.config, "config.json")
    text = parse(TextConfig, config.text_config, "text_config in config.json")
    rope = llama.read_rope(Rope, config.text_config, "text_config in config.json")
    vision = parse(VisionConfig, config.vision_config, "vision_config in config.json")
    rotary = sectioned_rotary(rope, text.shape.head_dim)
    shape = replace(
        text.shape,
        rotary_pairs=len(rotary.axes),
        interleaved=True,
        output_norms=True,
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
    )
    names = replace(llama.decoder_names(checkpoint, text, DECODER_ROOTS), layer=LAYER)
    drafts = (f"{names.layers}.{shape.layers + n}." for n in range(text.num_nextn_predict_layers))
    image = vision.patches(checkpoint.image_processor, ProcessorConfig)
    areas = image.model_dump(include={"min_pixels", "max_pixels"})
    of_frame = {name: max(area // image.frames_per_patch, 1) for name, area in areas.items()}
    tower = llama.stored_root(checkpoint, TOWER_ROOTS, "patch_embed.proj")
    model = ModelDefinition(
        family=ID,
        tower=vision.steps(tower, text.hidden_size),
        decoder=decoder_steps(shape, names),
        media=MediaSpecs(image=image.model_copy(update={"enlarges_thin": True, **of_frame})),
        text=TextDefinition(placeholders={"image": config.image_token_id}, reasoning=THINK_TAGS),
        positions=Positions(rule="grid", rotary=rotary),
        max_context=text.max_position_embeddings,
        unused_tensors=llama.unused_tensors(checkpoint, *drafts),
        same_modules=(TOWER_ROOTS, DECODER_ROOTS, llama.HEADS),
    )
    root = f"{names.layers}.{shape.layers}."
    combine = {module: root + name for module, name in DRAFTER_INPUTS.items()}
    others = (root + name for name in ("shared_head.norm", "embed_tokens", "shared_head.head"))
    return with_drafter(
        model, checkpoint, Layer(shape), DrafterNames(combine, root, LAYER, *others)
    )
