"""Tarsier2: Qwen2-VL inside a LLaVA config. Each video frame fills a whole temporal patch."""

from collections.abc import Mapping

from mmexport.graphs.definition import CheckpointView, Json, ModelDefinition, given, parse
from mmexport.graphs.families import qwen2_vl
from mmexport.graphs.towers.qwen import VisionConfig
from mmexport.runtime.bundle.preprocessing import FirstShrink, VideoSpec

ID, NAME = "tarsier2", "Tarsier2"
IN_TRANSFORMERS = False


def recognises(config: Json) -> bool:
    """Match on the decoder too, since the first Tarsier is also `llava` with another decoder."""
    text = config.get("text_config")
    inner = text.get("model_type") if isinstance(text, Mapping) else None
    return config.get("model_type") == "llava" and inner in ("qwen2_vl", "qwen2_vl_text")


def define(checkpoint: CheckpointView) -> ModelDefinition:
    outer = checkpoint.config["text_config"]
    text = outer.get("text_config") or outer  # a re-saved checkpoint nests it twice
    tied = any(part.get("tie_word_embeddings") for part in (outer, checkpoint.config))
    fields = {**text, **given(outer), **given(checkpoint.config)}
    fields |= {"text_config": text, "tie_word_embeddings": tied}
    config = parse(qwen2_vl.Config, fields, "config.json")
    vision = parse(VisionConfig, config.vision_config, "vision_config in config.json")
    # These are the defaults of the authors' inference code; no checkpoint file holds them.
    video = VideoSpec(
        frames=vision.patches(checkpoint.image_processor),
        spacing="ends",
        fps=None,
        usual_frames=16,
        min_frames=1,
        max_frames=256,
        repeats=2,
        first_shrink=FirstShrink(frame_pixels=1280 * 720 // 2, video_pixels=128 * 384 * 384),
    )
    return qwen2_vl.assemble(ID, checkpoint, config, vision, video)
