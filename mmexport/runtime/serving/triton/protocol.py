"""A Triton model's files, inputs and outputs, and how it answers. No Triton module is needed."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmexport.runtime.bundle.contract import Record
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.preprocessing import KINDS
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.inputs.json_requests import parse_json, parse_object
from mmexport.runtime.inputs.messages import INLINE, Turn, read_messages, read_parts
from mmexport.runtime.inputs.prompt import Conversation, RawPrompt
from mmexport.runtime.result import Delta, Logprob, Result
from mmexport.runtime.sampling.params import template_of
from mmexport.runtime.serving.service import Service
from mmexport.runtime.utils import Array

BUNDLE, CONTENTS_FILE = "bundle", "contents.json"
TOWER_SUFFIX = "_tower"  # ends the name of a native tower's Triton model
FRONT_SUFFIX = "_infer"  # and that of the model for plain inference
ADAPTERS = "adapters"  # a version's folder of them, each under its name
_BASE64 = re.compile(rb"(data:[^,]*,)?[\w+/=\s-]*")

Arrays = Mapping[str, Array]
_DTYPES = {"STRING": np.object_, "FP32": np.float32, "UINT32": np.uint32}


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
TEXT_OUTPUT = TritonPort("text_output", "STRING", (-1,))
# Each is returned if the request sets `return_NAME`.
EXTRA_OUTPUTS = [
    TritonPort("finish_reason", "STRING", (-1,)),
    TritonPort("cumulative_logprob", "FP32", (-1,)),
    TritonPort("logprobs", "STRING", (-1,)),
    TritonPort("num_input_tokens", "UINT32", (1,)),
    TritonPort("num_output_tokens", "UINT32", (-1,)),
    TritonPort("reasoning", "STRING", (-1,)),
    TritonPort("language", "STRING", (-1,)),
]
TOOL_CALLS = TritonPort("tool_calls", "STRING", (-1,))  # in the last response, if there are tools
SWITCHES = ("stream", "exclude_input_in_output", *(f"return_{each.name}" for each in EXTRA_OUTPUTS))
STATES = ("query_states", "direct_states", "final_hidden_states")


def ports_of(manifest: Manifest) -> tuple[list[TritonPort], list[TritonPort]]:
    """The Triton model's inputs, which are all optional, and its outputs."""
    if manifest.gives_states:
        return PROMPT_INPUTS, [TritonPort(name, "FP32", (-1, -1)) for name in STATES]
    settings = [TritonPort("sampling_parameters", "STRING", (1,))]
    settings += [TritonPort(name, "BOOL", (1,)) for name in SWITCHES]
    return PROMPT_INPUTS + settings, [TEXT_OUTPUT, *EXTRA_OUTPUTS, TOOL_CALLS]


def answer(
    service: Service,
    inputs: Arrays,
    parameters: str,
    send: Callable[[Arrays], None],
    ticket: Ticket,
) -> Arrays:
    """Answers one request: returns the last response, and passes any earlier ones to `send`.

    `parameters` is the JSON of the request's own parameters.
    """
    model = service.model
    if model.manifest.gives_states:
        states = model.encode(_conversation(inputs), ticket)
        return {name: states[name] for name in STATES}
    fields = parse_object(
        _text(inputs, "sampling_parameters") or parameters or "{}", "the settings"
    )
    on = {name: bool(inputs[name].item()) for name in SWITCHES if name in inputs}
    on = {name: fields.pop(name) is True for name in SWITCHES if name in fields} | on
    streams = on.get("stream", False)
    echoes = not on.get("exclude_input_in_output", streams)
    if streams and echoes:
        raise MMExportError("a stream cannot repeat the prompt: set exclude_input_in_output")
    wanted = [port for port in EXTRA_OUTPUTS if on.get(f"return_{port.name}")]
    settings = service.settings_of(fields)
    if settings.logprobs is None and any("logprob" in port.name for port in wanted):
        settings = settings.with_logprobs(0)
    conversation = _conversation(inputs)
    asked = model.answer(conversation, settings, template_of(fields), ticket=ticket)
    unsent, totals = [list[Delta]() for _ in range(settings.n)], [0.0] * settings.n

    def values_of(choice: int, result: Result | None, prefix: str) -> dict[str, object]:
        deltas, unsent[choice] = unsent[choice], []
        logprobs = [delta.logprob for delta in deltas if delta.logprob]
        totals[choice] += sum(each.logprob for each in logprobs)
        return {
            "text_output": (prefix + "".join(delta.text for delta in deltas)).encode(),
            "finish_reason": str(result and result.finish_reason),
            "cumulative_logprob": totals[choice],
            "logprobs": _as_vllms(logprobs),
            "num_output_tokens": len(deltas),
            "reasoning": "".join(delta.reasoning for delta in deltas).encode(),
            "language": ((result and result.language) or "").encode(),
            "tool_calls": json.dumps(
                [call.as_openais() for call in result.tool_calls] if result else []
            ),
        }

    def response(result: Result | None, prompt_tokens: int, prefix: str = "") -> Arrays:
        """Each output has a value for each answer, but for the prompt's length."""
        answers = result.answers if result else [None] * settings.n
        rows = [values_of(choice, each, prefix) for choice, each in enumerate(answers)]
        values = {name: [row[name] for row in rows] for name in rows[0]}
        values["num_input_tokens"] = [prompt_tokens]
        ports = [TEXT_OUTPUT, *wanted, *[TOOL_CALLS] * bool(result and settings.callable_tools)]
        return {port.name: np.array(values[port.name], _DTYPES[port.data_type]) for port in ports}

    def on_delta(delta: Delta) -> None:
        unsent[delta.choice].append(delta)
        if streams and (delta.text or (delta.reasoning and on.get("return_reasoning"))):
            send(response(None, delta.prompt_tokens))

    result = service.read(asked, ticket, on_delta)
    prefix = conversation.text if echoes and isinstance(conversation, RawPrompt) else ""
    return response(result, result.prompt_tokens, prefix)


def _conversation(inputs: Arrays) -> Conversation:
    text, messages = _text(inputs, "text_input"), _text(inputs, "messages")
    if text and messages:
        raise MMExportError("give text_input or messages, not both")
    parts = {
        f"{kind}[{n}]": {"base64": each.decode(), "type": kind}
        if _BASE64.fullmatch(each)
        else {kind: each}
        for kind in KINDS
        for n, each in enumerate(inputs.get(kind, ()))
    }
    if messages:
        return read_messages(parse_json(messages, "messages"), INLINE, parts)
    media = [item for item in read_parts(parts, INLINE) if not isinstance(item, str)]
    if not text and not media:
        raise MMExportError("give text_input, messages, or audio to transcribe")
    return RawPrompt(text, media) if text else [Turn("user", tuple(media))]


def _text(inputs: Arrays, name: str) -> str:
    try:
        return "".join(each.decode() for each in inputs.get(name, ()))
    except UnicodeDecodeError as error:
        raise MMExportError(f"the input {name} must be UTF-8 text") from error


def _as_vllms(logprobs: Sequence[Logprob]) -> str:
    def entry(each: Logprob) -> dict[str, Any]:
        return {"logprob": each.logprob, "rank": each.rank, "decoded_token": each.token}

    return json.dumps([{e.token_id: entry(e) for e in (each, *each.top)} for each in logprobs])
