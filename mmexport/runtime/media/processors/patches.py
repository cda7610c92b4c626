"""Cuts an image or a video step into patches at its own resolution, with angles and windows."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import Any

import numpy as np
from PIL import Image

from mmexport.runtime.bundle.components import Profile, Range
from mmexport.runtime.bundle.preprocessing import Grid, Patches, RotaryAngles
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.media.io.image import Picture, pixels_of, rendered
from mmexport.runtime.media.io.pdf import POINTS_PER_INCH
from mmexport.runtime.media.processors.base import (
    ImageProcessor,
    PlannedMedia,
    Precomputed,
    Preprocessed,
    TensorPlan,
    TowerInputs,
    Values,
    reshaped,
    saved_grid,
    slice_rows,
)
from mmexport.runtime.media.processors.image_ops import normalise, resize, sample_image
from mmexport.runtime.utils import Array, in_parallel, shares_of

MAX_ASPECT_RATIO = 200
USUAL_IMAGE_TOKENS = 1024  # what an engine is tuned for
PAGE_DPI = 200  # small print is legible, and tokens grow with the square of this


class PatchProcessor(ImageProcessor[Patches]):
    def plan(self, item: Picture, budget: int) -> PlannedMedia:
        return PatchedImage(self.spec, item)

    def page_scale(self, width: float, height: float) -> float:
        return min(math.sqrt(self.spec.max_pixels / (width * height)), PAGE_DPI / POINTS_PER_INCH)

    @property
    def max_tokens(self) -> int:
        return max(self.spec.max_pixels // self.spec.token_edge**2, 1)

    def capped(self, tokens: int) -> Patches:
        spec, area = self.spec, tokens * self.spec.token_edge**2
        if area >= spec.max_pixels:
            return spec
        # A small image is rounded up from the minimum, which needs room below the maximum.
        least = min(spec.min_pixels, area // 2)
        return spec.model_copy(update={"max_pixels": area, "min_pixels": least})

    def cap_source(self, image_processor: Any) -> None:
        # A processor that enlarges thin images sizes them as a clip of one step.
        size, frames = image_processor.size, self.spec.frames_per_patch**self.spec.enlarges_thin
        size.longest_edge = min(size.longest_edge, frames * self.spec.max_pixels)
        size.shortest_edge = min(size.shortest_edge, frames * self.spec.min_pixels)

    def profile(self, context: int, batch: int) -> Profile:
        spec, per_token = self.spec, self.spec.merge_size**2
        tokens = Range.up_to(1, USUAL_IMAGE_TOKENS, min(token_bound(spec), context))
        profile = {
            "items": Range.up_to(1, batch, batch),
            "patches": Range.up_to(per_token, tokens.opt * per_token, tokens.max * per_token),
            "tokens": tokens,
        }
        if spec.window is not None:
            usual = math.ceil(tokens.opt / spec.window**2)
            profile["windows"] = Range.up_to(1, usual, max_windows(tokens.max, spec.window))
        return profile

    def probe_inputs(self) -> tuple[TowerInputs, dict[str, int]]:
        # Span two attention windows where possible, but fit the tower's smallest profile.
        window, edge = self.spec.window, self.spec.token_edge
        columns, rows = (window + 1, 2) if window and window < 6 else (4, 3)
        limits = {"min_pixels": 1, "max_pixels": columns * rows * edge**2}
        image = sample_image((columns * edge, rows * edge))
        item = PatchedImage(self.spec.model_copy(update=limits), image)
        return next(item.tower_batches(1)), item.axes

    def describe(self, media: Sequence[PlannedMedia]) -> dict[str, Array]:
        return {"grid_thw": np.array(list(map(self.output_grid, media)), np.int64)}

    def restore(self, saved: Embedded) -> Precomputed:
        steps, rows, columns = saved_grid(saved, "grid_thw", saved.grid_thw, least=1)
        merge, patch = self.spec.merge_size, self.spec.patch_size
        grid = steps, rows // merge, columns // merge
        return Precomputed(saved, grid, (columns * patch, rows * patch))

    def plan_tensor(self, values: Values, grid_thw: Any) -> TensorPlan:
        spec, grids = self.spec, _read_grids(self.spec, grid_thw)
        width, merge = 3 * spec.frames_per_patch * spec.patch_size**2, spec.merge_size
        if values.shape != (expected := (sum(map(math.prod, grids)), width)):
            raise MMExportError(
                f"the tensor has shape {values.shape}, and grid_thw implies {expected}"
            )
        runs: list[PlannedMedia] = []
        start = 0
        for (height, across), group in groupby(grids, key=lambda grid: grid[1:]):
            steps, patches = sum(grid[0] for grid in group), height * across
            own = reshaped(slice_rows(values, start, steps * patches), (steps, patches, width))
            rows, columns = height // merge, across // merge
            runs.append(
                Preprocessed(
                    "pixels", own, (steps, rows, columns), grid_inputs(spec, rows, columns), {}
                )
            )
            start += steps * patches
        return runs, [(math.prod(grid) // merge**2, grid) for grid in grids]

    def output_grid(self, item: PlannedMedia) -> Grid:
        """An item's grid in patches, as transformers and vLLM count it."""
        steps, rows, columns = item.grid
        return steps, rows * self.spec.merge_size, columns * self.spec.merge_size


