"""Cuts an image into a tower's fixed-size tiles, followed by an overview tile."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.components import Profile, Range
from mmexport.runtime.bundle.preprocessing import Grid, Tiles
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.io.image import pixels_of
from mmexport.runtime.media.processors.base import (
    ImageProcessor,
    PlannedMedia,
    Precomputed,
    Preprocessed,
    TensorPlan,
    TowerInputs,
    Values,
    count_items,
    reshaped,
    saved_grid,
)
from mmexport.runtime.media.processors.image_ops import Size, normalise, resize, sample_image
from mmexport.runtime.utils import Array, in_parallel, shares_of


class TileProcessor(ImageProcessor[Tiles]):
    splits_images = True

    def __init__(self, spec: Tiles) -> None:
        super().__init__(spec)
        across = math.ceil(spec.longest_edge / spec.tile_size)
        self.max_tiles = across**2 + 1 if spec.split and across > 1 else 1
        self.min_tokens = spec.tokens_per_tile

    def plan(self, item: Image.Image, budget: int) -> PlannedMedia:
        return TiledImage(self.spec, item)

    def prompt_text(self, item: PlannedMedia, placeholder: str) -> str:
        layout, (rows, columns) = self.spec.layout, item.tile_grid
        pieces = []
        for row in range(1, rows + 1):
            tile = layout.tile.replace("{row}", str(row))
            pieces += [tile.replace("{column}", str(n + 1)) for n in range(columns)]
            pieces.append(layout.row_end)
        if pieces:
            pieces.append(layout.grid_end)
        text = "".join(pieces) + layout.overview
        return text.replace("{rows}", placeholder * self.spec.tokens_per_tile)

    @property
    def max_tokens(self) -> int:
        return self.max_tiles * self.spec.tokens_per_tile

    def capped(self, tokens: int) -> Tiles:
        spec = self.spec
        if tokens < spec.tokens_per_tile:
            raise MMExportError(
                f"--max-image-tokens is {tokens}, and one tile takes {spec.tokens_per_tile}"
            )
        across = math.isqrt(tokens // spec.tokens_per_tile - 1)  # one tile is the overview
        update = {"longest_edge": across * spec.tile_size} if across > 1 else {"split": False}
        return spec.model_copy(update=update)

    def cap_source(self, image_processor: Any) -> None:
        size = image_processor.size
        image_processor.do_image_splitting &= self.spec.split
        size.longest_edge = min(size.longest_edge, self.spec.longest_edge)

    def profile(self, context: int, batch: int) -> Profile:
        most = max(min(self.max_tiles, math.ceil(context / self.spec.tokens_per_tile)), batch)
        return {"items": Range.up_to(1, most, most)}

    def probe_inputs(self) -> tuple[TowerInputs, dict[str, int]]:
        spec = self.spec.model_copy(update={"split": False})
        item = TiledImage(spec, sample_image((spec.tile_size, spec.tile_size)))
        return next(item.tower_batches(1)), item.axes

    def describe(self, media: Sequence[PlannedMedia]) -> dict[str, Array]:
        return {"tile_grid": np.array([item.tile_grid for item in media], np.int64)}

    def restore(self, saved: Embedded) -> Precomputed:
        spec, (rows, columns) = self.spec, saved_grid(saved, "tile_grid", saved.tile_grid, least=0)
        size = max(columns, 1) * spec.tile_size, max(rows, 1) * spec.tile_size
        item = Precomputed(saved, (rows * columns + 1, 1, spec.tokens_per_tile), size)
        item.tile_grid = (rows, columns) if rows * columns else (0, 0)
        return item

    def plan_tensor(self, values: Values, grid_thw: Any) -> TensorPlan:
        shape, tokens = (3, self.spec.tile_size, self.spec.tile_size), self.spec.tokens_per_tile
        count = count_items(values, shape, grid_thw)
        tiles = Preprocessed(
            "pixels", reshaped(values, (count, *shape)), (count, 1, tokens), {}, {}
        )
        return [tiles], [(tokens, (1, 1, 1))] * count

    def output_grid(self, item: PlannedMedia) -> Grid:
        return 1, max(item.tile_grid[0], 1), max(item.tile_grid[1], 1)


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
        """Crops and normalises a batch of tiles, each given as (image, left, top)."""
        side = self._spec.tile_size
        batch = np.empty((len(tiles), 3, side, side), np.float32)

        def fill(share: range) -> None:
            for index in share:
                image, left, top = tiles[index]
                tile = image.crop((left, top, left + side, top + side))
                normalise(tile, self._spec.pixels, batch[index])

        in_parallel(fill, shares_of(len(tiles), len(tiles) * side**2))
        return batch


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
