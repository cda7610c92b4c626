"""The names of a Triton model's files, inputs and outputs. Imports no Triton module."""

from typing import NamedTuple

from mmexport.runtime.bundle.contract import Record
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.preprocessing import KINDS
from mmexport.runtime.enums import Target

BUNDLE, CONTENTS_FILE = "bundle", "contents.json"
TOWER_SUFFIX = "_tower"  # ends the name of a native tower's Triton model


class Contents(Record):
    """The schema of `contents.json`: what an exported Triton model needs in order to run."""

    native_tower: Target | None = None  # the target that the tower's Triton model was made from
    requirements: tuple[str, ...]  # for pip
    tensorrt: str | None = None  # the version that built its `tensorrt` engines
    uses_gpu: bool


class TritonPort(NamedTuple):
    name: str
    data_type: str
    dims: tuple[int, ...]


PROMPT_INPUTS = [
    *(TritonPort(name, "STRING", (1,)) for name in ("text_input", "messages")),
    *(TritonPort(kind, "STRING", (-1,)) for kind in KINDS),
]
# Each is returned if the request sets `return_NAME`.
EXTRA_OUTPUTS = [
    TritonPort("finish_reason", "STRING", (-1,)),
    TritonPort("cumulative_logprob", "FP32", (-1,)),
    TritonPort("logprobs", "STRING", (-1,)),
    TritonPort("num_input_tokens", "UINT32", (1,)),
    TritonPort("num_output_tokens", "UINT32", (-1,)),
]
SWITCHES = ("stream", "exclude_input_in_output", *(f"return_{each.name}" for each in EXTRA_OUTPUTS))
STATES = ("query_states", "direct_states", "final_hidden_states")


def ports_of(manifest: Manifest) -> tuple[list[TritonPort], list[TritonPort]]:
    """The Triton model's inputs, which are all optional, and its outputs."""
    if manifest.gives_states:
        return PROMPT_INPUTS, [TritonPort(name, "FP32", (-1, -1)) for name in STATES]
    settings = [TritonPort("sampling_parameters", "STRING", (1,))]
    settings += [TritonPort(name, "BOOL", (1,)) for name in SWITCHES]
    return PROMPT_INPUTS + settings, [TritonPort("text_output", "STRING", (-1,)), *EXTRA_OUTPUTS]
