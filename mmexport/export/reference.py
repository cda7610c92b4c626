"""The source model as transformers runs it: the independent side of `verify` and `bench`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.generation.streamers import BaseStreamer
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from mmexport.export.hub import locate
from mmexport.graphs.torch_backend import torch_dtype
from mmexport.runtime.backends.memory import Array
from mmexport.runtime.choices import Precision
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import ImageSpec, Manifest, Source, Tiles
from mmexport.runtime.messages import Turn


@dataclass(frozen=True)
class Trace:
    """What transformers computed at each stage, decoding greedily."""

    pixels: Array | None
    prompt_ids: Array
    media_rows: Array
    logits: Array  # [new tokens, vocabulary]
    token_ids: list[int]


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Reference:
    def __init__(
        self,
        source: Source,
        manifest: Manifest,
        precision: Precision = Precision.FP32,
        on_gpu: bool = False,
    ) -> None:
        folder, _ = locate(source)
        if on_gpu and not torch.cuda.is_available():
            raise MMExportError(
                "the bundle runs on the GPU and this torch cannot: install a CUDA build of torch"
            )
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        safely = {"trust_remote_code": False}
        try:
            config = transformers.AutoConfig.from_pretrained(folder, **safely)
            processor_class = without_video(PROCESSOR_MAPPING[type(config)])
            self._processor = processor_class.from_pretrained(folder, backend="pil", **safely)
            self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
                folder, dtype=torch_dtype(precision.dtype), use_safetensors=True, **safely
            )
        except Exception as error:  # it raises many types for a bad checkpoint
            reason = " ".join(str(error).split())[:300]
            raise MMExportError(f"transformers cannot load {source.model}: {reason}") from error
        self._model.to("cuda" if on_gpu else "cpu")
        _apply_image_limit(self._processor.image_processor, manifest.image)
        self._takes_strings = manifest.prompt.takes_strings

    def trace(self, turns: Sequence[Turn], max_new_tokens: int) -> Trace:
        inputs = self._inputs(turns)
        embedded = []
        hook = self._model.get_decoder().register_forward_pre_hook(
            lambda _module, _args, kwargs: embedded.append(kwargs["inputs_embeds"]),
            with_kwargs=True,
        )
        with hook:
            output = self._generate(
                inputs, max_new_tokens, output_logits=True, return_dict_in_generate=True
            )
        prompt_ids = inputs["input_ids"][0]
        pixels = inputs.get("pixel_values")
        return Trace(
            pixels=None if pixels is None else pixels.numpy(),
            prompt_ids=prompt_ids.numpy(),
            media_rows=embedded[0][0, prompt_ids == self._model.config.image_token_id].numpy(),
            logits=torch.cat(output.logits).numpy(),
            token_ids=output.sequences[0, len(prompt_ids) :].tolist(),
        )

    def timed(self, turns: Sequence[Turn], new_tokens: int) -> tuple[list[int], list[float]]:
        """Exactly `new_tokens` greedy tokens, and the time at which each came."""
        inputs, clock = self._inputs(turns), _Clock()
        output = self._generate(inputs, new_tokens, streamer=clock, eos_token_id=None)
        return output[0, -new_tokens:].tolist(), clock.times[1:]  # the first entry is the prompt

    def _inputs(self, turns: Sequence[Turn]) -> Any:
        def part(value: object) -> dict[str, object]:
            kind = "text" if isinstance(value, str) else "image"
            return {"type": kind, kind: value}

        def content(turn: Turn) -> object:
            as_string = turn.is_plain and self._takes_strings
            return turn.parts[0] if as_string else list(map(part, turn.parts))

        messages = [{"role": turn.role, "content": content(turn)} for turn in turns]
        inputs = self._processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        return inputs.to(self._model.device, dtype=self._model.dtype)

    def _generate(self, inputs: Any, max_new_tokens: int, **options: Any) -> Any:
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        with torch.inference_mode():
            return self._model.generate(
                **inputs, max_new_tokens=max_new_tokens, **greedy, **options
            )


def without_video(processor_class: Any) -> Any:
    """A video processor would need torchvision, which images do not."""
    kept = [name for name in processor_class.get_attributes() if name != "video_processor"]
    overrides = {"get_attributes": classmethod(lambda _: kept)}
    return type(processor_class.__name__, (processor_class,), overrides)


def _apply_image_limit(image_processor: Any, image: ImageSpec) -> None:
    """Lowers the processor's own settings as `--max-image-tokens` lowered the bundle's."""
    size = image_processor.size
    if isinstance(image, Tiles):
        image_processor.do_image_splitting &= image.split
        size.longest_edge = min(size.longest_edge, image.longest_edge)
    else:
        size.longest_edge = min(size.longest_edge, image.max_pixels)
        size.shortest_edge = min(size.shortest_edge, image.min_pixels)
