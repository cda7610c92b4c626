"""Qwen3.5, dense and with experts: Qwen3-VL's tower, and gated delta nets in most layers."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mmexport.graphs import llama
from mmexport.graphs.blocks import Names
from mmexport.graphs.decoder import DecoderShape, Layer
from mmexport.graphs.definition import CheckpointView, Json, ModelDefinition, parse
from mmexport.graphs.delta_net import DeltaLayer, DeltaShape
from mmexport.graphs.drafter import DrafterNames, with_drafter
from mmexport.graphs.families import qwen3_vl
from mmexport.graphs.families.qwen3_vl import TEXT_FILE
from mmexport.graphs.moe import ExpertShape, expert_names
from mmexport.graphs.qwen3 import Qwen3Config, expert_count
from mmexport.graphs.towers.qwen3 import VisionConfig

ID, NAME = "qwen3_5", "Qwen3.5"
IN_TRANSFORMERS = True

DELTA_LAYER: Names = {
    **llama.LAYER,
    "qkv": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    "gates": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    "conv": "linear_attn.conv1d",
    "log_rate": "linear_attn.A_log",
    "step_bias": "linear_attn.dt_bias",
    "value_norm": "linear_attn.norm",
    "out": "linear_attn.out_proj",
}
DRAFTER_PREFIXES = ("mtp.", "model.mtp.")
DRAFTER_INPUTS = {
    "token_norm": "pre_fc_norm_embedding",
    "state_norm": "pre_fc_norm_hidden",
    "projection": "fc",
}


class Config(qwen3_vl.Config):
    image_token_id: int = 248056
    video_token_id: int = 248057


class PartialRope(qwen3_vl.InterleavedRope):
    rope_theta: PositiveFloat = 10000
    partial_rotary_factor: float = Field(0.25, gt=0, le=1)
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (11, 11, 10)


class TextConfig(Qwen3Config):
    rope: PartialRope
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    vocab_size: PositiveInt = 248320
    hidden_act: Literal["silu"] = "silu"
    attn_output_gate: Literal[True] = True
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] = ()  # type: ignore[assignment]
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = Field(4, ge=2)

    @model_validator(mode="after")
    def _check_layers(self) -> Any:
        if len(self.layer_types) not in (0, self.num_hidden_layers):
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if "full_attention" not in map(self.attention_at, range(self.num_hidden_layers)):
            raise ValueError("no layer has full_attention")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        return self

    @property
    def shape(self) -> DecoderShape:
        shape = super().shape
        pairs = len(self.rope.frequencies(shape.head_dim))
        return replace(shape, rotary_pairs=pairs, norms_plus_one=True, gated_attention=True)

    def attention_at(self, index: int) -> str:
        if self.layer_types:
            return self.layer_types[index]
        return (
            "linear_attention" if (index + 1) % self.full_attention_interval else "full_attention"
        )

    def layer(
        self, shape: DecoderShape, attention: str, experts: ExpertShape | None
    ) -> tuple[Layer, Names]:
        if attention == "full_attention":
            return super().layer(shape, attention, experts)
        delta = DeltaShape(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )
        return DeltaLayer(shape, delta, experts), DELTA_LAYER


class MoeTextConfig(TextConfig):
    num_hidden_layers: PositiveInt = 40
    hidden_size: PositiveInt = 2048
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = expert_count(256)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def experts_at(self, index: int) -> ExpertShape:
        sizes = self.moe_intermediate_size, self.shared_expert_intermediate_size
        return ExpertShape(self.num_experts, self.num_experts_per_tok, *sizes)


def recognises(config: Json) -> bool:
    return config.get("model_type") in ("qwen3_5", "qwen3_5_moe")


def define(checkpoint: CheckpointView) -> ModelDefinition:
    config = parse(Config, checkpoint.config, "config.json")
    rope = llama.read_rope(PartialRope, config.text_config, TEXT_FILE)
    schema = TextConfig if checkpoint.config["model_type"] == ID else MoeTextConfig
    text = parse(schema, config.text_config | {"rope": rope}, TEXT_FILE)
    shallow = config.vision_config | {"deepstack_visual_indexes": ()}
    vision = parse(VisionConfig, shallow, "vision_config in config.json")
    model = qwen3_vl.assemble(ID, checkpoint, config, text, vision, rope)
    model = replace(
        model,
        text=replace(model.text, end_tokens=("<|im_end|>",)),  # the published configs lack it
        unused_tensors=llama.unused_tensors(checkpoint, *DRAFTER_PREFIXES),
    )
    stored = (each for each in DRAFTER_PREFIXES if f"{each}fc.weight" in checkpoint.tensor_names)
    if (root := next(stored, None)) is None:
        return model
    layer, names = text.layer(text.shape, "full_attention", experts := text.experts_at(0))
    if experts:
        names = {**names, **expert_names(checkpoint, f"{root}layers.0", text.hidden_size, experts)}
    combine = {module: root + name for module, name in DRAFTER_INPUTS.items()}
    own = DrafterNames(combine, f"{root}layers.0.", names, f"{root}norm")
    return with_drafter(model, checkpoint, layer, own)
