"""The names and numbers that are part of the bundle format, though no manifest states them."""

from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
)

# Ports of a stage that reads only the start of the cache: the numbers of the rows that it reads...
CACHE_ROWS = "cache_rows"
# ...and, if it cannot write there, the stem of the output that the runtime appends for it.
NEW_ROWS = "new_rows"


BLOCK = 64  # inputs that share a 4-bit scale: the smallest that TensorRT 10 documents

ENCODE = "encode"

PREFILL = "prefill"

DECODE = "decode"

# How near each row came to another choice of experts. It explains differences, and is not judged.
ROUTING_MARGIN = "routing_margin"

TEXT_ROW = -1
FIRST_QUERY_ROW = -2  # and downwards


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def added_later(default: Any) -> Any:
    """A field that 0.1 lacks. It is written only when used, since 0.1 refuses unknown keys."""
    return Field(default, exclude_if=lambda value: value == default)
