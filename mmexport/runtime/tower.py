"""`Tower`: the public way to run a tower by itself, inside another program's model."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from mmexport.runtime.backends.base import HOST, Memory, Tensor, host_view
from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.backends.dlpack import DLPackTensor, borrow
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.preprocessing import Grid
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.calls import Call, CancelToken, LoadedModel
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_parts
from mmexport.runtime.media.io.embeddings import Embedded, fingerprint_of
from mmexport.runtime.media.processors.base import PlannedMedia, TowerInputs
from mmexport.runtime.media.processors.registry import Processors
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.utils import Array

_PER_ITEM = ("pixels", "angles")  # the tower's other inputs depend only on the image size

__all__ = ["Tower", "TowerOutput"]


class ImageBatch(PlannedMedia):
    """Images of one size that run as a batch. Their embeddings follow one another."""

    def __init__(self, images: Sequence[PlannedMedia]) -> None:
        self._images = images
        self.grid = (len(images), *images[0].grid[1:])

    @property
    def axes(self) -> dict[str, int]:
        return self._images[0].axes

    def tower_batches(self, most: int) -> Iterator[TowerInputs]:
        for first in range(0, len(self._images), most):
            each = [next(image.tower_batches(1)) for image in self._images[first:][:most]]
            names = [name for name in _PER_ITEM if name in each[0] and len(each) > 1]
            yield each[0] | {name: np.concatenate([one[name] for one in each]) for name in names}


def batched(media: Sequence[PlannedMedia]) -> tuple[list[PlannedMedia], list[int]]:
    """Batch images of equal size. Returns what to run, and `media`'s indices in that order."""
    groups: dict[object, list[int]] = {}
    for index, item in enumerate(media):
        is_single = item.kind == "image" and item.grid[0] == 1
        groups.setdefault(item.grid if is_single else index, []).append(index)
    runs = [
        ImageBatch([media[index] for index in group]) if len(group) > 1 else media[group[0]]
        for group in groups.values()
    ]
    return runs, [index for group in groups.values() for index in group]


@dataclass(frozen=True)
class TowerOutput:
    """One media item's embeddings and grid. `docs/tower.md` describes the fields."""

    rows: Array | DLPackTensor
    grid: Grid
    fingerprint: Array | None = field(default=None, repr=False)


