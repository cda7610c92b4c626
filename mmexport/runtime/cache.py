"""The KV cache: one slot for each sequence, allocated once and updated in place."""

from mmexport.runtime.backends.memory import Tensor
from mmexport.runtime.manifest import Manifest, largest_sizes
from mmexport.runtime.prefill import PREFILL
from mmexport.runtime.runner import Runner


def cache_sizes(manifest: Manifest) -> dict[str, int]:
    """One slot for each sequence, however large a batch a profile would take."""
    return largest_sizes(manifest.decoder.profiles[PREFILL]) | {"batch": manifest.limits.max_batch}


class KVCache:
    def __init__(self, runner: Runner, manifest: Manifest) -> None:
        self._memory = runner.memory
        ports = runner.component.cache_ports
        whole = self._memory.allocate(
            (len(ports), *ports[0].shape_at(cache_sizes(manifest))),
            runner.backend.dtype_of(ports[0]),
        )
        self._tensors = {port.name: whole[index] for index, port in enumerate(ports)}

    def slots(self, first: int, count: int = 1) -> dict[str, Tensor]:
        """By port name."""
        return {name: tensor.rows(first, count) for name, tensor in self._tensors.items()}

    def move(self, source: int, destination: int, length: int) -> None:
        for tensor in self._tensors.values():
            for head in range(tensor.shape[1]):
                self._memory.copy(
                    tensor[destination][head].rows(0, length), tensor[source][head].rows(0, length)
                )

    def wipe(self, slot: int) -> None:
        """Stale rows are masked, but a masked NaN still leaks through attention."""
        for tensor in self._tensors.values():
            self._memory.zero(tensor[slot])
