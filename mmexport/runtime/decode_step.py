"""A decode step at fixed shapes and addresses, which a GPU replays from one call."""

from collections.abc import Iterable, Mapping
from functools import partial

from mmexport.runtime.backends.interface import Work
from mmexport.runtime.backends.memory import Array, Tensor
from mmexport.runtime.binding import Leg
from mmexport.runtime.cache import Slots
from mmexport.runtime.runner import Runner

DECODE = "decode"
RESULTS = ("top_logits", "top_ids", "log_sum_exp", "finite")

Mirrored = list[tuple[Tensor, Array]]


def _queue(leg: Leg, uploads: Mirrored, downloads: Mirrored) -> None:
    memory = leg.backend.memory
    for tensor, mirror in uploads:
        memory.upload(tensor, mirror)
    leg.run()
    for tensor, mirror in downloads:
        memory.download(mirror, tensor)


class DecodeStep:
    """Fill `inputs`, call `run`, and read `results`: all are host arrays that never move."""

    def __init__(
        self,
        runner: Runner,
        profile: str,
        batch: int,
        slots: Slots,
        inputs: Iterable[str],
        given: Mapping[str, Tensor],
    ) -> None:
        self.binding = binding = runner.binding_to_capture(profile)
        binding.bind({"batch": batch, "sequence": 1, "media": 1}, given, slots)
        self._memory = runner.last_memory
        self.inputs, self.results = self._mirrors(inputs), self._mirrors(RESULTS)
        self._works: list[Work] = [
            partial(_queue, leg, self._on(leg, self.inputs), self._on(leg, self.results))
            for leg in binding.legs
        ]
        self._launches: list[Work] | None = None

    def run(self) -> None:
        if self._launches is None:
            self._launches = self._capture()
        for leg, launch in zip(self.binding.legs, self._launches, strict=True):
            leg.receive()
            launch()
        self.binding.append_rows(self.inputs["past_lengths"])
        self._memory.synchronize()

    def _capture(self) -> list[Work]:
        """A first run does set-up that cannot be captured. Repeating a step changes nothing."""
        legs, launches = self.binding.legs, []
        capturable = [all(each.is_capturable() for each in leg.executions) for leg in legs]
        if not any(capturable):
            return self._works
        for leg, work, is_capturable in zip(legs, self._works, capturable, strict=True):
            leg.receive()
            work()  # on every leg, since a later one writes its cache where an earlier one says
            leg.backend.memory.synchronize()
            launches.append(leg.backend.capture(work) if is_capturable else work)
        return launches

    def _mirrors(self, names: Iterable[str]) -> dict[str, Array]:
        tensors = self.binding.tensors
        return {name: tensors[name].memory.mirror(tensors[name]) for name in names}

    def _on(self, leg: Leg, mirrors: Mapping[str, Array]) -> Mirrored:
        pairs = ((self.binding.tensors[name], mirror) for name, mirror in mirrors.items())
        return [(tensor, mirror) for tensor, mirror in pairs if tensor.memory is leg.backend.memory]
