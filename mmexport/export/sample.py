"""The request that probes, `verify` and `bench` use when they are given none."""

import numpy as np
from PIL import Image

PROMPT = "Describe this image in detail."


def sample_image(size: tuple[int, int] = (512, 512)) -> Image.Image:
    """Smooth random colour, the same every time."""
    colours = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(colours).resize(size)
