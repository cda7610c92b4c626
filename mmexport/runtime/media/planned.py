"""What every way of preparing an image has in common."""

import math
from abc import ABC, abstractmethod

import numpy as np
from PIL import Image

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.manifest import Pixels
from mmexport.runtime.positions import Grid


class PlannedImage(ABC):
    """An image whose sizes are known, so that limits are checked before any resizing."""

    original: Image.Image
    resized_size: tuple[int, int]  # width, height
    grid: Grid  # tower items, then each item's tokens along height and width

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @abstractmethod
    def prompt_text(self, token: str) -> str:
        """What stands for the image in a prompt, with `token` once for each of its rows."""

    @abstractmethod
    def tower_inputs(self) -> dict[str, Array]:
        """Arrays by port name, with the items along their first axis."""


def normalise(image: Image.Image, pixels: Pixels) -> Array:
    """[3, height, width] fp32, by a table of each channel's 256 possible values."""
    levels = (np.arange(256) * pixels.rescale).astype(np.float32)
    planes = np.empty((3, image.height, image.width), np.float32)
    for plane, band, mean, std in zip(planes, image.split(), pixels.mean, pixels.std, strict=True):
        table = (levels - np.float32(mean)) / np.float32(std)
        table.take(np.asarray(band), out=plane, mode="wrap")  # "raise" would buffer the output
    return planes
