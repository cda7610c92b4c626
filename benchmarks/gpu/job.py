"""What every step is given, and the files by which steps hand on their results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmexport.calibration.samples import PROMPT
from mmexport.export.options import LimitOptions
from mmexport.runtime.bundle.contract import Record
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision
from mmexport.runtime.inputs.messages import Messages, single_question

# What a step has found, as it goes. A list adds to the earlier one of its name.
Facts = Iterator[dict[str, Any]]


class Job(Record):
    checkpoint: str
    image: Path
    dtype: Precision
    max_image_tokens: int
    contexts: tuple[int, ...]
    batches: tuple[int, ...]
    new_tokens: int
    runs: int
    scratch: Path

    @property
    def source(self) -> Source:
        return Source(model=self.checkpoint)

    @property
    def messages(self) -> Messages:
        return single_question(PROMPT, [{"image": str(self.image)}])

    @property
    def longest_answer(self) -> int:
        """Requests start a step apart, and the first must not end before the last has begun."""
        return self.new_tokens + max(self.batches) + 1

    @property
    def exported(self) -> Path:
        """A bundle without engines, from which each backend builds its own."""
        return self.scratch / "exported"

    @property
    def expected(self) -> Path:
        return self.scratch / "expected.npz"

    def limits(self, context: int) -> LimitOptions:
        return LimitOptions(context, max(self.batches), self.max_image_tokens)
