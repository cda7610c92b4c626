"""Tools that a model may call, and the form in which its chat template writes a call."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.messages import Turn

MOST_TOOLS = 128
NAME = r"[A-Za-z0-9_.:-]{1,64}"
AUTO, NONE, REQUIRED = "auto", "none", "required"

Tool = Mapping[str, Any]  # in OpenAI's form, as templates take it
# Renders a question and the assistant's turn after it, given some tools.
Render = Callable[[Turn, Sequence[Tool]], str]


@dataclass(frozen=True)
class CallFormat:
    """A call is `opening`, the name, `after_name`, the arguments and `closing`.

    The arguments are a JSON object, or else each is `before_key`, its name, `after_key`, its value
    and `after_value`. Such a value is JSON too, unless it is a string.
    """

    opening: str
    after_name: str
    closing: str
    separator: str = "\n"  # between two calls
    before_key: str = ""
    after_key: str = ""
    after_value: str = ""

    @property
    def tag(self) -> str:
        """The start of `opening`, which tells a call from text."""
        return "".join(self.opening.partition(">")[:2])


PLAIN_JSON = CallFormat('{"name": "', '", "arguments": ', "}")  # for a template without tools


def check_tools(tools: Sequence[Tool], choice: object) -> None:
    names: set[str] = set()
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if tool.get("type") != "function" or not isinstance(function, Mapping):
            raise MMExportError(
                f"tools[{index}] has type {tool.get('type')!r:.40}: write each tool as "
                '{"type": "function", "function": {"name": ..., "parameters": ...}}'
            )
        if not isinstance(name := function.get("name"), str) or not re.fullmatch(NAME, name):
            raise MMExportError(
                f"tools[{index}] has the name {name!r:.80}: use up to 64 letters, digits or _.:-"
            )
        schema = function.get("parameters") or {}
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise MMExportError(f"the parameters of {name} must be the JSON schema of an object")
        if name in names:
            raise MMExportError(f"two tools are named {name}: rename one")
        names.add(name)
    if choice == REQUIRED and not tools:
        raise MMExportError("tool_choice is 'required', and there are no tools: give some")
    if choice not in (None, AUTO, NONE, REQUIRED) and name_in(choice) not in names:
        raise MMExportError(
            f"tool_choice is {choice!r:.80}: use auto, none, required, or name one of the tools "
            'as in {"type": "function", "function": {"name": ...}}'
        )


def name_in(choice: object) -> str | None:
    """The tool that a `tool_choice` names, if any."""
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None


def call_format(render: Render) -> CallFormat | None:
    """Finds how a template writes calls by having it write two. None if it cannot."""
    text, described, first, second = (f"mark{n}x" for n in range(4))
    arguments = {"key0x": "value0x", "key1x": "value1x"}
    tools = [
        {"type": "function", "function": {"name": name, "description": described, "parameters": {}}}
        for name in (first, second)
    ]
    calls = [
        {"id": "call_0", "type": "function", "function": {"name": name, "arguments": own}}
        for name, own in ((first, {}), (second, arguments))
    ]
    try:
        plain = render(Turn("assistant", (text,), True), tools)
        calling = render(Turn("assistant", ("",), True, {"tool_calls": calls}), tools)
    except MMExportError:
        return None
    if described not in plain:
        return None
    body = calling[len(commonprefix([plain, calling])) :].removesuffix(plain.rpartition(text)[2])  # noqa: RUF071
    found = re.fullmatch(rf"\s*(.+?){first}(.*?)(\s*)\1{second}(.*?)\s*", body, re.DOTALL)
    return found and _with_arguments(CallFormat(found[1], "", "", found[3]), found[4])


def _with_arguments(form: CallFormat, text: str) -> CallFormat | None:
    as_json = r'(.*)\{\s*"key0x":\s*"value0x",\s*"key1x":\s*"value1x"\s*\}(.*)'
    if found := re.fullmatch(as_json, text, re.DOTALL):
        return replace(form, after_name=found[1], closing=found[2])
    as_tags = r"(.*?)(<[^<]+)key0x(.+)value0x(.+)\2key1x\3value1x\4(.+)"
    if found := re.fullmatch(as_tags, text, re.DOTALL):
        pieces = "after_name", "before_key", "after_key", "after_value", "closing"
        return replace(form, **dict(zip(pieces, found.groups(), strict=True)))
    return None


def uses_tools(turns: Sequence[Turn]) -> bool:
    return any(turn.role == "tool" or "tool_calls" in turn.fields for turn in turns)


def as_text(turns: Sequence[Turn], tools: Sequence[Tool]) -> list[Turn]:
    """A conversation for a template without tools, which asks for a call to one of `tools`."""
    plain: list[Turn] = []
    for index, turn in enumerate(turns):
        if turn.role == "tool":
            result = Turn("user", ("The tool's result: ", *turn.parts))
            if index and turns[index - 1].role == "tool":  # templates want the roles to alternate
                result = Turn("user", (*plain.pop().parts, "\n", *result.parts))
            plain.append(result)
        else:
            calls = [_json(call["function"]) for call in turn.fields.get("tool_calls", ())]
            lines = "\n".join([*[""] * any(turn.parts), *calls])
            plain.append(Turn(turn.role, (*turn.parts, lines)) if calls else turn)
    if tools:
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        request = f'\n\nCall one of these tools, as {{"name": ..., "arguments": ...}}:\n{listed}'
        last = plain.pop() if plain[-1].role == "user" else Turn("user", ())
        plain.append(replace(last, parts=(*last.parts, request), is_plain=False))
    return plain


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
