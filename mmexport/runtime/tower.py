"""Running the tower. Its rows stay in the backend's memory, where the decoder reads them."""

from collections.abc import Sequence

from mmexport.runtime.backends.memory import Tensor
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.media.planned import PlannedImage
from mmexport.runtime.runner import Runner, axis_sizes

PROFILE = "encode"


class TowerRunner:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._max_items = runner.component.profiles[PROFILE]["items"].max

    def encode(self, images: Sequence[PlannedImage], require_finite: bool = True) -> Tensor | None:
        """[rows, hidden] for all the images in order. Each image runs alone, so none can leak."""
        if not images:
            return None
        output = self.runner.ports["media_rows"]
        shape = (sum(image.tokens for image in images), int(output.shape[-1]))
        rows = self.runner.memory.allocate(shape, self.runner.backend.dtype_of(output))
        start = 0
        for image in images:
            inputs = image.tower_inputs()
            items = image.grid[0]
            for first in range(0, items, self._max_items):
                some = {name: inputs[name][first : first + self._max_items] for name in inputs}
                sizes = axis_sizes(self.runner.ports, some) | {"tokens": image.tokens // items}
                self.runner.bind(PROFILE, sizes, {})
                tensors = self.runner.run(PROFILE, some)
                if require_finite and not self.runner.memory.read(tensors["finite"])[0].all():
                    raise non_finite_error(self.runner.component.name)
                encoded = tensors["media_rows"]
                count = encoded.shape[0] * encoded.shape[1]
                # Copied, not bound: an offset into `rows` need not have TensorRT's alignment.
                self.runner.memory.copy(rows.rows(start, count), encoded)
                start += count
        return rows
