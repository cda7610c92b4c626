"""Tensors that the source model's own processor has prepared, on the host or on the GPU."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.bundle.preprocessing import Grid, MediaSpecs, Patches, Square
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.processors.audio import window_angles, window_tokens
from mmexport.runtime.media.processors.base import PlannedMedia, TowerInputs
from mmexport.runtime.media.processors.patches import grid_inputs
from mmexport.runtime.utils import Array

Values = Array | Tensor


class Preprocessed(PlannedMedia):
    """Items of one size. `values` has the shape of the tower's input."""

    def __init__(
        self, name: str, values: Values, grid: Grid, others: TowerInputs, axes: dict[str, int]
    ) -> None:
        self._name, self._values, self._others, self._axes = name, values, others, axes
        self.grid = grid

    @property
    def axes(self) -> dict[str, int]:
        return super().axes | self._axes

    def tower_batches(self, most: int) -> Iterator[dict[str, Any]]:
        for first in range(0, self.grid[0], most):
            count = min(most, self.grid[0] - first)
            inputs: dict[str, Values] = {
                **self._others,
                self._name: _rows(self._values, first, count),
            }
            if "angles" in inputs:
                inputs["angles"] = np.repeat(self._others["angles"], count, axis=0)
            yield inputs


def plan_preprocessed(
    specs: MediaSpecs, values: Values, grid_thw: Any
) -> tuple[list[PlannedMedia], list[tuple[int, Grid]]]:
    """What to run, and for each of the caller's items its rows and its grid."""
    if values.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
        raise MMExportError(
            f"the tensor is {values.dtype}: preprocessed values are floating-point, and images "
            "go in a list"
        )
    if isinstance(image := specs.image, Patches):
        return _plan_patches(image, values, _grids(image, grid_thw))
    if grid_thw is not None:
        raise MMExportError("grid_thw does not apply: this tower takes items of one size")
    if image is None:
        audio = specs.audio
        assert audio is not None
        shape: tuple[int, ...] = (audio.mel_bins, audio.window_samples // audio.hop)
        name, tokens, grid = "features", window_tokens(audio), (1, 1, window_tokens(audio))
    elif isinstance(image, Square):
        shape = (3, *image.size)
        name, tokens, grid = "pixels", image.tokens, (1, image.side, image.side)
    else:
        shape = (3, image.tile_size, image.tile_size)
        name, tokens, grid = "pixels", image.tokens_per_tile, (1, 1, 1)
    count = math.prod(values.shape[: -len(shape)])
    if values.shape[-len(shape) :] != shape or not count:
        expected = ", ".join(map(str, ("items", *shape)))
        raise MMExportError(
            f"the tensor has shape {values.shape}, and this tower takes ({expected})"
        )
    others, axes = {"angles": window_angles(specs.audio)} if specs.audio else {}, {}
    if isinstance(image, Square):
        shape, axes = (3, image.side, image.token_edge, shape[-1]), image.axes_of(image.side)
    values = _reshaped(values, (count, *shape))
    return [Preprocessed(name, values, (count, 1, tokens), others, axes)], [(tokens, grid)] * count


def _grids(spec: Patches, grid_thw: Any) -> list[Grid]:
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


def _plan_patches(
    spec: Patches, values: Values, grids: list[Grid]
) -> tuple[list[PlannedMedia], list[tuple[int, Grid]]]:
    width, merge = 3 * spec.frames_per_patch * spec.patch_size**2, spec.merge_size
    if values.shape != (expected := (sum(map(math.prod, grids)), width)):
        raise MMExportError(f"the tensor has shape {values.shape}, and grid_thw implies {expected}")
    runs: list[PlannedMedia] = []
    start = 0
    for (height, across), group in groupby(grids, key=lambda grid: grid[1:]):
        steps, patches = sum(grid[0] for grid in group), height * across
        own = _reshaped(_rows(values, start, steps * patches), (steps, patches, width))
        rows, columns = height // merge, across // merge
        runs.append(
            Preprocessed(
                "pixels", own, (steps, rows, columns), grid_inputs(spec, rows, columns), {}
            )
        )
        start += steps * patches
    return runs, [(math.prod(grid) // merge**2, grid) for grid in grids]


def _rows(values: Values, start: int, count: int) -> Values:
    return values.rows(start, count) if isinstance(values, Tensor) else values[start:][:count]


def _reshaped(values: Values, shape: tuple[int, ...]) -> Values:
    return values.front(shape) if isinstance(values, Tensor) else values.reshape(shape)
