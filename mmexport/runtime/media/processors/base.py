"""What every way of preparing media has in common."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mmexport.runtime.bundle.preprocessing import Grid, Kind
from mmexport.runtime.utils import Array

TowerInputs = dict[str, Array]  # by port name


@dataclass(frozen=True)
class Span:
    """The consecutive media rows of one item."""

    grid: Grid
    time_step: float = 1


class PlannedMedia(ABC):
    """An item whose sizes are known, so that limits are checked before any resizing."""

    kind: Kind = "image"
    grid: Grid  # of its tokens
    resized_size: tuple[int, int] = (0, 0)  # width, height
    tile_grid: tuple[int, int] = (0, 0)  # rows and columns, apart from the overview
    frames: int = 0  # of a video
    seconds_per_step: float = 0  # along a video's first axis

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def item_tokens(self) -> int:
        """The rows that the tower gives for each item of a batch. Any past `tokens` are padding."""
        return math.prod(self.grid[1:])

    @property
    def axes(self) -> dict[str, int]:
        """The sizes inside the tower that none of its inputs shows."""
        return {"tokens": self.item_tokens}

    @cached_property
    def digest(self) -> bytes:
        """Of all that its rows depend on, within one bundle."""
        digest = hashlib.sha256(repr((self.kind, self.grid, self.resized_size)).encode())
        for part in self.content():
            digest.update(part)
        return digest.digest()

    def content(self) -> Iterator[bytes]:
        """Overridden where the source is quicker to read than the tower's inputs are to make."""
        for inputs in self.tower_batches(1):
            yield from (array.tobytes() for array in inputs.values())

    @abstractmethod
    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        """Each has up to `most` items, and is made only when it is asked for."""
