"""Calibration requests for a build that was given none: made-up media, and varied questions.

They only start the model off. Most of what calibration sees is the text that it then writes.
"""

import string
from functools import partial
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from mmexport.calibration.samples import QUESTIONS, Sample
from mmexport.runtime.bundle.preprocessing import MediaSpecs
from mmexport.runtime.inputs.messages import Messages, single_question
from mmexport.runtime.media.processors.registry import Processors
from mmexport.runtime.utils import Array

COUNT = 24
_SIDE = 512
_QUESTIONS = (
    *(question.format("image") for question in QUESTIONS),
    "Imagine a person, an animal and a vehicle in this scene, and describe each of them.",
    "Give the contents of this image as JSON, and then as a table.",
    "Where in the world could this be? Explain your reasons step by step.",
)
_WORDS = (
    "the of and to in for with total date name number price report page table order account "
    "water city science market history result people energy model street open first year"
)


def synthetic_samples(specs: MediaSpecs) -> list[Sample]:
    """The same every time."""
    return [
        Sample(f"built-in request {number}", partial(_request, specs, number, question))
        for number, question in zip(range(COUNT), cycle(_QUESTIONS))
    ]


def _request(specs: MediaSpecs, number: int, question: str) -> Messages:
    random = np.random.default_rng(number)
    if audio := Processors(specs).audio:
        return single_question(None, [{"audio": _babble(random, audio.spec.sampling_rate)}])
    return single_question(question, [{"image": (_scene if number % 4 else _page)(random)}])


def _scene(random: np.random.Generator) -> Image.Image:
    """Overlapping shapes of all sizes, whose statistics are near those of a photo."""
    base = random.uniform(40, 215, 3)
    image = Image.new("RGB", (_SIDE, _SIDE), tuple(base.astype(int).tolist()))
    draw, saturation = ImageDraw.Draw(image), random.uniform(0, 60)
    for radius in np.sort(_SIDE / 2 / np.sqrt(random.uniform(1, 4000, random.integers(5, 900))))[
        ::-1
    ]:
        centre, half = random.uniform(0, _SIDE, 2), 3 * radius * random.uniform(0.3, 1.5, 2)
        colour = (base + random.normal(0, 55) + random.normal(0, saturation, 3)).clip(0, 255)
        shape = draw.ellipse if random.random() < 0.7 else draw.rectangle
        shape([*(centre - half), *(centre + half)], tuple(colour.astype(int).tolist()))
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 3))))
    grain = random.normal(0, random.uniform(0, 12), (_SIDE, _SIDE, 1))
    return Image.fromarray((blurred + grain).clip(0, 255).astype(np.uint8))


def _page(random: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    draw, size = ImageDraw.Draw(image), int(random.integers(14, 36))
    words = [*_WORDS.split(), *map(str, random.integers(0, 10_000, 6)), *string.ascii_uppercase[:4]]
    for top in range(size, _SIDE - size, 2 * size):
        line = " ".join(random.choice(words, random.integers(2, 9))).capitalize()
        draw.text((size, top), line, "black", font_size=size)
    return image


def _babble(random: np.random.Generator, rate: int, syllables: int = 24) -> Array:
    """Buzzes with the pitch, formants and pace of vowels."""
    times, parts = np.arange(rate // 5) / rate, []
    for _ in range(syllables):
        tones = random.uniform(90, 240) * np.arange(1, 30)
        formants = random.uniform([300, 900, 2200], [800, 2200, 3000])
        gains = (1 / (1 + ((tones[:, None] - formants) / 100) ** 2)).sum(axis=1)
        parts.append(gains @ np.sin(2 * np.pi * tones[:, None] * times) * np.hanning(len(times)))
    sound = np.concatenate(parts)
    return np.asarray(
        0.3 * sound / abs(sound).max() + random.normal(0, 0.003, len(sound)), np.float32
    )
