"""Options for loading a bundle: its backends, devices, queue and caches."""

from pydantic import ByteSize, NonNegativeInt, ValidationError

from mmexport.runtime.bundle.contract import Record
from mmexport.runtime.errors import MMExportError, first_problem


class LoadOptions(Record):
    """The fields are `Pipeline`'s keywords, and the parameters of a Triton model's config."""

    target: str | None = None  # for a component whose own backend is not named
    tower_backend: str | None = None
    decoder_backend: str | None = None
    devices: tuple[int, ...] | None = None  # by default, the bundle's
    max_queue: NonNegativeInt = 256  # beyond those that are decoded together
    prefix_cache: ByteSize = ByteSize(256 * 10**6)  # beside the KV cache
    tower_cache: ByteSize = ByteSize(256 * 10**6)  # on the host

    @classmethod
    def of(cls, **given: object) -> "LoadOptions":
        """Checks a user's values. None is the default, and a size is bytes or text such as 1GB."""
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
        """For a process that answers one request, or that times the same one again and again."""
        return self.model_copy(update={"prefix_cache": 0, "tower_cache": 0})


UNCACHED = LoadOptions().without_caches()


def check_device_list(devices: object, given: str, example: str) -> None:
    numbers = list(devices) if isinstance(devices, list | tuple | range) else []
    are_numbers = all(isinstance(number, int) and number >= 0 for number in numbers)
    if not numbers or not are_numbers or len(set(numbers)) < len(numbers):
        raise MMExportError(f"{given}: list GPU numbers, each once, as in {example}")


def parse_devices(text: str | None) -> list[int] | None:
    """Reads a list such as `0,1`."""
    if text is None:
        return None
    numbers = [int(word) if word.strip().isdecimal() else -1 for word in text.split(",")]
    check_device_list(numbers, f"--devices is {text!r}", "0,1")
    return numbers
