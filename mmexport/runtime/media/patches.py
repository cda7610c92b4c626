"""Cutting an image into patches at its own resolution."""

import math

import numpy as np
from PIL import Image

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import Patches
from mmexport.runtime.media.planned import PlannedImage, normalise
from mmexport.runtime.positions import RotaryAngles

MAX_ASPECT_RATIO = 200


def token_edge(spec: Patches) -> int:
    return spec.patch_size * spec.merge_size


def token_grid(spec: Patches, width: int, height: int) -> tuple[int, int]:
    """Rows and columns of tokens: the nearest to the image's size whose area is in bounds."""
    if max(width, height) / min(width, height) > MAX_ASPECT_RATIO:
        raise MMExportError(
            f"an image is {width} x {height}, and this model takes aspect ratios up to "
            f"{MAX_ASPECT_RATIO}: crop or pad it"
        )
    edge = token_edge(spec)
    rows, columns = round(height / edge), round(width / edge)
    if rows * columns * edge**2 > spec.max_pixels:
        shrink = math.sqrt(height * width / spec.max_pixels)
        rows, columns = (max(math.floor(side / shrink / edge), 1) for side in (height, width))
    elif rows * columns * edge**2 < spec.min_pixels:
        grow = math.sqrt(spec.min_pixels / (height * width))
        rows, columns = (math.ceil(side * grow / edge) for side in (height, width))
    return rows, columns


def max_tokens(spec: Patches) -> int:
    """An upper bound for `token_grid`, whose rounding lets a thin image pass `max_pixels`."""
    fewest, most = (area / token_edge(spec) ** 2 for area in (spec.min_pixels, spec.max_pixels))
    one_row = math.sqrt(most * MAX_ASPECT_RATIO)
    grown = (math.sqrt(fewest * MAX_ASPECT_RATIO) + 1) * (math.sqrt(fewest / MAX_ASPECT_RATIO) + 1)
    return math.ceil(max(most, one_row, grown))


class PatchedImage(PlannedImage):
    def __init__(self, spec: Patches, image: Image.Image) -> None:
        self._spec = spec
        self.original = image
        rows, columns = token_grid(spec, *image.size)
        self.grid = (1, rows, columns)
        self.resized_size = (columns * token_edge(spec), rows * token_edge(spec))

    def prompt_text(self, token: str) -> str:
        return token * self.tokens

    def tower_inputs(self) -> dict[str, Array]:
        spec = self._spec
        _, rows, columns = self.grid
        merge, patch = spec.merge_size, spec.patch_size
        resized = self.original.resize(self.resized_size, spec.pixels.resample)
        planes = normalise(resized, spec.pixels)
        # The patches of one token are consecutive, and a still image fills every frame.
        cut = planes.reshape(3, 1, rows, merge, patch, columns, merge, patch)
        patches = np.empty(
            (rows, columns, merge, merge, 3, spec.frames_per_patch, patch, patch), np.float32
        )
        patches[...] = cut.transpose(2, 5, 3, 6, 0, 1, 4, 7)
        cells = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
        positions = cells.transpose(0, 1, 3, 2, 4).reshape(2, -1)
        return {
            "pixels": patches.reshape(1, positions.shape[1], -1),
            "angles": RotaryAngles(spec.rotary)(positions)[None],
        }
