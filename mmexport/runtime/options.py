"""Options for loading a bundle: its backends, devices, queue, caches and drafts."""

from pydantic import ByteSize, Field, NonNegativeInt, ValidationError

from mmexport.runtime.bundle.contract import MOST_DRAFT_TOKENS, Record
from mmexport.runtime.errors import MMExportError, first_problem


class LoadOptions(Record):
    """How to load a bundle. The fields are `Pipeline`'s keywords and Triton's parameters."""

    target: str | None = None  # for a component whose own backend is not named
    tower_backend: str | None = None
    decoder_backend: str | None = None
    devices: tuple[int, ...] | None = None  # by default, the bundle's
    max_queue: NonNegativeInt = 256  # requests that may wait, beyond a full batch
    prefix_cache: ByteSize = ByteSize(256 * 10**6)  # in the same memory as the KV cache
    tower_cache: ByteSize = ByteSize(256 * 10**6)  # in host memory
    draft_tokens: int | None = Field(None, ge=0, le=MOST_DRAFT_TOKENS)  # the most to try in a pass

    @classmethod
    def of(cls, **given: object) -> "LoadOptions":
        """Validate a user's options. None means the default; a size is bytes or text like 1GB."""
        if (devices := given.get("devices")) is not None:
            check_device_list(devices, f"devices is {devices!r}", "[0, 1]")
        try:
            options = cls.model_validate({k: v for k, v in given.items() if v is not None})
        except ValidationError as error:
            raise MMExportError(first_problem(error)) from error
        for name in ("prefix_cache", "tower_cache"):
            if 0 < (size := getattr(options, name)) < 1000:
                raise MMExportError(f"{name} is {size} bytes: give 0, or a size such as 256MB")
        return options

    def without_caches(self) -> "LoadOptions":
        """A copy with both caches off, for a single request or for timing a repeated one."""
        return self.model_copy(update={"prefix_cache": 0, "tower_cache": 0})


# For checks and timings, which want the same work for each request and token.
UNCACHED = LoadOptions(draft_tokens=0).without_caches()


def check_device_list(devices: object, given: str, example: str) -> None:
    numbers = list(devices) if isinstance(devices, list | tuple | range) else []
    are_numbers = all(isinstance(number, int) and number >= 0 for number in numbers)
    if not numbers or not are_numbers or len(set(numbers)) < len(numbers):
        raise MMExportError(f"{given}: list GPU numbers, each once, as in {example}")


def parse_devices(text: str | None) -> list[int] | None:
    """Parse a `--devices` list such as `0,1`."""
    if text is None:
        return None
    numbers = [int(word) if word.strip().isdecimal() else -1 for word in text.split(",")]
    check_device_list(numbers, f"--devices is {text!r}", "0,1")
    return numbers
