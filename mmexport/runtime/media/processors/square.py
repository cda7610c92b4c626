"""Stretches an image to a tower's one fixed size."""

from collections.abc import Iterator
from typing import Any

from mmexport.runtime.bundle.components import Profile, Range
from mmexport.runtime.bundle.preprocessing import Grid, Square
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
)
from mmexport.runtime.media.processors.image_ops import normalise, resize, sample_image


class SquareProcessor(ImageProcessor[Square]):
    shorter_prompt = "shorten the prompt"

    def __init__(self, spec: Square) -> None:
        super().__init__(spec)
        self.markers = self.wrapper = spec.markers or ()
        self.min_tokens = spec.tokens

    def plan(self, item: Picture, budget: int) -> PlannedMedia:
        return SquareImage(self.spec, item)

    def page_scale(self, width: float, height: float) -> float:
        return self.spec.size[0] / min(width, height)

    def prompt_text(self, item: PlannedMedia, placeholder: str) -> str:
        text = placeholder * (item.tokens - len(self.markers))
        return text.join(self.markers) if self.markers else text

    @property
    def max_tokens(self) -> int:
        return self.spec.tokens

    def capped(self, tokens: int) -> Square:
        raise MMExportError(
            f"--max-image-tokens is {tokens}, and every image of this model takes {self.max_tokens}"
        )

    def profile(self, context: int, batch: int) -> Profile:
        least, whole = ({"bands": n} | self.spec.axes_of(n) for n in (1, self.spec.side))
        axes = {axis: Range.up_to(least[axis], size, size) for axis, size in whole.items()}
        return {"items": Range.up_to(1, batch, batch)} | axes

    def probe_inputs(self) -> tuple[TowerInputs, dict[str, int]]:
        """Probes with the top band of an image only, since a whole one takes minutes on a CPU."""
        inputs = next(SquareImage(self.spec, sample_image()).tower_batches(1))
        return {"pixels": inputs["pixels"][:, :, :1]}, self.spec.axes_of(1)

    def restore(self, saved: Embedded) -> Precomputed:
        return Precomputed(saved, (1, 1, self.spec.tokens), self.spec.size)

    def plan_tensor(self, values: Values, grid_thw: Any) -> TensorPlan:
        spec = self.spec
        count = count_items(values, (3, *spec.size), grid_thw)
        bands = reshaped(values, (count, 3, spec.side, spec.token_edge, spec.size[0]))
        images = Preprocessed("pixels", bands, (count, 1, spec.tokens), {}, spec.axes_of(spec.side))
        return [images], [(spec.tokens, self.output_grid(images))] * count

    def output_grid(self, item: PlannedMedia) -> Grid:
        return 1, self.spec.side, self.spec.side


class SquareImage(PlannedMedia):
    def __init__(self, spec: Square, image: Picture) -> None:
        self._spec, self._image = spec, image
        self.grid = (1, 1, spec.tokens)
        self.resized_size = spec.size

    @property
    def axes(self) -> dict[str, int]:
        return self._spec.axes_of(self._spec.side)

    def content(self) -> Iterator[bytes]:
        return pixels_of(self._image)

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        spec, image = self._spec, rendered(self._image)
        planes = normalise(resize(image, self.resized_size, spec.pixels), spec.pixels)
        yield {"pixels": planes.reshape(1, 3, spec.side, spec.token_edge, -1)}