class PatchedImage(PlannedMedia):
    def __init__(self, spec: Patches, image: Picture) -> None:
        self._spec, self._image = spec, image
        rows, columns = token_grid(spec, *image.size)
        self.grid = (1, rows, columns)
        self.resized_size = (columns * spec.token_edge, rows * spec.token_edge)

    def content(self) -> Iterator[bytes]:
        return pixels_of(self._image)

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        spec = self._spec
        yield patch_inputs(spec, [resize(rendered(self._image), self.resized_size, spec.pixels)])


def token_grid(spec: Patches, width: int, height: int, frames: int = 1) -> tuple[int, int]:
    """The token rows and columns nearest to a size, with all `frames` within the spec's areas."""
    if max(width, height) / min(width, height) > MAX_ASPECT_RATIO:
        raise MMExportError(
            f"an image is {width} x {height}, and this model takes aspect ratios up to "
            f"{MAX_ASPECT_RATIO}: crop or pad it"
        )
    edge = spec.token_edge
    if spec.enlarges_thin and min(width, height) < edge:
        width, height = (int(side * (edge / min(width, height))) for side in (width, height))
    rows, columns = round(height / edge), round(width / edge)
    if frames * rows * columns * edge**2 > spec.max_pixels:
        shrink = math.sqrt(frames * height * width / spec.max_pixels)
        rows, columns = (max(math.floor(side / shrink / edge), 1) for side in (height, width))
    elif frames * rows * columns * edge**2 < spec.min_pixels:
        grow = math.sqrt(spec.min_pixels / (frames * height * width))
        rows, columns = (math.ceil(side * grow / edge) for side in (height, width))
    return rows, columns


def token_bound(spec: Patches) -> int:
    """An upper bound on an image's tokens. Rounding lets a thin image exceed `max_pixels`."""
    fewest, most = (area / spec.token_edge**2 for area in (spec.min_pixels, spec.max_pixels))
    one_row = math.sqrt(most * MAX_ASPECT_RATIO)
    grown = (math.sqrt(fewest * MAX_ASPECT_RATIO) + 1) * (math.sqrt(fewest / MAX_ASPECT_RATIO) + 1)
    return math.ceil(max(most, one_row, grown))


def max_windows(tokens: int, window: int) -> int:
    """An upper bound on the attention windows of an image with so many tokens.

    The thinnest grid has the most, and rounding can double its aspect ratio.
    """
    rows_and_columns = min(2 * math.sqrt(tokens * MAX_ASPECT_RATIO), tokens) + 1
    padding = window - 1
    return math.ceil((tokens + padding * rows_and_columns + padding**2) / window**2)


