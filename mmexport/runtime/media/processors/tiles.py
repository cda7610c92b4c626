"""Cuts an image into a tower's fixed-size tiles, followed by an overview tile."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.components import Profile, Range
from mmexport.runtime.bundle.preprocessing import Grid, Pixels, TileGrid, Tiles
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.io.image import Picture, pixels_of, rendered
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

TileSpec = TypeVar("TileSpec", bound=Tiles | TileGrid)
Tile = tuple[Image.Image, int, int]  # a picture, and the left and top of a tile in it
_MOST_TILES_ACROSS = 16


class TileProcessor(ImageProcessor[TileSpec]):
    splits_images = True

    def __init__(self, spec: TileSpec) -> None:
        super().__init__(spec)
        self.min_tokens = spec.tokens_per_tile

    @property
    @abstractmethod
    def max_tiles(self) -> int:
        """The tiles of the largest image, with its overview."""

    def prompt_text(self, item: PlannedMedia, placeholder: str) -> str:
        layout, (rows, columns) = self.spec.layout, item.tile_grid
        pieces = []
        for row in range(1, rows + 1):
            tile = layout.tile.replace("{row}", str(row))
            pieces += [tile.replace("{column}", str(n + 1)) for n in range(columns)]
            pieces.append(layout.row_end)
        if pieces:
            pieces.append(layout.grid_end)
        text = layout.opening + "".join(pieces) + layout.overview
        return text.replace("{rows}", placeholder * self.spec.tokens_per_tile)

    def layout_texts(self) -> Iterator[str]:
        layout = self.spec.layout
        yield from (layout.opening, layout.row_end, layout.grid_end, layout.overview)
        for row, column in product(map(str, range(1, _MOST_TILES_ACROSS + 1)), repeat=2):
            yield layout.tile.replace("{row}", row).replace("{column}", column)

    @property
    def max_tokens(self) -> int:
        return self.max_tiles * self.spec.tokens_per_tile

    def grid_tiles(self, tokens: int) -> int:
        """The tiles that fit `tokens` beside the overview."""
        if tokens < (tile := self.spec.tokens_per_tile):
            raise MMExportError(f"--max-image-tokens is {tokens}, and one tile takes {tile}")
        return int(tokens // tile - 1)

    def profile(self, context: int, batch: int) -> Profile:
        most = max(min(self.max_tiles, math.ceil(context / self.spec.tokens_per_tile)), batch)
        return {"items": Range.up_to(1, most, most)}

    def probe_inputs(self) -> tuple[TowerInputs, dict[str, int]]:
        side = self.spec.tile_size
        item = self.plan(sample_image((side, side)), 0)
        return [*item.tower_batches(1)][-1], item.axes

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


class EdgeTileProcessor(TileProcessor[Tiles]):
    """Scales an image's longest edge to one length, and then both edges to whole tiles."""

    @property
    def max_tiles(self) -> int:
        across = math.ceil(self.spec.longest_edge / self.spec.tile_size)
        return across**2 + 1 if self.spec.split and across > 1 else 1

    def page_scale(self, width: float, height: float) -> float:
        return self.spec.longest_edge / max(width, height)

    def plan(self, item: Picture, budget: int) -> PlannedMedia:
        spec, tile = self.spec, self.spec.tile_size
        first = scaled(item.size, spec.longest_edge)
        size = _in_whole_tiles(first, tile) if spec.split else (tile, tile)
        return TiledImage(spec, item, size, first)

    def capped(self, tokens: int) -> Tiles:
        across = math.isqrt(self.grid_tiles(tokens))
        update = {"longest_edge": across * self.spec.tile_size} if across > 1 else {"split": False}
        return self.spec.model_copy(update=update)

    def cap_source(self, image_processor: Any) -> None:
        size = image_processor.size
        image_processor.do_image_splitting &= self.spec.split
        size.longest_edge = min(size.longest_edge, self.spec.longest_edge)

    def probe_inputs(self) -> tuple[TowerInputs, dict[str, int]]:
        whole = EdgeTileProcessor(self.spec.model_copy(update={"split": False}))
        return TileProcessor.probe_inputs(whole)


