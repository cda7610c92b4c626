"""Positions and rotary angles, which are computed on the host so that graphs stay static."""

from collections.abc import Sequence

import numpy as np

from mmexport.runtime.backends.memory import Array
from mmexport.runtime.manifest import Rotary

Grid = tuple[int, int, int]  # tokens along time, height and width


class RotaryAngles:
    def __init__(self, rotary: Rotary) -> None:
        self._frequencies = np.array(rotary.frequencies, np.float32)
        self._axes = np.array(rotary.axes)
        self.axis_count = max(rotary.axes) + 1

    def __call__(self, positions: Array) -> Array:
        """[axes, rows] positions to [rows, pairs] angles."""
        # The product is rounded to fp32, as in the source models. Whole turns are then removed,
        # because a GPU's fast sine loses accuracy on large arguments.
        angles = positions[self._axes].T.astype(np.float32) * self._frequencies
        return np.asarray(np.remainder(angles, 2 * np.pi, dtype=np.float64), np.float32)


def sequential_positions(length: int) -> Array:
    return np.arange(length)[None]


def grid_positions(is_media: Array, grids: Sequence[Grid]) -> Array:
    """[3, rows]. A grid's rows spread over the axes; what follows resumes after the largest."""
    positions = np.empty((3, len(is_media)), np.int64)
    media_rows = np.flatnonzero(is_media)
    row = position = media_seen = 0
    for grid in grids:
        start = media_rows[media_seen]
        positions[:, row:start] = position + np.arange(start - row)
        position += start - row
        block = np.indices(grid).reshape(3, -1)
        row = start + block.shape[1]
        positions[:, start:row] = position + block
        position += max(grid)
        media_seen += block.shape[1]
    positions[:, row:] = position + np.arange(len(is_media) - row)
    return positions
