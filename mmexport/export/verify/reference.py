"""Runs the source model in transformers, as the independent reference of `verify` and `bench`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.generation.streamers import BaseStreamer

from mmexport.export.checkpoint.hub import locate
from mmexport.export.verify.loading import load_source
from mmexport.graphs.families import all_families
from mmexport.graphs.torch_backend import torch_dtype
from mmexport.runtime.bundle.manifest import Manifest, Source
from mmexport.runtime.enums import Precision
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.messages import Turn
from mmexport.runtime.media.io.audio import Recording
from mmexport.runtime.media.io.pdf import PdfPage
from mmexport.runtime.media.processors.registry import Media, Processors
from mmexport.runtime.utils import Array


@dataclass(frozen=True)
class Trace:
    """The inputs, embeddings, logits and tokens of one greedy run in transformers."""

    tower_input: Array | None  # pixels, or log-mel features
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
    """The source model in transformers, with any adapters and the bundle's image limit."""

    def __init__(
        self,
        source: Source,
        manifest: Manifest,
        precision: Precision = Precision.FP32,
        on_gpu: bool = False,
        for_timing: bool = False,
    ) -> None:
        if not any(each.IN_TRANSFORMERS for each in all_families() if manifest.family == each.ID):
            raise MMExportError(
                f"transformers cannot load {manifest.family} checkpoints, so there is nothing to "
                "compare with: verify without --against replays the probes"
            )
        located = locate(source)
        if on_gpu and not torch.cuda.is_available():
            raise MMExportError(
                "the bundle runs on the GPU and this torch cannot: install a CUDA build of torch"
            )
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._processor, self.model = load_source(
            located, torch_dtype(precision.dtype), manifest.media.image is not None, for_timing
        )
        self.model.to("cuda" if on_gpu else "cpu")
        if image := Processors(manifest.media).image:
            image.cap_source(self._processor.image_processor)
        self._manifest = manifest

    def trace(self, turns: Sequence[Turn], max_new_tokens: int) -> Trace:
        inputs = self.inputs(turns)
        embedded = []
        hook = self.model.get_decoder().register_forward_pre_hook(
            lambda _module, _args, kwargs: embedded.append(kwargs),
            with_kwargs=True,
        )
        with hook:
            output = self.generate(
                inputs, max_new_tokens, output_logits=True, return_dict_in_generate=True
            )
        prompt_ids = inputs["input_ids"][0]
        tower_input = inputs.get("pixel_values", inputs.get("input_features"))
        placeholders = [self._manifest.prompt.placeholders[self._manifest.media.kinds[0]]]
        media_ids = torch.tensor(self._processor.tokenizer.convert_tokens_to_ids(placeholders))
        rows = embedded[0]["inputs_embeds"][0, torch.isin(prompt_ids, media_ids.to(prompt_ids))]
        rows = torch.cat([rows, *(embedded[0].get("deepstack_visual_embeds") or ())], dim=1)
        return Trace(
            tower_input=None if tower_input is None else _array(tower_input),
            prompt_ids=prompt_ids.cpu().numpy(),
            media_rows=_array(rows[:, : self._manifest.row_width]),
            logits=_array(torch.cat(output.logits)),
            token_ids=output.sequences[0, len(prompt_ids) :].tolist(),
        )

    def timed(
        self, turns: Sequence[Turn], new_tokens: int, copies: int = 1
    ) -> tuple[list[int], list[float]]:
        """Generate exactly `new_tokens` greedy tokens. Returns their ids and a list of times."""
        # The times are when the inputs, the media embeddings and then each token were ready.
        inputs, clock, entries = self.inputs(turns, copies), _Clock(), list[float]()

        def note_first_entry(*_: object) -> None:
            if not entries:
                if self.model.device.type == "cuda":
                    torch.cuda.synchronize()
                entries.append(time.perf_counter())

        prepared = time.perf_counter()
        with self.model.get_decoder().register_forward_pre_hook(note_first_entry):
            output = self.generate(inputs, new_tokens, streamer=clock, eos_token_id=None)
        # The streamer is given the prompt too, perhaps only once the tower has run.
        return output[0, -new_tokens:].tolist(), [prepared, *entries, *clock.times[1:]]

    def inputs(self, turns: Sequence[Turn], copies: int = 1) -> Any:
        def content(turn: Turn) -> object:
            as_string = turn.is_plain and self._manifest.prompt.takes_strings
            return turn.parts[0] if as_string else list(map(self._part, turn.parts))

        messages = [{"role": turn.role, "content": content(turn)} for turn in turns]
        with _as_refusal():
            inputs = self._processor.apply_chat_template(
                [messages] * copies,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        return inputs.to(self.model.device, dtype=self.model.dtype)

    def _part(self, part: str | Media) -> dict[str, object]:
        if isinstance(part, PdfPage):
            part = Processors(self._manifest.media).sized(part).read()
        if isinstance(part, str | Image.Image):
            kind = "text" if isinstance(part, str) else "image"
            return {"type": kind, kind: part}
        if isinstance(part, Recording) and (audio := self._manifest.media.audio):
            return {"type": "audio", "audio": np.concatenate([*part.blocks(audio.sampling_rate)])}
        raise MMExportError("only text, images and audio can be compared with transformers")

    def generate(self, inputs: Any, max_new_tokens: int, **options: Any) -> Any:
        greedy = {
            "do_sample": False,
            "num_beams": 1,
            "repetition_penalty": 1.0,
            "stop_strings": None,
        }
        with torch.inference_mode(), _as_refusal():
            return self.model.generate(**inputs, max_new_tokens=max_new_tokens, **greedy, **options)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise MMExportError(f"transformers cannot run this request: {error}") from error


def _array(tensor: torch.Tensor) -> Array:
    return tensor.float().cpu().numpy()
