"""Grouping patches into the windows that some of a tower's layers attend within."""

import math

import numpy as np

from mmexport.runtime.media.planned import TowerInputs


def window_inputs(rows: int, columns: int, window: int, patches_per_token: int) -> TowerInputs:
    """Windows start at the top left. Those at the far edges are padded to the full size."""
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
