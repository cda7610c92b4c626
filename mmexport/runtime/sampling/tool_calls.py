"""Reads tool calls out of an answer as it is written, and passes the rest on as text."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mmexport.runtime.inputs.tools import NAME, CallFormat, Tool
from mmexport.runtime.result import CallDelta, ToolCall
from mmexport.runtime.sampling.schema import branches_of

_LONGEST_START = 200  # characters, past which an opening tag has begun no call
_AS_PYTHON_PRINTS = {"True": True, "False": False, "None": None}  # as some templates write them


def _loosely(piece: str) -> str:
    """A pattern for a piece of a format, with any white space between its words."""
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", piece)))


class CallReader:
    def __init__(self, form: CallFormat, tools: Sequence[Tool]) -> None:
        self.form = form
        self._schemas = {t["function"]["name"]: t["function"].get("parameters") for t in tools}
        arguments = "" if form.before_key else r"\s*(?=\{)"
        self._start = re.compile(
            rf"{_loosely(form.opening)}\s*((?:{NAME}))\s*{_loosely(form.after_name)}{arguments}"
        )
        self.calls: list[ToolCall] = []
        self.finished = 0  # of those
        self._held, self._is_closing = "", False
        self._depth, self._is_in_string, self._is_escaped = 0, False, False

    def push(self, text: str, is_last: bool = False) -> tuple[str, tuple[CallDelta, ...]]:
        """The new text and the new parts of calls. What may begin a call is held to `is_last`."""
        self._held += text
        pieces = list(self._read(is_last))
        deltas = tuple(each for each in pieces if isinstance(each, CallDelta))
        return "".join(each for each in pieces if isinstance(each, str)), deltas

    def _read(self, is_last: bool) -> Iterator[str | CallDelta]:
        while self._held:
            before = self._held
            if len(self.calls) > self.finished:
                yield self._more_json()
            elif self._is_closing:
                self._skip_closing(is_last)
            elif self._held.lstrip().startswith(self.form.tag):
                yield from self._call(is_last)
            else:
                yield self._text(is_last)
            if self._held == before and (self._is_closing or not before.strip() or not is_last):
                return

    def _text(self, is_last: bool) -> str:
        """The text before a call, without the line breaks that set the call apart."""
        held, tag = self._held, self.form.tag
        if (end := held.find(tag)) < 0 and not is_last:
            starts = range(max(len(held) - len(tag), 0), len(held) + 1)
            end = next(start for start in starts if tag.startswith(held[start:]))
        text = held[:end].rstrip() if end >= 0 else held.rstrip() if self.calls else held
        self._held = held[len(text) :]
        return text

    def _call(self, is_last: bool) -> Iterator[str | CallDelta]:
        text = self._held.lstrip()
        found = self._start.match(text)
        if found and not self.form.before_key:
            self._held = text[found.end() :]
            yield self._begin(found[1], "")
        elif found and (parsed := self._tagged(found[1], text[found.end() :])):
            arguments, self._held = parsed
            yield self._begin(found[1], json.dumps(arguments, ensure_ascii=False))
            self.finished += 1
        elif is_last or (not found and len(text) > _LONGEST_START):  # it was text after all
            before, tag, self._held = self._held.partition(self.form.tag)
            yield before + tag

    def _begin(self, name: str, arguments: str) -> CallDelta:
        self.calls.append(call := ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, arguments))
        return CallDelta(len(self.calls) - 1, arguments, call.id, name)

    def _more_json(self) -> CallDelta:
        """The arguments so far, up to the brace that closes them."""
        end = len(self._held)
        for index, character in enumerate(self._held):
            if self._is_escaped:
                self._is_escaped = False
            elif self._is_in_string:
                self._is_escaped, self._is_in_string = character == "\\", character != '"'
            else:
                self._is_in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    end, self._is_closing = index + 1, True
                    self.finished += 1
                    break
        new, self._held, call = self._held[:end], self._held[end:], self.calls[-1]
        self.calls[-1] = ToolCall(call.id, call.name, call.arguments + new)
        return CallDelta(len(self.calls) - 1, new)

    def _skip_closing(self, is_last: bool) -> None:
        closing, held = ("".join(each.split()) for each in (self.form.closing, self._held))
        if found := re.match(rf"\s*{_loosely(self.form.closing)}", self._held):
            self._held, self._is_closing = self._held[found.end() :], False
        elif not closing.startswith(held):
            self._is_closing = False
        elif is_last:
            self._held = ""

    def _tagged(self, name: str, text: str) -> tuple[dict[str, Any], str] | None:
        """A whole call's arguments, and the text after it."""
        form, arguments, at = self.form, {}, 0
        # A line break beside a value belongs to the format only if the template writes one there.
        lead = r"\n?" * form.after_key.endswith("\n")
        trail = r"\n?" * form.after_value.startswith("\n")
        pair = re.compile(
            rf"\s*{_loosely(form.before_key)}(.*?){_loosely(form.after_key)}{lead}(.*?){trail}"
            + re.escape(form.after_value.strip()),
            re.DOTALL,
        )
        schema = self._schemas.get(name) or {}
        properties = schema.get("properties") if isinstance(schema.get("properties"), dict) else {}
        while found := pair.match(text, at):
            key, at = found[1].strip(), found.end()
            arguments[key] = _typed(found[2], branches_of((properties or {}).get(key), schema))
        end = re.compile(rf"\s*{_loosely(form.closing)}").match(text, at)
        return end and (arguments, text[end.end() :])


def _typed(text: str, branches: Sequence[Mapping[str, Any]]) -> object:
    """A value that was written without quotes, as a type that its schema allows."""
    value: object = _AS_PYTHON_PRINTS.get(text.strip(), text)
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_constant=int)  # which refuses NaN
    kinds = {dict: "object", list: "array", bool: "boolean", float: "number", type(None): "null"}
    fitting = {"integer", "number"} if type(value) is int else {kinds.get(type(value))}
    allowed = {branch.get("type") for branch in branches}
    return (
        text if isinstance(value, str) or ("string" in allowed and not fitting & allowed) else value
    )
