"""The base classes of media processors and of the items that they plan, and shared helpers."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.bundle.components import Profile
from mmexport.runtime.bundle.preprocessing import Grid, Kind
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.io.embeddings import Embedded
from mmexport.runtime.utils import Array

TowerInputs = dict[str, Array]  # by port name
Values = Array | Tensor  # on the host, or on a GPU
Spec = TypeVar("Spec")


@dataclass(frozen=True)
class Span:
    """Consecutive media tokens, which take their positions from one grid."""

    grid: Grid
    time_step: float = 1


class PlannedMedia(ABC):
    """An image, video or recording with its sizes settled, so that limits apply before resizing."""

    kind: Kind = "image"
    grid: Grid  # tokens along time, height and width
    resized_size: tuple[int, int] = (0, 0)  # width, height
    tile_grid: tuple[int, int] = (0, 0)  # rows and columns, apart from the overview
    frames: int = 0  # of a video
    seconds_per_step: float = 0  # the duration of one step along a video's time axis
    step_seconds: Sequence[float] = ()  # the time of each step, if the prompt states them
    duration: float = 0

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def item_tokens(self) -> int:
        """The tower's output tokens for each batch item. Any past `tokens` in all are padding."""
        return math.prod(self.grid[1:])

    @property
    def axes(self) -> dict[str, int]:
        """The sizes of the tower's axes that no input's shape shows."""
        return {"tokens": self.item_tokens}

    @cached_property
    def digest(self) -> bytes:
        """A cache key: the hash of everything that the embeddings depend on, within one bundle."""
        digest = hashlib.sha256(repr((self.kind, self.grid, self.resized_size)).encode())
        for part in self.content():
            digest.update(part)
        return digest.digest()

    def content(self) -> Iterator[bytes]:
        """Yields the bytes to hash. Subclasses use the source media where that is quicker."""
        for inputs in self.tower_batches(1):
            yield from (array.tobytes() for array in inputs.values())

    @abstractmethod
    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        """Yields the tower's inputs lazily, in batches of up to `most` tiles, steps or windows."""


class Precomputed(PlannedMedia):
    """Saved embeddings, which skip the tower."""

    def __init__(self, saved: Embedded, grid: Grid, resized_size: tuple[int, int] = (0, 0)) -> None:
        self.kind, self.rows, self.seconds_per_step = saved.kind, saved.rows, saved.seconds_per_step
        self.grid, self.resized_size, self.duration = grid, resized_size, saved.duration

    def content(self) -> Iterator[bytes]:
        yield b"rows"
        yield self.rows.tobytes()

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        return iter(())


class Preprocessed(PlannedMedia):
    """Items of one size that transformers' processor has prepared, for the tower input `name`."""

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
                self._name: slice_rows(self._values, first, count),
            }
            if "angles" in inputs:
                inputs["angles"] = np.repeat(self._others["angles"], count, axis=0)
            yield inputs


# The media to run, and the token count and grid of each of the caller's items.
TensorPlan = tuple[list[PlannedMedia], list[tuple[int, Grid]]]


class Processor(ABC, Generic[Spec]):
    """Turns one kind of media into tokens. Nothing else looks at the type of its spec."""

    shorter_prompt: str  # the advice for a prompt that this media makes too long
    markers: tuple[str, ...] = ()  # tokens that take an embedding, beside the placeholder
    wrapper: tuple[str, ...] = ()  # tokens around a placeholder, which `prompt_text` writes again
    rows_as: Kind | None = None  # the kind whose placeholder takes the embeddings, if another's

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @abstractmethod
    def plan(self, item: Any, budget: int) -> PlannedMedia:
        """Settles an item's sizes. Video and audio are fitted to `budget` tokens, or refused."""

    def prompt_text(self, item: PlannedMedia, placeholder: str) -> str:
        """The text that stands for an item in a prompt, with one token for each embedding."""
        return placeholder * item.tokens

    def layout_texts(self) -> Iterable[str]:
        """All that `prompt_text` may write besides placeholders, for finding its control tokens."""
        return ()

    def spans(self, item: PlannedMedia) -> list[Span]:
        return [Span(item.grid)]

    @abstractmethod
    def profile(self, context: int, batch: int) -> Profile:
        """The tower's shape ranges. No item with more tokens than `context` reaches the tower."""

    def describe(self, media: Sequence[PlannedMedia]) -> dict[str, Array]:
        """The tensors that `restore` needs beside saved embeddings, with a row for every item."""
        return {}

    @abstractmethod
    def restore(self, saved: Embedded) -> Precomputed:
        """Recovers an item's sizes from what `describe` saved."""

    def output_grid(self, item: PlannedMedia) -> Grid:
        """An item's grid as `TowerOutput` reports it."""
        return item.grid


class TowerProcessor(Processor[Spec]):
    """The processor of a tower's main kind of media: images, or else audio."""

    @abstractmethod
    def probe_inputs(self) -> tuple[TowerInputs, dict[str, int]]:
        """The inputs and axis sizes of a synthetic item, as small as the tower takes."""

    @abstractmethod
    def plan_tensor(self, values: Values, grid_thw: Any) -> TensorPlan:
        """Plans the items in a tensor that transformers' processor has prepared."""


class ImageProcessor(TowerProcessor[Spec]):
    shorter_prompt = "lower --max-image-tokens"
    min_tokens = 1  # the lowest limit that `capped` takes
    splits_images = False  # whether an image's parts run separately, which bounds tower memory

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """The token count of the largest image."""

    @abstractmethod
    def capped(self, tokens: int) -> Spec:
        """The spec with an image limit below `max_tokens`, in the source processor's own terms."""

    @abstractmethod
    def page_scale(self, width: float, height: float) -> float:
        """The pixels for each point that give all the detail the model can use of a PDF's page."""

    def cap_source(self, image_processor: Any) -> None:
        """Lowers the settings of transformers' image processor to those of this spec."""


def saved_grid(
    saved: Embedded, name: str, grid: tuple[int, ...] | None, least: int
) -> tuple[int, ...]:
    if grid is None or min(grid) < least:
        raise MMExportError(
            f"{saved.label} has no usable {name}, which this model needs: "
            "encode it with this bundle"
        )
    return grid


def count_items(values: Values, shape: tuple[int, ...], grid_thw: Any) -> int:
    """How many items a preprocessed tensor holds, for a tower whose items all have this shape."""
    if grid_thw is not None:
        raise MMExportError("grid_thw does not apply: this tower takes items of one size")
    count = math.prod(values.shape[: -len(shape)])
    if values.shape[-len(shape) :] != shape or not count:
        expected = ", ".join(map(str, ("items", *shape)))
        raise MMExportError(
            f"the tensor has shape {values.shape}, and this tower takes ({expected})"
        )
    return count


def slice_rows(values: Values, start: int, count: int) -> Values:
    return values.rows(start, count) if isinstance(values, Tensor) else values[start:][:count]


def reshaped(values: Values, shape: tuple[int, ...]) -> Values:
    return values.front(shape) if isinstance(values, Tensor) else values.reshape(shape)
