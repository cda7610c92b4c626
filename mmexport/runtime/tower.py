"""Running the tower. Its rows stay in the backend's memory, where the decoder reads them."""

from collections.abc import Callable, Sequence
from functools import cached_property

from mmexport.runtime.backends.interface import Backend
from mmexport.runtime.backends.memory import Tensor
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.manifest import Component
from mmexport.runtime.media.embeddings import Precomputed
from mmexport.runtime.media.planned import PlannedMedia
from mmexport.runtime.runner import Runner, axis_sizes

PROFILE = "encode"


class TowerRunner:
    def __init__(self, backend: Backend, component: Component, load: Callable[[], Runner]) -> None:
        self._backend = backend
        self._output = component.ports["media_rows"]
        self.max_items = component.profiles[PROFILE]["items"].max
        self._load = load

    @cached_property
    def runner(self) -> Runner:
        """Loaded on first use, since text and embeddings need no tower."""
        return self._load()

    def encode(self, media: Sequence[PlannedMedia], require_finite: bool = True) -> Tensor | None:
        """[rows, hidden] for all the media in order. Each runs alone, so none can leak."""
        if not media:
            return None
        shape = (sum(item.tokens for item in media), int(self._output.shape[-1]))
        rows = self._backend.memory.allocate(shape, self._backend.dtype_of(self._output))
        start = 0
        for item in media:
            own = rows.rows(start, item.tokens)
            if isinstance(item, Precomputed):
                self._backend.memory.write(own, item.rows)
            else:
                self._run(item, own, require_finite)
            start += item.tokens
        return rows

    def _run(self, item: PlannedMedia, rows: Tensor, require_finite: bool) -> None:
        runner, start = self.runner, 0
        for inputs in item.tower_batches(self.max_items):
            sizes = axis_sizes(runner.ports, inputs) | {"tokens": item.item_tokens}
            runner.bind(PROFILE, sizes, {})
            tensors = runner.run(PROFILE, inputs)
            if require_finite and not runner.memory.read(tensors["finite"])[0].all():
                raise non_finite_error(runner.component.name)
            kept = rows.rows(start, min(sizes["items"] * item.item_tokens, item.tokens - start))
            # Copied, not bound: an offset into `rows` need not have TensorRT's alignment.
            runner.memory.copy(kept, tensors["media_rows"].front(kept.shape))
            start += kept.shape[0]