def patch_inputs(spec: Patches, frames: Sequence[Image.Image]) -> TowerInputs:
    """One item's tower inputs, from resized frames. The last frame repeats to fill a patch."""
    merge, patch = spec.merge_size, spec.patch_size
    columns, rows = (side // spec.token_edge for side in frames[0].size)
    # The patches of one token are consecutive.
    patches = np.empty(
        (rows, columns, merge, merge, 3, spec.frames_per_patch, patch, patch), np.float32
    )
    edge = spec.token_edge

    def fill(share: range) -> None:
        for row, (index, frame) in product(share, enumerate(frames)):
            band = normalise(
                frame.crop((0, row * edge, frame.width, (row + 1) * edge)), spec.pixels
            )
            cut = band.reshape(3, 1, merge, patch, columns, merge, patch)
            stop = None if index == len(frames) - 1 else index + 1
            patches[row, ..., index:stop, :, :] = cut.transpose(4, 2, 5, 0, 1, 3, 6)

    in_parallel(fill, shares_of(rows, rows * columns * edge**2))
    pixels = patches.reshape(1, rows * columns * merge**2, -1)
    return {"pixels": pixels, **grid_inputs(spec, rows, columns)}


def grid_inputs(spec: Patches, rows: int, columns: int) -> TowerInputs:
    """The tower inputs that depend only on the token grid: positions and attention windows."""
    merge = spec.merge_size
    cells = np.indices((rows * merge, columns * merge)).reshape(2, rows, merge, columns, merge)
    positions = cells.transpose(0, 1, 3, 2, 4).reshape(2, -1)
    inputs = {"angles": RotaryAngles(spec.rotary)(positions)[None]}
    if spec.window:
        inputs |= window_inputs(rows, columns, spec.window, merge**2)
    if spec.position_side:
        inputs |= table_inputs(positions, spec.position_side)
    return inputs


def table_inputs(positions: Array, side: int) -> TowerInputs:
    """Each patch's four nearest entries in a table, stretched bilinearly corner to corner."""
    taps, weights = [], []
    for along in positions:
        place = np.linspace(0, side - 1, along.max() + 1, dtype=np.float32)[along]
        before, share = np.divmod(place, 1)
        taps.append(np.stack([before, np.minimum(before + 1, side - 1)], axis=-1).astype(np.int32))
        weights.append(np.stack([1 - share, share], axis=-1))
    return {
        "position_taps": (taps[0][:, :, None] * side + taps[1][:, None]).reshape(-1, 4),
        "position_weights": (weights[0][:, :, None] * weights[1][:, None]).reshape(-1, 4),
    }


def window_inputs(rows: int, columns: int, window: int, patches_per_token: int) -> TowerInputs:
    """Groups patches into attention windows from the top left, padding those at the far edges."""
    down, across = math.ceil(rows / window), math.ceil(columns / window)
    padded = np.full((down * window, across * window, patches_per_token), -1, np.int32)
    count = rows * columns * patches_per_token
    padded[:rows, :columns] = np.arange(count).reshape(rows, columns, -1)
    members = padded.reshape(down, window, across, -1).swapaxes(1, 2).reshape(down * across, -1)
    is_real = members >= 0
    slots = np.empty(count, np.int32)
    slots[members[is_real]] = np.flatnonzero(is_real)
    return {
        # Padding repeats a real patch, so its scores cannot outgrow a kernel's finite mask value.
        "window_patches": np.where(is_real, members, members[:, :1]),
        "window_mask": is_real,
        "patch_slots": slots,
    }


def _read_grids(spec: Patches, grid_thw: Any) -> list[Grid]:
    try:
        listed = grid_thw.tolist() if hasattr(grid_thw, "tolist") else grid_thw
        grids = [(int(t), int(h), int(w)) for t, h, w in listed]
    except (TypeError, ValueError) as error:
        raise MMExportError(
            "this tower needs grid_thw: steps, height and width in patches, for each item"
        ) from error
    if not grids or any(
        min(g) < 1 or g[1] % spec.merge_size or g[2] % spec.merge_size for g in grids
    ):
        raise MMExportError(
            f"grid_thw is {grids}: each side must be a positive multiple of {spec.merge_size}"
        )
    return grids
