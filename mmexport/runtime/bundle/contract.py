"""The names and numbers that are part of the bundle format, though no manifest states them.

So are the names of all ports and axes, which `tests/released/` records.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

# Profiles: the tower's, and the decoder's two.
ENCODE, PREFILL, DECODE = "encode", "prefill", "decode"

# The input of a stage that reads only a window of the KV cache: the numbers of the window's rows.
CACHE_ROWS = "cache_rows"
# How the output's name begins that the runtime appends to the cache, for a stage that cannot.
NEW_ROWS = "new_rows"
# The output that tells how near each token came to another choice of experts. It is not judged.
ROUTING_MARGIN = "routing_margin"

# In the input `merge_index`: a text token, and the first learned query. Later queries count down.
TEXT_ROW, FIRST_QUERY_ROW = -1, -2

BLOCK = 64  # inputs that share a 4-bit scale: the smallest that TensorRT 10 documents


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def added_later(default: Any) -> Any:
    """A field that 0.1 lacks. It is written only when used, since 0.1 refuses unknown keys."""
    return Field(default, exclude_if=lambda value: value == default)
