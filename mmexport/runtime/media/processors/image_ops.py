"""Resizes and normalises images, to exactly the values that the source processors give."""

from functools import cache

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.preprocessing import Pixels
from mmexport.runtime.utils import Array, in_parallel, shares_of

Size = tuple[int, int]  # width, height
_STRIP = 256  # rows or columns resized at a time, few enough to stay in the CPU's cache


def resize(image: Image.Image, size: Size, pixels: Pixels) -> Image.Image:
    """Resizes exactly as Pillow does, splitting its horizontal and vertical passes over threads."""
    if image.size == size:
        return image
    if len(shares_of(2, size[0] * image.height)) == 1 or not _goes_by_rows_first(image.size, size):
        return image.resize(size, pixels.resample)
    for axis in (0, 1):
        if image.size[axis] != size[axis]:
            image = _resize_along(image, axis, size[axis], pixels.resample)
    return image


def _goes_by_rows_first(old: Size, new: Size) -> bool:
    """Whether every Pillow version resizes horizontally first. The order affects the rounding."""
    return old[1] <= 100 * old[0] and old[1] - new[1] <= 2 * max(old[0] - new[0], 0)


def _resize_along(image: Image.Image, axis: int, length: int, resample: int) -> Image.Image:
    def pair(along: int, across: int) -> tuple[int, int]:
        return (across, along) if axis else (along, across)

    breadth = image.size[1 - axis]
    result = Image.new(image.mode, pair(length, breadth), None)

    def resize_share(share: range) -> None:
        for start in share[::_STRIP]:
            stop, corner = min(start + _STRIP, share.stop), pair(0, start)
            part = image.crop((*corner, *pair(image.size[axis], stop)))
            result.paste(part.resize(pair(length, stop - start), resample), corner)

    in_parallel(resize_share, shares_of(breadth, length * breadth))
    return result


def normalise(image: Image.Image, pixels: Pixels, out: Array | None = None) -> Array:
    """An image as normalised fp32 [3, height, width], by a lookup table for each channel."""
    planes = np.empty((3, image.height, image.width), np.float32) if out is None else out
    for plane, band, table in zip(planes, image.split(), _tables(pixels), strict=True):
        table.take(np.asarray(band), out=plane, mode="wrap")  # "raise" would buffer the output
    return planes


@cache
def _tables(pixels: Pixels) -> Array:
    levels = (np.arange(256) * pixels.rescale).astype(np.float32)
    mean, std = (np.array(each, np.float32)[:, None] for each in (pixels.mean, pixels.std))
    return (levels - mean) / std


def sample_image(size: tuple[int, int] = (512, 512)) -> Image.Image:
    """An image of smooth random colour, the same every time."""
    colours = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(colours).resize(size)
