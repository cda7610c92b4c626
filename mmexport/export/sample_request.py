"""The request that probes, `verify` and `bench` use when they are given none."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.preprocessing import MediaSpecs
from mmexport.runtime.inputs.messages import Messages, single_question
from mmexport.runtime.utils import Array

PROMPT = "Describe this image in detail."


def request_or_sample(
    specs: MediaSpecs,
    prompt: str | None,
    media: Sequence[Mapping[str, object]],
    system: str | None = None,
) -> Messages:
    if prompt is not None:
        return single_question(prompt, media, system)
    if specs.audio is None:
        return single_question(PROMPT, media or [{"image": sample_image()}], system)
    samples = sample_audio(specs.audio.sampling_rate)
    return single_question(specs.audio.transcribe, media or [{"audio": samples}], system)


def sample_image(size: tuple[int, int] = (512, 512)) -> Image.Image:
    """Smooth random colour, the same every time."""
    colours = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(colours).resize(size)


def sample_audio(rate: int, seconds: int = 5) -> Array:
    """A rising tone in noise, the same every time."""
    times = np.arange(seconds * rate) / rate
    noise = np.random.default_rng(0).normal(0, 0.02, len(times))
    return np.asarray(0.3 * np.sin(2 * np.pi * 300 * times**2) + noise, np.float32)
