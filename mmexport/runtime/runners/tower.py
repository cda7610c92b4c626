"""Runs the tower. Its embeddings stay on the device, where the decoder reads them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from mmexport.runtime.backends.base import HOST, LARGE_BYTES, Backend, Tensor
from mmexport.runtime.bundle.components import Component, has_few_shapes, largest_sizes
from mmexport.runtime.bundle.contract import ENCODE
from mmexport.runtime.errors import MMExportError, non_finite_error
from mmexport.runtime.media.processors.base import PlannedMedia, Precomputed, TowerInputs
from mmexport.runtime.runners.component import ComponentRunner, axis_sizes

Call = Callable[..., Any]  # calls its first argument with the others


def _call_here(function: Call, *arguments: object) -> Any:
    return function(*arguments)


def layer_rows(tower: Component, item: PlannedMedia, inputs: TowerInputs) -> int:
    """The sequence length inside the tower's layers, for each batch entry of `inputs`."""
    rows, sizes = tower.dimensions.rows, item.axes | axis_sizes(tower.ports, inputs)
    return sizes[rows] if isinstance(rows, str) else rows


class TowerRunner:
    def __init__(
        self, component: Component, load: Callable[[], ComponentRunner], reader: Backend
    ) -> None:
        """The embeddings go to the memory of `reader`, which need not be the tower's backend."""
        self._reader = reader
        self._output = component.ports["media_rows"]
        self._profile = component.profiles[ENCODE]
        self.max_items = self._profile["items"].max
        self._load = load

    @cached_property
    def runner(self) -> ComponentRunner:
        """The loaded tower. Loaded on first use: text and precomputed embeddings need none."""
        return self._load()

    def prepare(self) -> None:
        """Warm up each shape of a GPU tower with few shapes, so no request waits for kernels."""
        binding, memory = self.runner.binding(ENCODE), self.runner.last_memory
        if memory is not HOST and has_few_shapes(self._profile):
            for items in range(1, self.max_items + 1):
                binding.bind(largest_sizes(self._profile) | {"items": items}, {})
                binding.run({})
            memory.synchronize()

    def encode(
        self,
        media: Sequence[PlannedMedia],
        unread: int = 0,
        call: Call = _call_here,
        encode_item: Callable[[PlannedMedia, Tensor], None] | None = None,
        require_finite: bool = True,
    ) -> Tensor | None:
        """The embeddings of all media in order, skipping items within the first `unread` tokens.

        Returns None if all are skipped. Each item runs alone, so none can leak into another. A
        server passes `call`, which runs device work on its loop, and an `encode_item` that checks
        its cache first.
        """
        if unread >= sum(item.tokens for item in media):
            return None
        self._check_sizes(media)
        encode_item = encode_item or partial(self.encode_item, require_finite=require_finite)
        rows: Tensor = call(self.new_rows, media)
        end = 0
        for item in media:
            own, end = rows.rows(end, item.tokens), end + item.tokens
            if end > unread and isinstance(item, Precomputed):
                call(own.fill, item.rows)
            elif end > unread:
                encode_item(item, own)
        return rows

    def encode_item(
        self,
        item: PlannedMedia,
        rows: Tensor,
        batch: int | None = None,
        call: Call = _call_here,
        require_finite: bool = True,
        adapter: int = 0,
    ) -> None:
        """Fill `rows` with one item's embeddings, running `batch` tiles or windows at a time."""
        done = 0
        for inputs in item.tower_batches(batch or self.max_items):
            done = call(self.run, item, inputs, rows, done, require_finite, adapter)

    def new_rows(self, media: Sequence[PlannedMedia]) -> Tensor:
        shape = (sum(item.tokens for item in media), int(self._output.shape[-1]))
        return self._reader.memory.recycle(shape, self._reader.dtype_of(self._output))

    def _check_sizes(self, media: Sequence[PlannedMedia]) -> None:
        tokens = self._profile.get("tokens")
        for item in media:
            if tokens and not isinstance(item, Precomputed) and item.item_tokens > tokens.max:
                raise MMExportError(
                    f"the {item.kind} has {item.item_tokens:,} tokens, and this bundle's tower "
                    f"takes {tokens.max:,}: shrink it, or rebuild with a larger "
                    "--max-image-tokens and --max-context"
                )

    def run(
        self,
        item: PlannedMedia,
        inputs: TowerInputs,
        rows: Tensor,
        done: int,
        require_finite: bool,
        adapter: int,
    ) -> int:
        """Encode one batch into `rows`, after the first `done`. Returns the new count done."""
        runner = self.runner
        binding, sizes = runner.binding(ENCODE), item.axes | axis_sizes(runner.ports, inputs)
        binding.bind(sizes, {})
        tensors = binding.run({**inputs, **runner.adapters.masks([adapter])})
        kept = rows.rows(done, min(sizes["items"] * item.item_tokens, item.tokens - done))
        # Copied, not bound: an offset into `rows` need not have TensorRT's alignment.
        kept.fill(tensors["media_rows"].front(kept.shape))
        if require_finite and not tensors["finite"].read().all():
            raise non_finite_error(runner.component.name)
        for name, tensor in tensors.items():
            if tensor.nbytes >= LARGE_BYTES and name not in runner.adapter_weights:
                tensor.memory.discard(tensor)
        return done + kept.shape[0]
