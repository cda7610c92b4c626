"""Cutting an image into a tower's fixed-size tiles."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.preprocessing import Tiles
from mmexport.runtime.media.io.image import pixels_of
from mmexport.runtime.media.processors.base import PlannedMedia, TowerInputs
from mmexport.runtime.media.processors.image_ops import Size, normalise, resize
from mmexport.runtime.utils import Array, in_parallel, shares_of


def max_tiles(spec: Tiles) -> int:
    across = math.ceil(spec.longest_edge / spec.tile_size)
    return across**2 + 1 if spec.split and across > 1 else 1


def _short_edge(size: Size, long_edge: int) -> int:
    # Truncating this exact float expression is what makes sizes equal the source processor's.
    aspect = size[0] / size[1]
    return int(long_edge / aspect if size[0] >= size[1] else long_edge * aspect)


def _oriented_like(size: Size, long_edge: int, short_edge: int) -> Size:
    return (long_edge, short_edge) if size[0] >= size[1] else (short_edge, long_edge)


def _scaled(size: Size, long_edge: int) -> Size:
    short_edge = _short_edge(size, long_edge)
    return _oriented_like(size, long_edge, max(short_edge + short_edge % 2, 1))


def _in_whole_tiles(size: Size, tile: int) -> Size:
    long_edge = math.ceil(max(size) / tile) * tile
    short_edge = max(math.ceil(_short_edge(size, long_edge) / tile), 1) * tile
    return _oriented_like(size, long_edge, short_edge)


def tiles_text(spec: Tiles, tile_grid: tuple[int, int], placeholder: str) -> str:
    layout, (rows, columns) = spec.layout, tile_grid
    pieces = []
    for row in range(1, rows + 1):
        tile = layout.tile.replace("{row}", str(row))
        pieces += [tile.replace("{column}", str(n + 1)) for n in range(columns)]
        pieces.append(layout.row_end)
    if pieces:
        pieces.append(layout.grid_end)
    text = "".join(pieces) + layout.overview
    return text.replace("{rows}", placeholder * spec.tokens_per_tile)


class TiledImage(PlannedMedia):
    def __init__(self, spec: Tiles, image: Image.Image) -> None:
        tile = spec.tile_size
        self._spec, self._image = spec, image
        self._scaled_size = _scaled(image.size, spec.longest_edge)
        self.resized_size = _in_whole_tiles(self._scaled_size, tile) if spec.split else (tile, tile)
        columns, rows = (edge // tile for edge in self.resized_size)
        self.tile_grid = (rows, columns) if rows * columns > 1 else (0, 0)
        self.grid = (math.prod(self.tile_grid) + 1, 1, spec.tokens_per_tile)

    def content(self) -> Iterator[bytes]:
        return pixels_of(self._image)

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        tile, pixels = self._spec.tile_size, self._spec.pixels
        # Resizing twice is slower than once, but it is what the models were trained on.
        whole = resize(resize(self._image, self._scaled_size, pixels), self.resized_size, pixels)
        tiles = [(whole, column * tile, row * tile) for row, column in np.ndindex(self.tile_grid)]
        tiles.append((resize(whole, (tile, tile), pixels), 0, 0))
        for first in range(0, len(tiles), most):
            yield {"pixels": self._normalised(tiles[first:][:most])}

    def _normalised(self, tiles: list[tuple[Image.Image, int, int]]) -> Array:
        """Each tile is given by its image, and its left and top edges there."""
        side = self._spec.tile_size
        batch = np.empty((len(tiles), 3, side, side), np.float32)

        def fill(share: range) -> None:
            for index in share:
                image, left, top = tiles[index]
                tile = image.crop((left, top, left + side, top + side))
                normalise(tile, self._spec.pixels, batch[index])

        in_parallel(fill, shares_of(len(tiles), len(tiles) * side**2))
        return batch
