"""Stretching an image to a tower's one size."""

from collections.abc import Iterator

from PIL import Image

from mmexport.runtime.bundle.preprocessing import Square
from mmexport.runtime.media.io.image import pixels_of
from mmexport.runtime.media.processors.base import PlannedMedia, TowerInputs
from mmexport.runtime.media.processors.image_ops import normalise, resize


class SquareImage(PlannedMedia):
    def __init__(self, spec: Square, image: Image.Image) -> None:
        self._spec, self._image = spec, image
        self.grid = (1, 1, spec.tokens)
        self.resized_size = spec.size

    @property
    def axes(self) -> dict[str, int]:
        return self._spec.axes_of(self._spec.side)

    def content(self) -> Iterator[bytes]:
        return pixels_of(self._image)

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        spec = self._spec
        planes = normalise(resize(self._image, self.resized_size, spec.pixels), spec.pixels)
        yield {"pixels": planes.reshape(1, 3, spec.side, spec.token_edge, -1)}
