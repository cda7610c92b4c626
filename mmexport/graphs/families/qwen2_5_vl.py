"""Qwen2.5-VL: Qwen2-VL with a windowed tower, and video positions proportional to elapsed time."""

from mmexport.graphs.definition import CheckpointView, Json, ModelDefinition, parse
from mmexport.graphs.families import qwen2_vl
from mmexport.graphs.towers.qwen import WindowedVisionConfig

ID, NAME = "qwen2_5_vl", "Qwen2.5-VL"
IN_TRANSFORMERS = True


def recognises(config: Json) -> bool:
    return config.get("model_type") == "qwen2_5_vl"


def define(checkpoint: CheckpointView) -> ModelDefinition:
    config = parse(qwen2_vl.Config, checkpoint.config, "config.json")
    vision = parse(WindowedVisionConfig, config.vision_config, "vision_config in config.json")
    timed = {"positions_per_second": vision.tokens_per_second}
    video = qwen2_vl.video_spec(checkpoint, vision).model_copy(update=timed)
    return qwen2_vl.assemble(ID, checkpoint, config, vision, video)
