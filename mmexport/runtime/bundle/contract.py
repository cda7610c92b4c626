"""Names and numbers of the bundle format that no manifest states, and the schema's base class.

The names of all ports and axes are part of the format too. `tests/released/` records them.
"""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

# Profiles: the tower's, and the decoder's. `verify` adds a few tokens to each of several sequences.
ENCODE, PREFILL, VERIFY, DECODE = "encode", "prefill", "verify", "decode"
MOST_DRAFT_TOKENS = 7

# The input of a stage that reads only a window of the KV cache: the window's position indices.
CACHE_ROWS = "cache_rows"
# Name prefix of the output with new keys and values, for a stage that cannot write the KV cache.
NEW_ROWS = "new_rows"
# Put before a recurrent state's name, for the output of a stage that cannot write that state.
NEW_STATE = "new_state."
# An input and its axis, whose size tells an engine's recurrent layers which profile they are in.
FORM, FORM_SIZES = "form", {DECODE: 1, PREFILL: 2, VERIFY: 3}
# The inputs that say which tokens the head scores: by their index in the run, and by sequence.
# In format 1 it scores each sequence's last.
SCORED_ROWS, SCORED_SLOTS = "scored_rows", "scored_slots"
# The input that is 0 for the padding after a sequence's tokens, which must change no state.
TOKEN_MASK = "token_mask"
# A decoder's normalised hidden states, and the input where its drafter takes them.
HIDDEN_STATES, SOURCE_STATES = "hidden_states", "source_states"
# The output that tells how near each token came to other experts. Probes do not compare it.
ROUTING_MARGIN = "routing_margin"

# In the input `merge_index`: a text token, and the first learned query. Later queries count down.
TEXT_ROW, FIRST_QUERY_ROW = -1, -2

KERNELS = "mmexport.cpu"  # the ONNX domain of the operators that our CPU kernels run
BLOCK = 64  # input channels that share a 4-bit scale: the fewest that TensorRT 10 documents


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    first_format: ClassVar[int] = 1


def added_later(default: Any) -> Any:
    """A field of format 2. It is left out at its default, so that format 1 may still do."""
    return Field(default, exclude_if=lambda value: value == default)


def format_of(value: object) -> int:
    """The oldest format that can hold a record and all that is in it."""
    if isinstance(value, dict | tuple):
        return max(map(format_of, value.values() if isinstance(value, dict) else value), default=1)
    if not isinstance(value, Record):
        return 1
    fields = type(value).model_fields
    is_later = any((skip := fields[name].exclude_if) and not skip(each) for name, each in value)
    return max(2 if is_later else value.first_format, format_of(dict(value)))