class Tower(LoadedModel):
    """A bundle's vision or audio encoder and its projector. Thread-safe."""

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        backend: str | None = None,
        device: int | None = None,
    ) -> None:
        opened = Bundle.open(bundle)
        opened = opened.on_devices(opened.manifest.devices[:1])  # a caller's stream has one GPU
        options = LoadOptions.of(
            tower_backend=backend, devices=None if device is None else [device]
        )
        super().__init__(Executor.load(opened, options, decoder=False))
        self._manifest, self._processors = opened.manifest, Processors(opened.manifest.media)
        self._fingerprint = fingerprint_of(opened.manifest)
        self._lock = threading.Lock()

    @property
    def backend(self) -> str:
        """The target that runs the tower."""
        return str(self._selected.tower)

    def __call__(
        self,
        inputs: Any,
        grid_thw: Any = None,
        *,
        stream: Any = None,
        timeout: float | None = None,
        cancel: CancelToken | None = None,
    ) -> list[TowerOutput]:
        """Encode a list of media, or one tensor from the source model's own processor."""
        may_stop = timeout is not None or cancel is not None
        with closing(Call(self, timeout, cancel)) as call:
            return call.run(partial(self._encode, inputs, grid_thw, stream, call.ticket, may_stop))

    async def acall(
        self,
        inputs: Any,
        grid_thw: Any = None,
        *,
        stream: Any = None,
        timeout: float | None = None,
        cancel: CancelToken | None = None,
    ) -> list[TowerOutput]:
        """A call for asyncio. Cancelling its task stops the work."""
        with closing(Call(self, timeout, cancel)) as call:
            return await call.arun(
                partial(self._encode, inputs, grid_thw, stream, call.ticket, True)
            )

    @property
    def _memory(self) -> Memory:
        return self._executor.tower.runner.last_memory

    def _encode(
        self, inputs: Any, grid_thw: Any, stream: Any, ticket: Ticket, may_stop: bool
    ) -> list[TowerOutput]:
        is_tensor = hasattr(inputs, "__dlpack__") and getattr(inputs, "dtype", None) != np.uint8
        if is_tensor:
            with ticket.holding(self._lock), self._on(stream):
                runs, items = self._plan_tensor(inputs, grid_thw)
                return self._cut(self._run(runs, ticket, may_stop), items)
        if grid_thw is not None:
            raise MMExportError("grid_thw goes with a preprocessed tensor, not with media")
        media = self._plan(inputs if isinstance(inputs, list | tuple) else [inputs])
        runs, order = batched(media)
        with ticket.holding(self._lock), self._on(stream):
            rows = self._run(runs, ticket, may_stop)
        grids = [self._processors.by_kind[item.kind].output_grid(item) for item in media]
        outputs = self._cut(rows, [(media[index].tokens, grids[index]) for index in order])
        return [output for _, output in sorted(zip(order, outputs, strict=True))]

    def _run(self, runs: Sequence[PlannedMedia], ticket: Ticket, may_stop: bool) -> Tensor | None:
        def checked(run: Callable[..., int], *arguments: object) -> int:
            ticket.check()
            return run(*arguments)

        # On a CPU, a batch is no faster than its tiles one by one, between which a call can stop.
        runner, batch = self._executor.tower, 1 if may_stop and self._memory is HOST else None
        return runner.encode(
            runs, encode_item=partial(runner.encode_item, batch=batch, call=checked)
        )

    def _plan_tensor(
        self, tensor: Any, grid_thw: Any
    ) -> tuple[Sequence[PlannedMedia], Sequence[tuple[int, Grid]]]:
        values = borrow(tensor, self._memory)
        if values.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
            raise MMExportError(
                f"the tensor is {values.dtype}: preprocessed values are floating-point, and "
                "images go in a list"
            )
        return self._processors.tower.plan_tensor(values, grid_thw)

    def _plan(self, sources: Sequence[object]) -> list[PlannedMedia]:
        manifest, media = self._manifest, []
        kinds, context = manifest.media.kinds, manifest.limits.max_context
        parts = {
            f"inputs[{index}]": source if isinstance(source, Mapping) else {kinds[0]: source}
            for index, source in enumerate(sources)
        }
        for index, item in enumerate(read_parts(parts)):
            if isinstance(item, str | Embedded):
                raise MMExportError(f"inputs[{index}] is not {' or '.join(kinds)}")
            # Items are planned one at a time, so that a conversation's limits do not apply.
            media += self._processors.plan([item], manifest.row_width, context)
        return media

    def _on(self, stream: Any) -> AbstractContextManager[None]:
        if stream is None:
            return nullcontext()
        if not isinstance(self._memory, CudaMemory):
            raise MMExportError(f"a stream was given, and this tower runs on {self.backend}")
        # torch and CuPy keep the handle under these names.
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        try:
            return self._memory.on_stream(int(handle))
        except (TypeError, ValueError) as error:
            raise MMExportError(
                f"stream is {stream!r}: give a CUDA stream or its handle"
            ) from error

    def _cut(self, rows: Tensor | None, items: Sequence[tuple[int, Grid]]) -> list[TowerOutput]:
        if rows is None:
            return []
        starts = accumulate((count for count, _ in items), initial=0)
        share = host_view if rows.memory is HOST else DLPackTensor
        return [
            TowerOutput(share(rows.rows(start, count)), grid, self._fingerprint.copy())
            for start, (count, grid) in zip(starts, items, strict=False)
        ]