class GridTileProcessor(TileProcessor[TileGrid]):
    """Stretches an image to the grid whose shape is nearest to its own."""

    @property
    def max_tiles(self) -> int:
        return self.spec.max_tiles + (self.spec.max_tiles > 1)

    def page_scale(self, width: float, height: float) -> float:
        return self.spec.tile_size * math.sqrt(self.spec.max_tiles / (width * height))

    def plan(self, item: Picture, budget: int) -> PlannedMedia:
        spec, tile, (width, height) = self.spec, self.spec.tile_size, item.size
        best, least = (1, 1), math.inf
        for count in range(spec.min_tiles, spec.max_tiles + 1):
            for grid in ((n, count // n) for n in range(1, count + 1) if count % n == 0):
                gap = abs(width / height - grid[0] / grid[1])
                if gap < least or (gap == least and width * height > count * tile**2 / 2):
                    best, least = grid, gap
        return TiledImage(spec, item, (best[0] * tile, best[1] * tile))

    def capped(self, tokens: int) -> TileGrid:
        most = max(self.grid_tiles(tokens), 1)
        limits = {"max_tiles": most, "min_tiles": min(self.spec.min_tiles, most)}
        return self.spec.model_copy(update=limits)

    def cap_source(self, image_processor: Any) -> None:
        image_processor.max_patches = self.spec.max_tiles
        image_processor.min_patches = self.spec.min_tiles


class TiledImage(PlannedMedia):
    def __init__(
        self, spec: Tiles | TileGrid, image: Picture, size: Size, first_size: Size | None = None
    ) -> None:
        """With a `first_size`, the image goes through each size in turn, the overview's last."""
        self._spec, self._image, self._first_size, self.resized_size = spec, image, first_size, size
        columns, rows = (edge // spec.tile_size for edge in size)
        self.tile_grid = (rows, columns) if rows * columns > 1 else (0, 0)
        self.grid = (math.prod(self.tile_grid) + 1, 1, spec.tokens_per_tile)

    def content(self) -> Iterator[bytes]:
        return pixels_of(self._image)

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        tile, pixels, image = self._spec.tile_size, self._spec.pixels, rendered(self._image)
        # Resizing twice is slower than once, but it is what some models were trained on.
        first = resize(image, self._first_size or image.size, pixels)
        whole = resize(first, self.resized_size, pixels)
        del first
        tiles = [(whole, column * tile, row * tile) for row, column in np.ndindex(self.tile_grid)]
        shrunk = image if tiles and not self._first_size else whole
        tiles.append((resize(shrunk, (tile, tile), pixels), 0, 0))
        for start in range(0, len(tiles), most):
            yield tile_inputs(tiles[start:][:most], tile, pixels)


def tile_inputs(tiles: Sequence[Tile], side: int, pixels: Pixels) -> TowerInputs:
    """Crops and normalises a batch of tiles."""
    batch = np.empty((len(tiles), 3, side, side), np.float32)

    def fill(share: range) -> None:
        for index in share:
            image, left, top = tiles[index]
            normalise(image.crop((left, top, left + side, top + side)), pixels, batch[index])

    in_parallel(fill, shares_of(len(tiles), len(tiles) * side**2))
    return {"pixels": batch}


def _short_edge(size: Size, long_edge: int) -> int:
    # Truncating this exact float expression is what makes sizes equal the source processor's.
    aspect = size[0] / size[1]
    return int(long_edge / aspect if size[0] >= size[1] else long_edge * aspect)


def _oriented_like(size: Size, long_edge: int, short_edge: int) -> Size:
    return (long_edge, short_edge) if size[0] >= size[1] else (short_edge, long_edge)


def scaled(size: Size, long_edge: int) -> Size:
    short_edge = _short_edge(size, long_edge)
    return _oriented_like(size, long_edge, max(short_edge + short_edge % 2, 1))


def _in_whole_tiles(size: Size, tile: int) -> Size:
    long_edge = math.ceil(max(size) / tile) * tile
    short_edge = max(math.ceil(_short_edge(size, long_edge) / tile), 1) * tile
    return _oriented_like(size, long_edge, short_edge)
