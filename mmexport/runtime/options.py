"""Options for loading a bundle: its backends, devices, queue and caches."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ByteSize, NonNegativeInt, ValidationError

from mmexport.runtime.bundle.contract import Record
from mmexport.runtime.errors import MMExportError, first_problem


class Capacity(Record):
    max_queue: NonNegativeInt = 256  # beyond those that are decoded together
    prefix_cache: ByteSize = ByteSize(256 * 10**6)  # beside the KV cache
    tower_cache: ByteSize = ByteSize(256 * 10**6)  # on the host

    @classmethod
    def of(cls, **given: int | str | None) -> "Capacity":
        """A size is a number of bytes, or text such as 1GB. None stands for the default."""
        try:
            capacity = cls.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as error:
            raise MMExportError(first_problem(error)) from error
        for name, size in capacity:
            if name != "max_queue" and size and not size >= 1000:
                raise MMExportError(f"{name} is {size} bytes: give 0, or a size such as 256MB")
        return capacity


UNCACHED = Capacity(prefix_cache=ByteSize(0), tower_cache=ByteSize(0))


@dataclass(frozen=True)
class Wishes:
    """What the user has named. `target` stands for a backend that is left out."""

    target: str | None = None
    tower: str | None = None
    decoder: str | None = None
    devices: Sequence[int] | None = None
