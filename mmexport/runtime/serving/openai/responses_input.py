"""Reads a request to `/v1/responses` as the chat request that asks for the same."""

from collections.abc import Mapping
from typing import Any

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.json_requests import listed

Fields = dict[str, Any]

# Fields for what this server does not do, each with the values that ask for nothing.
_HARMLESS: dict[str, list[object]] = {
    "store": [False],
    "background": [False],
    "truncation": ["disabled"],
    "top_logprobs": [0],
    "include": [[], ["reasoning.encrypted_content"]],  # reasoning comes as plain text
    "n": [1],
    **{name: [] for name in ("previous_response_id", "conversation", "prompt", "max_tool_calls")},
    **{name: [] for name in ("context_management", "messages", "logprobs")},
}
_KEEPS_NOTHING = ("store", "previous_response_id", "conversation")


def as_chat(request: Mapping[str, Any]) -> Fields:
    fields = {name: value for name, value in request.items() if value is not None}
    for name in sorted(fields.keys() & _HARMLESS.keys()):
        if (value := fields.pop(name)) not in _HARMLESS[name]:
            is_stateful = name in _KEEPS_NOTHING
            remedy = "send the whole conversation as input" if is_stateful else "leave it out"
            raise MMExportError(f"{name} is {value!r:.80}, which is not supported: {remedy}")
    text = _take_object(fields, "text", {"format", "verbosity"})
    reasoning = _take_object(fields, "reasoning", {"effort", "summary"})
    if reasoning.get("summary") not in (None, "auto"):
        raise MMExportError("reasoning.summary is not supported: the reasoning itself is returned")
    instructions = fields.pop("instructions", "")
    system = [{"role": "system", "content": instructions}] if instructions else []
    return fields | {
        "messages": system + _messages(fields.pop("input", None)),
        "max_tokens": fields.pop("max_output_tokens", fields.get("max_tokens")),
        "response_format": text.get("format", fields.get("response_format")),
        "verbosity": text.get("verbosity", fields.get("verbosity")),
        "reasoning_effort": reasoning.get("effort", fields.get("reasoning_effort")),
        "tools": list(map(_nested, listed(fields.get("tools")))),
        "tool_choice": _nested(fields.get("tool_choice")),
        **dict.fromkeys(("input", "max_output_tokens")),
    }


def _take_object(fields: Fields, name: str, keys: set[str]) -> Fields:
    if not isinstance(value := fields.pop(name, {}), dict):
        raise MMExportError(f"{name} must be an object")
    given = {key: each for key, each in value.items() if each is not None}
    if others := given.keys() - keys:
        raise MMExportError(f"{name}.{min(others):.80} is not supported: leave it out")
    return given


def _nested(tool: object) -> object:
    """A function, or a choice of one, in the form of chat completions."""
    match tool:
        case {"type": "function", **function}:
            own = {key: value for key, value in function.items() if value is not None}
            return {"type": "function", "function": own}
    return tool


def _messages(items: object) -> list[Fields]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise MMExportError("input must be a string, or a list of messages and other items")
    messages: list[Fields] = []
    reasoning = ""
    for index, item in enumerate(items):
        where = f"input[{index}]"
        match item.get("type") or "message" if isinstance(item, dict) else item:
            case "message" if isinstance(item, dict):
                content = _content(item.get("content"), where)
                messages.append({"role": item.get("role"), "content": content})
            case "function_call" if isinstance(item, dict):
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output" if isinstance(item, dict):
                own = {"tool_call_id": item.get("call_id")}
                messages.append(
                    {"role": "tool", "content": _content(item.get("output"), where)} | own
                )
            case "reasoning" if isinstance(item, dict):
                parts = (each for each in listed(item.get("content")) if isinstance(each, dict))
                reasoning = "".join(str(each.get("text", "")) for each in parts)
                continue
            case kind:
                raise MMExportError(
                    f"{where} is {kind!r:.80}, which is not supported: use message, function_call, "
                    "function_call_output or reasoning"
                )
        if reasoning and messages[-1]["role"] == "assistant":
            messages[-1]["reasoning_content"] = reasoning
        reasoning = ""
    return messages


def _content(content: object, where: str) -> object:
    return [_part(each, where) for each in content] if isinstance(content, list) else content


def _part(part: object, where: str) -> object:
    match part:
        case {"file_id": str()}:
            raise MMExportError(f"{where} has a file_id, and no files are kept here: send the data")
        case {"type": "input_text" | "output_text", "text": text} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": url}:
            return {"type": "image_url", "image_url": url}
        case {"type": "input_file", "file_url": str(url), **options}:
            return {"type": "file", "file": url, **options}
        case {"type": "input_file", **file}:
            return {"type": "file", "file": file}
    return part
