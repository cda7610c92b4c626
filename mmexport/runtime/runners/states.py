"""The states of recurrent layers: one slot for each sequence, beside its KV cache.

Every token changes a state, and none can be taken back. So a state is zeroed before a sequence
starts, no run on it may be repeated, and only a copy can reuse a prefix or undo a draft.
"""

from collections.abc import Iterator, Sequence

from mmexport.runtime.backends.base import LoadedStage, Tensor


class States:
    """Holds nothing for a model without recurrent layers."""

    def __init__(self, stages: Sequence[LoadedStage], slots: int) -> None:
        self._loaded = stages
        self._stages = [
            {
                port.name: loaded.backend.memory.allocate(
                    port.shape_at({"batch": slots}), loaded.backend.dtype_of(port)
                )
                for port in loaded.stage.state_ports
            }
            for loaded in stages
        ]
        self.slot_bytes = sum(tensor.nbytes for tensor in self._of(0))

    def like(self, slots: int) -> "States":
        return States(self._loaded, slots)

    def tensors(self, stage: int, count: int) -> dict[str, Tensor]:
        """A stage's first `count` slots, by port name. Later ones may lack TensorRT's alignment."""
        return {name: tensor.rows(0, count) for name, tensor in self._stages[stage].items()}

    def fill(self, slot: int, source: "States", source_slot: int = 0) -> None:
        for ours, theirs in zip(self._of(slot), source._of(source_slot), strict=True):
            ours.fill(theirs)

    def zero(self, slot: int) -> None:
        for tensor in self._of(slot):
            tensor.memory.zero(tensor)

    def _of(self, slot: int) -> Iterator[Tensor]:
        return (tensor[slot] for stage in self._stages for tensor in stage.values())
